"""The format of a shared value's file, and of the reply that stands for a result which was stored on its worker.

A file starts with the value's id, the number of its pieces and the size of each. The pieces follow, each at a multiple
of 64 bytes: first the pickle, and then its out-of-band buffers. A file never changes once it is written.
"""

from __future__ import annotations

import os
import struct
import sys
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

import msgspec

from remote.calls.buffer_pool import allocate
from remote.protocol.records import WorkerSpec
from remote.system import shared_memory

STORED_FROM_BYTES = 512 * 1024
"""A smaller value travels inside the calls that need it, which is quicker than sharing a file."""
RESULT_MARK = b"\0"
"""A reply's body starts with this if it holds a `StoredResult`. No pickle does."""

_START = struct.Struct("<32sQ")


class StoredResult(msgspec.Struct, array_like=True):
    id: str
    size: int
    worker: WorkerSpec
    needs: list[tuple[str, str]]
    """What a reader must have of the owner's script (see `shipping/state/pickling.py`)."""

    def encode(self) -> bytes:
        return RESULT_MARK + msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, body: bytes) -> StoredResult:
        return msgspec.msgpack.decode(body[len(RESULT_MARK) :], type=cls)


class Whereabouts(msgspec.Struct):
    """An owner's answer to a job that needs a value. If no worker has it, the job reads it from the owner."""

    id: str
    size: int
    workers: list[WorkerSpec]
    is_with_owner: bool = False


def new_value_id() -> str:
    return os.urandom(16).hex()


def is_stored(body: Any) -> bool:
    return type(body) is bytes and body[:1] == RESULT_MARK


class OpenFile:
    """A descriptor that closes when the last of its users drops it. `offer` names it, if it is shared memory."""

    def __init__(self, fd: int, offer: str = "") -> None:
        self.fd, self.offer = fd, offer
        weakref.finalize(self, os.close, fd).atexit = False


def temporary_file() -> OpenFile:
    """Return a nameless file on this machine's disk."""
    with tempfile.TemporaryFile() as file:
        return OpenFile(os.dup(file.fileno()))


def write(fd: int, value_id: str, body: bytes, buffers: Sequence[Any]) -> int:
    """Fill an empty file, and return its size."""
    sizes = [len(body), *map(len, buffers)]
    header = _START.pack(value_id.encode(), len(sizes)) + struct.pack(f"<{len(sizes)}Q", *sizes)
    return shared_memory.write_aligned(fd, [header, body, *buffers])


def contents(fd: int, size: int) -> Any:
    """Return the file's bytes as private, writable memory. On Linux a page is copied only when it is written."""
    if sys.platform == "linux":
        from remote.system.linux import map_privately

        return map_privately(fd, size)
    memory = allocate(size)
    for offset in range(0, size, 1 << 24):
        chunk = os.pread(fd, 1 << 24, offset)
        memoryview(memory)[offset : offset + len(chunk)] = chunk
    return memory


def part(fd: int, start: int, stop: int) -> memoryview:
    """Return some of the file's bytes, for sending. On Linux they are not copied."""
    if sys.platform == "linux":
        return memoryview(contents(fd, stop)).cast("B")[start:]
    return memoryview(os.pread(fd, stop - start, start))


def pieces(memory: Any, value_id: str) -> tuple[Any, list[Any]]:
    """Return the pickle and its buffers from a file's `contents`, without copying them."""
    found_id, count = _START.unpack_from(memory)
    if found_id != value_id.encode():
        raise ValueError("a shared value's file holds another value")
    sizes = struct.unpack_from(f"<{count}Q", memory, _START.size)
    _, body, *buffers = shared_memory.aligned_views(memory, [_START.size + 8 * count, *sizes])
    return body, buffers
