"""An executor's calls, each with a standard future. They go out one by one, so that a future knows when it runs."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from remote.client.futures import ErrorFactory
from remote.client.threads import activity
from remote.parallel.pools.work_queue import Outcome, WorkItem, WorkQueue, load


class ExecutorCall(WorkItem):
    __slots__ = ("function_name",)
    function_name: str


class ExecutorCalls(WorkQueue):
    """An item's key is its future. A thread of its own settles them, since their callbacks may take any time."""

    def __init__(self, method: str, retries: int, label: str) -> None:
        super().__init__(method, retries)
        self._label = label
        self.closed = False
        """Nothing more will be added."""
        self._running: set[Future[Any]] = set()
        self._outcomes: SimpleQueue[tuple[Future[Any], Outcome] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._settle, name="xparl-futures", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def take(self, actors: int) -> list[WorkItem]:
        while self.queue:
            item = self.queue.popleft()
            if item.key in self._running or item.key.set_running_or_notify_cancel():
                self._running.add(item.key)
                self.out += 1
                return [item]
        return []

    def function_name_of(self, item: WorkItem) -> str:
        assert isinstance(item, ExecutorCall)
        return item.function_name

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
        while self.take(1):
            self.out -= 1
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
            future, outcome = entry
            try:
                result = load(outcome, self._label)
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(result)
                del result
            del entry, future, outcome  # or the result would stay in memory until the next one came
