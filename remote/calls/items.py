"""The format of a pool's batch: the items in the body of an EACH record, and the results in the body of its reply.

Each value is pickled by itself, so no two values share an object, and a bad value fails alone. Only the last value may
be large. That value then travels in the record's buffers, and an empty body holds its place in the list.

A CANCEL record for a running batch is answered with the results so far. The reply to the batch itself then holds
only the outcome of the item that was running, which an INTERRUPT record may interrupt.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from remote.calls.pickling.values import Payload
from remote.calls.stream import INLINE_BYTES, CallRecord

BATCH_BYTES = 256 * 1024  # A batch takes no further item or result once it holds this much.
TIMES_BYTES = 16  # The size of one item's start and end in `Items.times`.

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[list[bytes], bytes, float, bytes, bool, bool]).decode


class Items(NamedTuple):
    values: list[Payload]
    extra: bytes = b""
    """In a request, a first argument for every item. In a reply, the error of the item after the last result."""
    seconds: float = 0.0  # How long the results took to compute.
    times: bytes = b""
    """The start and the end of each item that ran, and then when the reply was made, by the actor's monotonic clock."""
    interrupted: bool = False
    """The error is the one with which `remote.cancel` interrupts a call."""
    stores: bool = False
    """In a request, that large results are to be left with the worker (`value_files.py`)."""


def pack_times(times: list[float]) -> bytes:
    return array("d", times).tobytes()


def times_of(packed: bytes) -> Sequence[float]:
    return array("d", packed)


def is_large(value: Payload) -> bool:
    return bool(value[1]) or len(value[0]) >= INLINE_BYTES


def pack(items: Items) -> Payload:
    bodies = [body for body, _ in items.values]
    buffers: Sequence[memoryview] = ()
    if bodies and is_large(last := items.values[-1]):
        bodies[-1], buffers = b"", [memoryview(last[0]), *last[1]]
    return _encode((bodies, *items[1:])), buffers


def unpack(record: CallRecord) -> Items:
    bodies, *others = _decode(record.body)
    values: list[Any] = [(body, ()) for body in bodies]
    if record.buffers:
        values[-1] = record.buffers[0], record.buffers[1:]
    return Items(values, *others)  # type: ignore[arg-type]
