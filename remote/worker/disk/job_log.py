"""One job's output, with a limit on the disk space and the memory that it takes.

A log is a sequence of records: one byte for the descriptor, four for the length, then the bytes. It lies in files named
`log.OFFSET`, after the position of their first record. Past the limit, files are dropped from the middle: the head of
the log, which is its first sixteenth, stays, and so does as much of its end as fits.
"""

from __future__ import annotations

import copy
import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from pathlib import Path

from remote.protocol import limits
from remote.resources import MIB, format_size

_HEADER = struct.Struct(">BI")
_RECENT_BYTES = 128 * 1024
_READ_BYTES = 256 * 1024
_MARGIN_BYTES = 3 * MIB
"""Room for the output that is still in a job's pipes when it ends, however large it has made them."""

Pieces = list[tuple[int, bytes]]


def _records(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield each whole record's end position, descriptor and bytes."""
    position = 0
    while position + _HEADER.size <= len(data):
        fd, size = _HEADER.unpack_from(data, position)
        position += _HEADER.size + size
        if position > len(data):
            return
        yield position, fd, data[position - size : position]


def _whole_records(data: bytes | bytearray) -> int:
    """Return the length of the whole records that start `data`. There can be a million, so none is copied."""
    unpack, header, length, position = _HEADER.unpack_from, _HEADER.size, len(data), 0
    while position + header <= length:
        end = position + header + unpack(data, position)[1]
        if end > length:
            break
        position = end
    return position


def _starts_in(folder: Path) -> list[int]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return sorted(int(name[4:]) for name in names if name.startswith("log.") and name[4:].isdecimal())


class JobLog:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._limit, self._head_bytes = limits.LOG_BYTES, limits.LOG_BYTES // 16
        self._segment_bytes = min(8 * MIB, self._head_bytes)
        self._tail_bytes = self._limit - self._head_bytes - self._segment_bytes
        """One file's size is left spare, since the head's last file may reach beyond `_head_bytes`."""
        self._starts = _starts_in(folder)
        self.end = self._starts[-1] + self._path(self._starts[-1]).stat().st_size if self._starts else 0
        self._stored_end = self.end
        self._fd: int | None = None
        self._recent = bytearray()
        """The newest records, from which watchers are served even when the disk is full."""

    def append(self, fd: int, data: bytes) -> None:
        record = _HEADER.pack(fd, len(data)) + data
        try:
            self._write(record)
        except OSError:  # Readers will be told of the gap.
            self.close()
        if len(self._recent) > _RECENT_BYTES:
            self._recent.clear()
        self._recent += record
        self.end += len(record)

    def _write(self, record: bytes) -> None:
        start = self._starts[-1] if self._starts else 0
        size = self._stored_end - start
        # A new file begins when the last is full, and after a gap that a failed write has left.
        if self._stored_end != self.end or size + len(record) > self._segment_bytes:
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
        if start not in self._starts[-1:]:
            self._starts.append(start)
        self._stored_end = end = start + size + written
        while end > self._limit and end - self._starts[self._first_after_head()] > self._tail_bytes:
            self._path(self._starts.pop(self._first_after_head())).unlink(missing_ok=True)

    def _first_after_head(self) -> int:
        return bisect_left(self._starts, self._head_bytes)

    def _start_before(self, offset: int) -> int | None:
        """Return the offset of the last file that begins at or before `offset`."""
        count = bisect_right(self._starts, offset)
        return self._starts[count - 1] if count else None

    def read(self, offset: int) -> tuple[Pieces, int]:
        """Return some output from `offset` on, and the next offset. No pieces means that there is no more yet."""
        if offset >= self.end:
            return [], offset
        recent_start = self.end - len(self._recent)
        if offset >= recent_start:
            data = bytes(self._recent[offset - recent_start :])
        else:
            start = self._start_before(offset)
            data = b"" if start is None else self._read_segment(start, offset - start, _READ_BYTES)
        if records := list(_records(data)):
            return [(fd, piece) for _, fd, piece in records], offset + records[-1][0]
        resume = min(start for start in (*self._starts, recent_start, self.end) if start > offset)
        notice = f"\n[xparl: about {format_size(resume - offset)} of output was cut from the log here]\n"
        return [(2, notice.encode())], resume

    def is_about_to_drop(self, offset: int) -> bool:
        """Return whether a little more output would drop a file that a reader at `offset` has yet to read."""
        if self.end - offset <= _MARGIN_BYTES or self.end <= self._limit - _MARGIN_BYTES:
            return False
        first_droppable = self._starts[self._first_after_head() :][:1]
        start = max([self._start_before(offset) or 0, *first_droppable])
        return self.end - start > self._tail_bytes - _MARGIN_BYTES

    def tail_offset(self, size: int) -> int:
        """Return the offset of a record that starts about `size` bytes before the end."""
        wanted = self.end - size
        start = self._start_before(wanted)
        if start is None:
            return 0
        recent_start = self.end - len(self._recent)
        if wanted >= recent_start:
            return recent_start + _whole_records(self._recent[: wanted - recent_start]) if size else self.end
        return start + _whole_records(self._read_segment(start, 0, wanted - start))

    def snapshot(self) -> JobLog:
        """Return a copy of the log as it is now, for another thread to read."""
        other = copy.copy(self)
        other._starts, other._recent, other._fd = list(self._starts), self._recent[:], None
        return other

    def _read_segment(self, start: int, position: int, size: int) -> bytes:
        try:
            with self._path(start).open("rb") as file:
                # Where the log was cut, `size` can be far more than there is memory for.
                return os.pread(file.fileno(), min(size, os.fstat(file.fileno()).st_size), position)
        except OSError:
            return b""

    def _path(self, start: int) -> Path:
        return self._folder / f"log.{start}"

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
