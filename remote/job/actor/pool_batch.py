"""A pool's batch of items while it runs. The thread at the socket may cut it short when one item is slow."""

from __future__ import annotations

import threading
from time import monotonic

from remote.calls import items
from remote.calls.pickling.values import Payload
from remote.calls.stream import CallRecord


class Batch:
    """A batch stays in `running` until it is closed."""

    def __init__(self, record: CallRecord, running: dict[str, Batch]) -> None:
        request = items.unpack(record)
        self.items, self.shared, self.stores = request.values, request.extra, request.stores
        self.times: list[float] = []
        """The start and the end of each item whose outcome is still to be sent. The running thread appends to it."""
        self._lock = threading.Lock()
        self._results: list[Payload] = []
        self._left, self._bytes = len(self.items), 0
        """`_left` counts the item that is running and those that have not started."""
        self._began = monotonic()
        self._running, self._name = running, str(record.seq)
        running[self._name] = self

    def add(self, result: Payload, last: bool = False) -> bool:
        """Note an item's result, and say whether to run the next."""
        with self._lock:
            self._results.append(result)
            self._bytes += len(result[0])
            self._left = 0 if last or self._bytes >= items.BATCH_BYTES or items.is_large(result) else self._left - 1
            return self._left > 0

    def cut(self) -> Payload | None:
        """Let no further item start. Return the results so far, or None if the next reply will say as much."""
        with self._lock:
            if not self._left or (self._left == 1 and not self._results):
                return None
            so_far, self._results, self._left = self._results, [], 1
            times = self.times[: 2 * len(so_far)]
            del self.times[: len(times)]
        return items.pack(items.Items(so_far, times=items.pack_times([*times, monotonic()])))

    def close(self, error: bytes = b"", interrupted: bool = False) -> Payload:
        with self._lock:
            self._left = 0
        self._running.pop(self._name, None)
        now = monotonic()
        times = items.pack_times([*self.times, now])
        return items.pack(items.Items(self._results, error, now - self._began, times, interrupted))
