"""Memory for received buffers."""

from __future__ import annotations

import sys
import threading
from typing import Any

from remote.resources import MIB
from remote.transport.event_loop import EventLoop

_LEAST_BYTES = MIB // 4
_KEPT_BYTES = 256 * MIB
_KEPT_BUFFERS = 16
_KEPT_S = 0.5


def allocate(size: int) -> Any:
    """A private, writable buffer of unspecified content.

    NumPy's allocator skips the zeroing and asks for huge pages, which together cost more than the copy that follows.
    """
    empty = getattr(sys.modules.get("numpy"), "empty", None)
    return empty(size, "u1") if size and empty else bytearray(size)


class BufferPool:
    """Hands a large buffer out again once nothing else refers to it, since fresh pages cost as much as the copy.

    Every view of a buffer, by NumPy, torch, Arrow or `memoryview`, holds a reference to it, so the count tells.
    Safe from any thread.
    """

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._lock = threading.RLock()
        self._recent: list[Any] = []
        self._used = self._timed = False

    def allocate(self, size: int) -> Any:
        if not _LEAST_BYTES <= size <= _KEPT_BYTES:
            return allocate(size)
        with self._lock:
            recent, self._used = self._recent, True
            for position in range(len(recent)):
                if len(recent[position]) == size and _references(recent, position) == _UNSHARED:
                    recent.append(recent.pop(position))
                    return recent[-1]
            while len(recent) >= _KEPT_BUFFERS or sum(map(len, recent)) + size > _KEPT_BYTES:
                del recent[0]
            recent.append(allocate(size))
            if not self._timed:
                self._timed = True
                self._loop.post(self._age)
            return recent[-1]

    def _age(self) -> None:
        with self._lock:
            self._timed, self._used = self._used, False
            if self._timed:
                self._loop.later(_KEPT_S, self._age)
            else:
                self._recent.clear()


def _references(buffers: list[Any], position: int) -> int:
    return sys.getrefcount(buffers[position])


_UNSHARED = _references([bytearray()], 0)
