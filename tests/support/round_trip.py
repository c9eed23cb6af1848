"""A value's way to another process and back, within this one."""

from remote.calls import buffer_pool
from remote.calls.pickling import values


class CallPickler(values.Pickler):
    refers_to_files = True


def carried(value, make=values.Pickler):
    """The value as the other side gets it, and the number of bytes sent."""
    body, buffers = values.dump(value, make)
    copies = [buffer_pool.allocate(len(buffer)) for buffer in buffers]
    for copy, buffer in zip(copies, buffers, strict=True):
        memoryview(copy)[:] = buffer
    return values.load(body, copies), len(body) + sum(map(len, buffers))
