"""Allocates the memory into which large values are received, and reuses that memory when it is free again."""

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
    """Return a private, writable buffer of unspecified content.

    NumPy's allocator skips the zeroing and asks for huge pages. Without that, allocating costs more than filling.
    """
    empty = getattr(sys.modules.get("numpy"), "empty", None)
    return empty(size, "u1") if size and empty else bytearray(size)


class BufferPool:
    """Hands a large buffer out again once nothing else refers to it, since fresh pages cost as much as the copy.

    Every view of a buffer, by NumPy, torch, Arrow or `memoryview`, holds a reference to that buffer, so the reference
    count shows whether the buffer is free. An unused pool empties itself. Any thread may use the pool.
    """

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._lock = threading.RLock()
        self._recent: list[Any] = []
        self._used = self._timer_is_set = False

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
            if not self._timer_is_set:
                self._timer_is_set = True
                self._loop.post(self._empty_if_unused)
            return recent[-1]

    def _empty_if_unused(self) -> None:
        with self._lock:
            self._timer_is_set, self._used = self._used, False
            if self._timer_is_set:
                self._loop.later(_KEPT_S, self._empty_if_unused)
            else:
                self._recent.clear()


def _references(buffers: list[Any], position: int) -> int:
    return sys.getrefcount(buffers[position])


_UNSHARED = _references([bytearray()], 0)  # The count of a free buffer depends on the Python version.
