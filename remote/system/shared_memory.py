"""Shared memory that another process of this user opens through /proc. It is a memfd, which no crash can leak."""

from __future__ import annotations

import mmap
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

_OFFER = re.compile(r"(\d{1,10}):(\d{1,10}):(xparl-[0-9a-f]{32})")
_ALIGNMENT = 64
_WRITE_BYTES = 1 << 28  # Ctrl-C cannot interrupt a write, and macOS refuses one of 2 GiB.


class Segment:
    """Another process can map this by its `offer` until `close`. Mappings outlive that. Errors are `OSError`."""

    def __init__(self, size: int) -> None:
        from remote.system.linux import memory_file  # This import works only on Linux.

        name = f"xparl-{os.urandom(16).hex()}"
        self._file = open(memory_file(name), "r+b", buffering=0)  # noqa: SIM115
        self._file.truncate(size)
        self.offer = f"{os.getpid()}:{self._file.fileno()}:{name}"

    def fileno(self) -> int:
        return self._file.fileno()

    def map(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), 0)

    def close(self) -> None:
        self._file.close()


def offer_of(fd: int) -> str:
    """Return the offer for any descriptor of a segment. It holds until that descriptor is closed."""
    name = os.readlink(f"/proc/self/fd/{fd}").removeprefix("/memfd:").removesuffix(" (deleted)")
    return f"{os.getpid()}:{fd}:{name}"


def open_offered(offer: str) -> int | None:
    """Open a segment. Return None if it is out of reach, as for another Unix user or from a container."""
    match = _OFFER.fullmatch(offer)
    if not match:
        return None
    pid, number, name = match.groups()
    path, expected = f"/proc/{pid}/fd/{number}", f"/memfd:{name} (deleted)"
    try:
        if os.readlink(path) != expected:
            return None
        fd = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return None
    if os.readlink(f"/proc/self/fd/{fd}") != expected:  # The descriptor's number was reused since the check.
        os.close(fd)
        return None
    return fd


def map_offered(offer: str, size: int) -> mmap.mmap | None:
    fd = open_offered(offer)
    if fd is None:
        return None
    try:
        return mmap.mmap(fd, size)
    except (OSError, ValueError, OverflowError):
        return None
    finally:
        os.close(fd)


def write_aligned(fd: int, buffers: Sequence[Any]) -> int:
    """Fill a file with the buffers, for `aligned_views`, and return its size."""
    offsets = _offsets([len(buffer) for buffer in buffers])
    os.ftruncate(fd, offsets[-1])
    for offset, buffer in zip(offsets, buffers, strict=False):
        write_at(fd, buffer, offset)
    return offsets[-1]


def write_at(fd: int, buffer: Any, offset: int) -> None:
    view = memoryview(buffer)
    while view:
        written = os.pwrite(fd, view[:_WRITE_BYTES], offset)
        view, offset = view[written:], offset + written


def aligned_views(memory: Any, sizes: Sequence[int]) -> list[Any]:
    whole = memoryview(memory).cast("B")
    views = [whole[offset : offset + size] for offset, size in zip(_offsets(sizes), sizes, strict=False)]
    # Each buffer must be an object of its own, not a view of the whole. See `_writable` in `calls/pickling/arrays.py`.
    frombuffer = getattr(sys.modules.get("numpy"), "frombuffer", None)
    return [frombuffer(view, "u1") if frombuffer and view else bytearray(view) for view in views]


def _offsets(sizes: Sequence[int]) -> list[int]:
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + size + -size % _ALIGNMENT)
    return offsets
