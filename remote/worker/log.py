"""One job's output, bounded on disk and in memory.

A log is a sequence of records: one byte for the descriptor, four for the length, then the bytes. It lies in at most two
files named `log.OFFSET`, after the position of their first record; the older one is dropped to make room.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from pathlib import Path

from remote.resources import MIB, format_size
from remote.wire import limits

_HEADER = struct.Struct(">BI")
_SEGMENT_BYTES = limits.LOG_BYTES // 2
_RECENT_BYTES = 128 * 1024
_READ_BYTES = 256 * 1024
_MARGIN_BYTES = 3 * MIB
"""For what is in a job's pipes when it ends, however large it has made them."""

Pieces = list[tuple[int, bytes]]


def _records(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each whole record's end position, descriptor and bytes."""
    position = 0
    while position + _HEADER.size <= len(data):
        fd, size = _HEADER.unpack_from(data, position)
        position += _HEADER.size + size
        if position > len(data):
            return
        yield position, fd, data[position - size : position]


class JobLog:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._segments = {int(path.suffix[1:]): path.stat().st_size for path in folder.glob("log.[0-9]*")}
        self.end = max((start + size for start, size in self._segments.items()), default=0)
        self._fd: int | None = None
        self._recent = bytearray()
        """The newest records, from which watchers are served even when the disk is full."""

    def append(self, fd: int, data: bytes) -> None:
        record = _HEADER.pack(fd, len(data)) + data
        try:
            self._write(record)
        except OSError:  # readers will be told of the gap
            self.close()
        if len(self._recent) > _RECENT_BYTES:
            self._recent.clear()
        self._recent += record
        self.end += len(record)

    def _write(self, record: bytes) -> None:
        start = max(self._segments, default=0)
        size = self._segments.get(start, 0)
        if start + size != self.end or size + len(record) > _SEGMENT_BYTES:
            self.close()
            start, size = self.end, 0
        if self._fd is None:
            self._fd = os.open(self._path(start), os.O_WRONLY | os.O_CREAT, 0o600)
        written = 0
        try:
            written = os.pwrite(self._fd, record, size)
        finally:
            if written < len(record) and not size:
                self._path(start).unlink()
        if written < len(record):
            raise OSError("a short write")
        self._segments[start] = size + written
        for old in sorted(self._segments)[:-2]:
            del self._segments[old]
            self._path(old).unlink(missing_ok=True)

    def read(self, offset: int) -> tuple[Pieces, int]:
        """Some output from `offset` on, and the offset to go on from. No pieces means that there is no more yet."""
        if offset >= self.end:
            return [], offset
        recent_start = self.end - len(self._recent)
        if offset >= recent_start:
            data = bytes(self._recent[offset - recent_start :])
        else:
            start = max((start for start in self._segments if start <= offset), default=None)
            data = b"" if start is None else self._read_segment(start, offset - start, _READ_BYTES)
        if records := list(_records(data)):
            return [(fd, piece) for _, fd, piece in records], offset + records[-1][0]
        resume = min(start for start in (*self._segments, recent_start, self.end) if start > offset)
        return [
            (2, f"\n[xparl: about {format_size(resume - offset)} of output was cut from the log here]\n".encode())
        ], resume

    def is_about_to_drop(self, offset: int) -> bool:
        """Whether a little more output would cost a reader at `offset` some of what is left for it."""
        oldest = min(self._segments, default=self.end)
        start = max((start for start in self._segments if start <= offset), default=oldest)
        return self.end - offset > _MARGIN_BYTES and self.end - start > limits.LOG_BYTES - _MARGIN_BYTES

    def tail_offset(self, size: int) -> int:
        """The start of a record about `size` bytes before the end."""
        wanted = self.end - size
        start = max((start for start in self._segments if start <= wanted), default=None)
        if start is None:
            return 0
        return start + max((end for end, _, _ in _records(self._read_segment(start, 0, wanted - start))), default=0)

    def _read_segment(self, start: int, position: int, size: int) -> bytes:
        try:
            with self._path(start).open("rb") as file:
                return os.pread(file.fileno(), size, position)
        except OSError:
            return b""

    def _path(self, start: int) -> Path:
        return self._folder / f"log.{start}"

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
