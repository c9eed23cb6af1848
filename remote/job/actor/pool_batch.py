"""A pool's batch of items while it runs. The thread at the socket may cut it short when one item is slow."""

from __future__ import annotations

import threading
from time import monotonic
from typing import Any

from remote.calls import items
from remote.calls.journal import JOURNAL_BYTES, BatchJournal
from remote.calls.pickling.values import Payload
from remote.calls.stream import CallRecord
from remote.system.shared_memory import map_offered


class Batch:
    """A batch stays in `running` until it is closed.

    The running thread looks at `is_stopped` after each result, and a cut looks at the results after it has set that.
    So at most one item ends after a cut, and a plain result can be appended to `results` without the lock.
    """

    def __init__(self, record: CallRecord, running: dict[str, Batch]) -> None:
        request = items.unpack(record)
        self.items, self.shared, self.stores = request.values, request.extra, request.stores
        self.takes_plain = request.takes_plain
        self.results: list[Any] = []
        self.times: list[float] = []
        """The start and the end of each item that has run. The running thread appends to it."""
        self.is_stopped = False
        """No further item may start."""
        self._lock = threading.Lock()
        self._bytes = self._sent = 0
        """`_sent` counts the results that a cut has taken."""
        self._journal: BatchJournal | None = None
        if request.journal and (memory := map_offered(request.journal, JOURNAL_BYTES)):
            self._journal = BatchJournal(memory)
        elif request.journal:  # The caller takes an empty journal to mean that no item but the first has started.
            del self.items[1:]
        self._began = monotonic()
        self._running, self._name = running, str(record.seq)
        running[self._name] = self

    def add(self, result: Payload) -> None:
        with self._lock:
            self.results.append(result)
            self._bytes += len(result[0])
            is_full = self._bytes >= items.BATCH_BYTES or items.is_large(result)
            if is_full or (self._journal and not self._journal.append(result[0])):
                self.is_stopped = True

    def cut(self) -> Payload | None:
        """Let no further item start. Return the results so far, or None if the next reply will say as much."""
        with self._lock:
            was_stopped, self.is_stopped = self.is_stopped, True
            so_far = self.results[:]
            if was_stopped or len(self.items) in (1, len(so_far)):
                return None
            self._sent = len(so_far)
        return items.pack(items.Items(so_far, times=items.pack_times([*self.times[: 2 * len(so_far)], monotonic()])))

    def close(self, error: bytes = b"", interrupted: bool = False) -> Payload:
        with self._lock:
            self.is_stopped = True
        self._running.pop(self._name, None)
        now = monotonic()
        times = items.pack_times([*self.times[2 * self._sent :], now])
        return items.pack(items.Items(self.results[self._sent :], error, now - self._began, times, interrupted))
