"""Keeps the mappings of values that an actor reads again and again, since mapping a page costs more than reading it."""

from __future__ import annotations

import resource
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from remote.resources import MIB
from remote.system.linux import is_unwritten
from remote.transport.event_loop import EventLoop

_KEPT_S = 1.0
"""A mapping keeps the value's memory from being freed, so it is not kept for long after its last use."""
_REMEMBERED_IDS = 64
_KEPT_AT_ONCE_BYTES = 64 * MIB


@dataclass(slots=True, eq=False)
class _KeptMapping:
    memory: Any
    used_at: float
    faults: int
    """The process's page faults at the last moment when the mapping was known to be unwritten."""


class MappingCache:
    """A mapping is handed out again only if nothing refers to it and nobody has written to it, so it is as good as new.

    Every array over a mapping holds a reference to it, so the reference count shows whether it is free.
    """

    def __init__(self, loop: EventLoop) -> None:
        self._loop, self._lock = loop, threading.Lock()
        self._kept: dict[str, _KeptMapping] = {}
        self._timer_is_set = False
        self._seen: deque[str] = deque(maxlen=_REMEMBERED_IDS)
        """A smaller value is kept only from its second reading, since its worker cannot reuse a file that is mapped."""

    def get(self, value_id: str, map_anew: Callable[[], Any]) -> Any:
        """`map_anew` may give None, which is passed on."""
        with self._lock:
            kept = self._kept.pop(value_id, None)
        memory = kept.memory if kept and _is_free(kept) and _is_unwritten(kept) else map_anew()
        with self._lock:
            if memory is not None and (value_id in self._seen or len(memory) >= _KEPT_AT_ONCE_BYTES):
                self._kept[value_id] = _KeptMapping(memory, time.monotonic(), _page_faults())
                if not self._timer_is_set:
                    self._timer_is_set = True
                    self._loop.post(self._expire)
            elif memory is not None:
                self._seen.append(value_id)
        return memory

    def _expire(self) -> None:
        now = time.monotonic()
        with self._lock:
            for kept in self._kept.values():
                if not _is_free(kept):
                    kept.used_at = now
            self._kept = {value_id: kept for value_id, kept in self._kept.items() if now < kept.used_at + _KEPT_S}
            self._timer_is_set = bool(self._kept)
            if self._kept:
                self._loop.later(_KEPT_S / 2, self._expire)


def _is_unwritten(kept: _KeptMapping) -> bool:
    """A first write to a page is a fault, and counting those is far quicker than asking the kernel about each page."""
    return 0 < kept.faults == _page_faults() or is_unwritten(kept.memory)


def _page_faults() -> int:
    """Return the faults of all this process's threads. A sandbox that does not count them gives 0."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def _references(kept: _KeptMapping) -> int:
    return sys.getrefcount(kept.memory)


_UNSHARED = _references(_KeptMapping(bytearray(), 0.0, 0))  # A free mapping's count depends on the Python version.


def _is_free(kept: _KeptMapping) -> bool:
    return _references(kept) == _UNSHARED
