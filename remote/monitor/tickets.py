"""Tickets stand for a key in a link, which cannot have a header. Each is good for one path, once and briefly."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable

VALID_S = 60.0


class Tickets:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._issued: dict[tuple[str, str], tuple[str, float]] = {}

    def issue(self, key: str, path: str) -> str:
        ticket, now = secrets.token_urlsafe(24), self._clock()
        with self._lock:
            self._issued = {name: entry for name, entry in self._issued.items() if entry[1] > now}
            self._issued[ticket, path] = key, now + VALID_S
        return ticket

    def redeem(self, ticket: str, path: str) -> str:
        """The key that it stands for, or an empty one."""
        with self._lock:
            key, expires = self._issued.pop((ticket, path), ("", 0.0))
        return key if expires > self._clock() else ""
