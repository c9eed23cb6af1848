"""`remote.put`, which makes a value that many calls can share."""

from __future__ import annotations

from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any, TypeVar

from remote.calls import stream as s
from remote.calls.pickling import values
from remote.calls.stream import CallRecord
from remote.calls.value_files import STORED_FROM_BYTES
from remote.client import connect
from remote.client.futures import FutureObject
from remote.client.payloads import pickled
from remote.resources import format_size
from remote.shipping.state.pickling import StoredPickler

T = TypeVar("T")


class _ValuePickler(StoredPickler):
    """The value is as it was when it was put, even if it lay in shared memory."""

    shares = False


def put(value: T) -> FutureObject[T]:
    """Give a finished future of a copy of the value. As an argument, it is sent once to each worker that needs it."""
    if isinstance(value, Future):
        raise TypeError("remote.put takes a value, and got a future. A future can be an argument as it is")
    client = connect.current_core()
    payload = pickled(values.dump, "the value to put", value, _ValuePickler)
    size = values.size_of(payload)
    source: Any = SimpleNamespace(title="remote.put")  # A finished future needs nothing else of its call queue.
    future: FutureObject[Any] = FutureObject(source, 0)
    future._keeps_reply = True
    if size < STORED_FROM_BYTES:
        body, buffers = values.captured(payload)
        future._settle(CallRecord(s.VALUE, 0, "", body, (), buffers))
    else:
        title = f"the {type(value).__name__} of {format_size(size)} that was put"
        future._settle(CallRecord(s.STORED, 0, buffers=client.cluster.values.put(payload, title)))
    return future
