"""The calls of one function that wait for a process. Quick ones leave in batches, as a map's items do."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from remote.calls.pickling.values import Payload
from remote.client.futures import ErrorFactory
from remote.client.threads.io_thread import IoThread
from remote.parallel.functions.future import OpenCalls
from remote.parallel.functions.totals import Totals
from remote.parallel.pools.work_queue import Outcome, WorkItem, WorkQueue
from remote.shipping.state.pickling import needs_of


class FunctionCalls(WorkQueue):
    """An item's key is its future. `shared` is the pickled function, or is empty if each item brings the function."""

    def __init__(
        self,
        method: str,
        retries: int,
        shared: Payload,
        streams: bool,
        io_thread: IoThread,
        wake: Callable[[], object],
        totals: Totals,
    ) -> None:
        super().__init__(method, retries, shared[0])
        self.needs, self.streams, self.function_name = needs_of(shared), streams, method
        self.open = OpenCalls(method, io_thread, wake, totals)
        self.is_posted = False
        """The dispatcher knows of this queue."""

    @property
    def unfinished(self) -> int:
        return len(self.open.unsent) + len(self.open.sent)

    def take(self, actors: int) -> list[WorkItem]:
        while taken := super().take(actors):
            batch = [item for item in taken if self.open.start(item.key)]
            self.out -= len(taken) - len(batch)
            if batch:
                return batch
        return []

    def give_back(self, batch: list[WorkItem]) -> None:
        for item in batch:
            self.open.take_back(item.key)
        super().give_back(batch)

    def describe(self, batch: list[WorkItem]) -> str:
        return f"this call of {self.method}" + (f", in a batch of {len(batch)} quick calls" if len(batch) > 1 else "")

    def deliver(self, batch: list[WorkItem], outcomes: Sequence[Outcome]) -> None:
        for item, outcome in zip(batch, outcomes, strict=True):
            self.open.settle(item.key, outcome)
        self.open.wake_waiters()

    def refresh(self, slots: int) -> bool:
        if self.open.cancels:
            self.open.forget_settled_cancels()
        while self.queue and self.queue[0].key.cancelled():
            self.queue.popleft()
        return True

    def fail(self, error: ErrorFactory) -> None:
        while batch := self.take(1):
            self.out -= len(batch)
        for future in list(self.open.sent):
            self.open.settle(future, error)
        self.open.wake_waiters()
