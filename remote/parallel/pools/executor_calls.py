"""An executor's calls, each with a standard future. Quick calls of one function go out in batches."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from remote.client.futures import ErrorFactory
from remote.client.noted_waits import mark_pending
from remote.client.threads import activity
from remote.parallel.pools.work_queue import BatchSizer, Outcome, WorkItem, WorkQueue, load


class ExecutorCalls(WorkQueue):
    """An item's key is its future. A thread of its own settles them, since their callbacks may take any time."""

    def __init__(self, method: str, retries: int, label: str) -> None:
        super().__init__(method, retries)
        self._label = label
        self.closed = False
        """Nothing more will be added."""
        self.cancels_unstarted = False
        self._latest_name = ""
        """The function whose calls the sizer goes by."""
        self._running: set[Future[Any]] = set()
        self._outcomes: SimpleQueue[tuple[Future[Any], Outcome | None] | None] = SimpleQueue()
        """A future without an outcome is to be cancelled."""
        self._thread = threading.Thread(target=self._settle, name="xparl-futures", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def take(self, actors: int) -> list[WorkItem]:
        while self.queue:
            if self.queue[0].function_name != self._latest_name:
                self._latest_name, self.sizer = self.queue[0].function_name, BatchSizer()
            taken = super().take(actors)
            batch = [item for item in taken if item.key in self._running or item.key.set_running_or_notify_cancel()]
            self._running.update(item.key for item in batch)
            self.out -= len(taken) - len(batch)
            if batch:
                return batch
        return []

    def give_back(self, batch: list[WorkItem]) -> None:
        """A call that has not started can be cancelled again."""
        waiting = []
        for item in batch:
            future = item.key
            if future in self._running and not item.deaths:
                self._running.remove(future)
                mark_pending(future)
                if self.cancels_unstarted:
                    self._outcomes.put((future, None))
                    continue
            waiting.append(item)
        self.out -= len(batch) - len(waiting)
        super().give_back(waiting)

    def describe(self, batch: list[WorkItem]) -> str:
        return "this call"

    def deliver(self, batch: list[WorkItem], outcomes: Sequence[Outcome]) -> None:
        for item, outcome in zip(batch, outcomes, strict=True):
            if item.key in self._running:
                self._running.remove(item.key)
                self._outcomes.put((item.key, outcome))

    def refresh(self, slots: int) -> bool:
        expecting = not self.closed  # read first, since the last item is added before this is set
        while self.queue and self.queue[0].key.cancelled():
            self.queue.popleft().key.set_running_or_notify_cancel()
        return expecting

    def fail(self, error: ErrorFactory) -> None:
        while batch := self.take(1):
            self.out -= len(batch)
        while self._running:
            self._outcomes.put((self._running.pop(), error))

    def end(self) -> None:
        """Let the thread finish. The dispatcher calls this when it ends."""
        self._outcomes.put(None)

    def join(self) -> None:
        with activity.blocked((self,)):
            self._thread.join()

    def _settle(self) -> None:
        while entry := self._outcomes.get():
            self._settle_one(*entry)
            del entry  # or the result would stay in memory until the next one came

    def _settle_one(self, future: Future[Any], outcome: Outcome | None) -> None:
        if outcome is None:
            future.cancel()
            future.set_running_or_notify_cancel()
            return
        try:
            result = load(outcome, self._label)
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)
