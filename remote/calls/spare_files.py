"""The memory of values that were just freed, kept for the next ones, since fresh pages are far slower to fill.

A reader's mapping would see a file change, so a file is used again only if the kernel says that nobody has it open.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from typing import NamedTuple

from remote.transport.event_loop import EventLoop

_KEPT_S = 2.0
_MOST_FILES = 256
_ID_BYTES = 32


class _Spare(NamedTuple):
    fd: int
    user: str
    size: int
    until: float


class SpareFiles:
    """Any thread may `take`. The other methods are for the event loop."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop, self._lock = loop, threading.RLock()
        self._spares: deque[_Spare] = deque()
        self._timer_is_set = False

    def add(self, fd: int, user: str, size: int) -> None:
        """Take the descriptor over."""
        with self._lock:
            self._spares.append(_Spare(fd, user, size, time.monotonic() + _KEPT_S))
            if not self._timer_is_set:
                self._expire()

    def take(self, user: str, size: int) -> int | None:
        """Return the descriptor of a file of about this size, which has only ever held this user's values."""
        from remote.system.linux import only_user_of  # This import works only on Linux.

        with self._lock:
            for spare in reversed(self._spares):
                if spare.user == user and size / 2 <= spare.size <= 2 * size:
                    with only_user_of(spare.fd) as is_only_user:
                        if is_only_user:
                            os.pwrite(spare.fd, bytes(_ID_BYTES), 0)  # A late reader sees that it is not the value.
                            self._spares.remove(spare)
                            return spare.fd
            return None

    def trim(self, most_bytes: int) -> None:
        with self._lock:
            size = sum(spare.size for spare in self._spares)
            while self._spares and (size > most_bytes or len(self._spares) > _MOST_FILES):
                size -= self._spares[0].size
                os.close(self._spares.popleft().fd)

    def _expire(self) -> None:
        with self._lock:
            now = time.monotonic()
            while self._spares and self._spares[0].until <= now:
                os.close(self._spares.popleft().fd)
            self._timer_is_set = bool(self._spares)
            if self._spares:
                self._loop.later(self._spares[0].until - now, self._expire)
