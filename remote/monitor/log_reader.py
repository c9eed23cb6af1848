"""Reads a job's log in pages, forwards and backwards, so that neither the monitor nor a browser holds all of it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from remote.protocol import messages as m
from remote.resources import MIB

PAGE_BYTES = MIB
PAGE_LINES = 1000  # A page ends with the piece that takes it to either of these limits.
_HEADER_BYTES = 5
"""The size of a piece's header in the log. It is needed to work out where a reply starts, which no worker says."""


class Page(NamedTuple):
    pieces: list[tuple[int, bytes]]
    start: int
    end: int


class _Piece(NamedTuple):
    fd: int
    data: bytes
    start: int
    end: int


class LogReader:
    def __init__(self, job: str, ask: Callable[[m.ReadLog], m.Log]) -> None:
        self._job, self._ask = job, ask

    def end(self) -> int:
        return self._ask(m.ReadLog(self._job, tail=0)).next_offset

    def after(self, offset: int) -> Page:
        pieces, lines, end = [], 0, offset
        for piece in self._pieces(m.ReadLog(self._job, offset)):
            pieces.append((piece.fd, piece.data))
            lines, end = lines + piece.data.count(b"\n"), piece.end
            if lines >= PAGE_LINES or end - offset >= PAGE_BYTES:
                break
        return Page(pieces, offset, end)

    def before(self, end: int) -> Page:
        """Return the page that ends at `end`. The page's `start` is 0 if nothing is left before it."""
        target = max(end - PAGE_BYTES, 0)
        page = self._between(target, end)
        if page.pieces or not target:
            return page
        # The worker cut a part out of the log here. That part can be very long, so its start is found by bisection.
        low, high = 0, target
        while high - low > PAGE_BYTES:
            middle = (low + high) // 2
            first = next(self._pieces(self._near(middle)), None)
            low, high = (middle, high) if first and first.end <= end else (low, middle)
        return self._between(low, end)

    def plain(self, offset: int, until: int) -> tuple[bytes, int]:
        """Return the output from `offset` to about `until`, and the offset to go on from."""
        parts = []
        for piece in self._pieces(m.ReadLog(self._job, offset)):
            parts.append(piece.data)
            if piece.end >= until:
                return b"".join(parts), piece.end
        return b"".join(parts), until

    def _between(self, target: int, end: int) -> Page:
        kept: deque[_Piece] = deque()
        lines, is_first = 0, not target
        for piece in self._pieces(self._near(target)):
            if piece.end > end:
                break
            kept.append(piece)
            lines += piece.data.count(b"\n")
            while lines - kept[0].data.count(b"\n") >= PAGE_LINES:
                lines -= kept.popleft().data.count(b"\n")
                is_first = False
        start = kept[0].start if kept and not is_first else target
        return Page([(piece.fd, piece.data) for piece in kept], start, end)

    def _near(self, position: int) -> m.ReadLog:
        """Return a request to read from about `position`. It uses `tail`, since an offset must be a piece's start."""
        return m.ReadLog(self._job, tail=max(self.end() - position, 0)) if position else m.ReadLog(self._job)

    def _pieces(self, question: m.ReadLog) -> Iterator[_Piece]:
        while (part := self._ask(question)).pieces:
            position = part.next_offset - sum(len(data) + _HEADER_BYTES for _, data in part.pieces)
            for fd, data in part.pieces:
                start, position = position, position + len(data) + _HEADER_BYTES
                yield _Piece(fd, data, max(start, 0), position)
            question = m.ReadLog(self._job, part.next_offset)
