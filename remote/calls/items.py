"""The format of a pool's batch: the items in the body of an EACH record, and the results in the body of its reply.

Each value is pickled by itself, so no two values share an object, and a bad value fails alone. Only the last value may
be large. That value then travels in the record's buffers, and an empty body holds its place in the list.

A *plain* value is a small number, a short string, or None. It cannot change, and cannot fail to be pickled. So in a map
it stands for itself, where another value is a `Payload`, and is pickled only with the whole list.

A CANCEL record for a running batch is answered with the results so far. The reply to the batch itself then holds
only the outcome of the item that was running, which an INTERRUPT record may interrupt.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from remote.calls.pickling.values import Payload, dump_builtins, load_in_band
from remote.calls.stream import INLINE_BYTES, CallRecord

BATCH_BYTES = 256 * 1024  # A batch takes no further item or result once it holds this much.
TIMES_BYTES = 16  # The size of one item's start and end in `Items.times`.
MOST_ITEMS = 4096
PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})
PLAIN_BYTES = 128
"""The largest `__sizeof__` of a plain value. It is so small that their sizes need not be counted."""


class Items(NamedTuple):
    values: list[Any]
    """Payloads and plain values. In a request, a plain value is its item's only argument."""
    extra: bytes = b""
    """In a request, a first argument for every item. In a reply, the error of the item after the last result."""
    seconds: float = 0.0  # How long the results took to compute.
    times: bytes = b""
    """The start and the end of each item that ran, and then when the reply was made, by the actor's monotonic clock."""
    interrupted: bool = False
    """The error is the one with which `remote.cancel` interrupts a call."""
    stores: bool = False
    """In a request, that large results are to be left with the worker (`value_files.py`)."""
    takes_plain: bool = False
    """In a request, that the results may be plain values."""
    journal: str = ""
    """In a request, the shared memory to which the results are to be copied (`journal.py`)."""


def pack_times(times: list[float]) -> bytes:
    return array("d", times).tobytes()


def times_of(packed: bytes) -> Sequence[float]:
    return array("d", packed)


def are_plain(values: Sequence[Any]) -> bool:
    kinds: set[Any] = set(map(type, values))
    if len(kinds) == 1 and kinds <= PLAIN_TYPES:  # This is usual, and needs no loop in Python.
        return bool(max(map(kinds.pop().__sizeof__, values)) <= PLAIN_BYTES)
    return kinds <= PLAIN_TYPES and all(value.__sizeof__() <= PLAIN_BYTES for value in values)


def is_large(value: Payload) -> bool:
    return bool(value[1]) or len(value[0]) >= INLINE_BYTES


def pack(items: Items) -> Payload:
    values = items.values
    buffers: Sequence[memoryview] = ()
    if values and type(last := values[-1]) is tuple and is_large(last):
        values, buffers = [*values[:-1], (b"", ())], [memoryview(last[0]), *last[1]]
    bare = [(bytes(value[0]), ()) if type(value) is tuple else value for value in values]
    return dump_builtins((bare, *items[1:])), buffers


def unpack(record: CallRecord) -> Items:
    items = Items._make(load_in_band(record.body))
    if record.buffers:
        items.values[-1] = record.buffers[0], record.buffers[1:]
    return items
