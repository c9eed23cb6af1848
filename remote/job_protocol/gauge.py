"""Shared memory in which an actor notes its current call. The worker can read it even while the GIL is held."""

import mmap
import os
import struct
import threading
import time
from typing import Any

from remote.job_protocol.steps import Spans


class Gauge:
    _LAYOUT = struct.Struct("=Qd64s")
    _NUMBERS = struct.Struct("=Qd")
    """The start of the layout. The method's name is written only when it changes."""

    def __init__(self, fd: int) -> None:
        os.ftruncate(fd, mmap.PAGESIZE)
        self._page = mmap.mmap(fd, mmap.PAGESIZE)
        self._calls, self._method = 0, ""
        self._running: dict[int, list[Any]] = {}
        self._lock = threading.Lock()
        self.spans: Spans | None = None

    def begin(self, method: str, now: float) -> None:
        if method == self._method:
            self._NUMBERS.pack_into(self._page, 0, self._calls, now)
        else:
            self._method = method
            self._LAYOUT.pack_into(self._page, 0, self._calls, now, method.encode())
        if self.spans:
            self.spans.begin()

    def end(self) -> None:
        self._calls += 1
        self._NUMBERS.pack_into(self._page, 0, self._calls, 0.0)
        if self.spans:
            self.spans.end()

    def enter(self, method: str) -> object:
        """Like `begin`, for concurrent calls, of which the oldest is shown. Pass the result to `leave`."""
        call = [time.monotonic(), method.encode()]
        with self._lock:
            self._running[id(call)] = call
            self._show_oldest()
        if self.spans:
            self.spans.begin()
        return call

    def leave(self, call: object) -> None:
        with self._lock:
            del self._running[id(call)]
            self._calls += 1
            self._show_oldest()
        if self.spans:
            self.spans.end()

    def _show_oldest(self) -> None:
        self._LAYOUT.pack_into(self._page, 0, self._calls, *next(iter(self._running.values()), (0.0, b"")))

    def read(self) -> tuple[int, str, float]:
        """Return the number of completed calls, the running method if any, and for how many seconds it has run."""
        calls, since, method = self._LAYOUT.unpack_from(self._page)
        if not since:
            return calls, "", 0.0
        return calls, method.rstrip(b"\0").decode(errors="ignore"), time.monotonic() - since

    def close(self) -> None:
        self._page.close()
