"""Puts the results of futures into a call's pickled arguments.

The arguments are pickled when the call is made, with a number in place of each future. Once the futures are done, that
pickle is wrapped in another one, together with the results. Whoever loads the outer pickle gets plain arguments.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from itertools import islice
from typing import Any, NamedTuple

from remote.calls.pickling.shared_files import Once
from remote.calls.stream import INLINE_BYTES


class SharedInput(NamedTuple):
    """Stands for a result that is stored. `key` is how its owner knows it, and is its first file's id."""

    key: str
    size: int
    may_change: bool
    """The value may yet be computed again, so a reader must tell the owner which file it has read."""
    may_wait: bool
    """The reader may wait for that, and need not give its process back meanwhile."""
    is_read_once: bool = False
    offer: str = ""
    """Names the owner's own copy, if that is in shared memory."""


class InputNotReady(Exception):
    """An input was lost and is being computed again, so the call did not start."""


Pickled = tuple[bytes, Sequence[Any]]

read_shared: ContextVar[Callable[[SharedInput], Pickled]] = ContextVar("read_shared")
"""Gives the pickle of a stored value, asking the sender of the call that is being loaded where it is."""
_values: ContextVar[list[Any]] = ContextVar("inputs")


def input_at(position: int) -> Any:
    """A future is pickled as a call of this function."""
    return _values.get()[position]


def wrap(arguments: Pickled | SharedInput, inputs: Sequence[Pickled | SharedInput]) -> tuple[bytes, list[memoryview]]:
    """Return the outer pickle and its buffers, which are those of the inner pickles."""
    parts: list[Any] = []
    inner_buffers: list[Any] = []
    for each in (*inputs, arguments):
        if isinstance(each, SharedInput):
            parts.append(tuple(each))
        elif len(each[0]) < INLINE_BYTES:
            parts.append((bytes(each[0]), len(each[1])))
            inner_buffers += each[1]
        else:  # A large pickle travels as a buffer, so that the calls which share it do not each hold a copy.
            parts.append((b"", len(each[1])))
            inner_buffers += [each[0], *each[1]]
    buffers: list[pickle.PickleBuffer] = []
    call = Once(_load, parts, *map(pickle.PickleBuffer, inner_buffers))
    return pickle.dumps(call, 5, buffer_callback=buffers.append), [buffer.raw() for buffer in buffers]


def out_of_band(view: memoryview) -> Any:
    """Return what pickles as these bytes. Unlike the view itself, it is not copied into the pickle."""
    return pickle.PickleBuffer(view)


def _load(parts: list[Any], *buffers: Any) -> Any:
    # Pickle marks a buffer as read-only if the sender's was, but that is for the inner pickle to decide.
    left = (each.obj if type(each) is memoryview and each.readonly else each for each in buffers)
    token = _values.set([_load_part(part, left) for part in parts[:-1]])
    try:
        return _load_part(parts[-1], left)
    finally:
        _values.reset(token)


def _load_part(part: tuple[Any, ...], buffers: Iterator[Any]) -> Any:
    if isinstance(part[0], str):
        body, own_buffers = read_shared.get()(SharedInput(*part))
        return pickle.loads(body, buffers=own_buffers)
    return pickle.loads(part[0] or next(buffers), buffers=list(islice(buffers, part[1])))
