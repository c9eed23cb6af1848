"""Items that wait for a pool's actors: how many go in a batch, and what becomes of them after a death."""

from __future__ import annotations

import abc
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from remote.calls import items
from remote.calls.pickling import values
from remote.calls.pickling.values import Payload
from remote.client.futures import ErrorFactory
from remote.exceptions import RemoteError
from remote.protocol.retries import for_item
from remote.shipping.state.views import View

Outcome = Payload | ErrorFactory
"""In a map, an outcome may also be a plain value (`calls/items.py`)."""

_BATCH_S = 0.005
"""How long a batch should take: enough to make a round trip count for little, and too little to hold anybody up."""
_GROWTH = 4
_ROUND_TRIP_S = 0.0002


class WorkItem(msgspec.Struct, eq=False):
    key: Any
    payload: Any
    """The pickled arguments or, in a `PlainItem`, the only argument."""
    view: View
    """The program's state when the item was submitted."""
    size: int = 0
    alone: bool = False
    deaths: int = 0
    function_name: str = ""
    """The function that the item calls, in a queue whose items may call any."""


class PlainItem(WorkItem, gc=False):
    """A map's item whose argument is a plain value. A map drops its items, so the collector need not see them."""


def pickled_item(key: Any, payload: Payload, view: View) -> WorkItem:
    return WorkItem(key, values.captured(payload), view, values.size_of(payload), items.is_large(payload))


def load(outcome: Outcome, label: str) -> Any:
    if isinstance(outcome, ErrorFactory):
        raise outcome.make()
    if type(outcome) is not tuple:
        return outcome
    try:
        return values.load(*outcome)
    except Exception as error:
        raise ErrorFactory.of_loading(label, error).make() from None


class BatchSizer:
    """How many items make a batch, going by how long the latest took in the actor."""

    def __init__(self, size: int = 1) -> None:
        self.size = min(size, items.MOST_ITEMS)
        self.least_share = 1
        """So many items take no longer than a round trip, so it does not pay to share them between actors."""

    def note(self, sent: int, done: int, seconds: float) -> None:
        if done:
            most = min(_GROWTH * self.size, items.MOST_ITEMS) if done == sent else done
            rate = done / max(seconds, 1e-9)
            self.size = max(1, min(most, int(_BATCH_S * rate)))
            self.least_share = max(1, int(_ROUND_TRIP_S * rate))

    def note_slow_item(self) -> None:
        self.size = self.least_share = 1


class WorkQueue(abc.ABC):
    """The methods are for the dispatcher's thread. Other threads only append to `queue`."""

    stores_results = False
    """Whether large results stay with the workers that made them."""
    takes_plain = False
    """Whether an outcome may be a plain value."""

    def __init__(self, method: str, retries: int, shared: bytes = b"") -> None:
        self.method, self.shared, self._policy = method, shared, for_item(retries)
        self.queue: deque[WorkItem] = deque()
        self.sizer = BatchSizer()
        self.out = 0
        """How many items are with actors now."""
        self.awaited_jobs: Callable[[], list[str]] = list
        """The dispatcher puts its method of this name here, for the threads that wait for results."""
        self.function_name = ""
        """What a timeline calls the items, if they are calls of a plain function and not of `method`."""

    def take(self, actors: int) -> list[WorkItem]:
        """Return the next batch, which is small enough to leave the other actors their share."""
        queue = self.queue
        count = min(self.sizer.size, -(-len(queue) // actors))
        if not count:
            return []
        batch = [first := queue.popleft()]
        size, view, name = first.size, first.view, first.function_name
        for _ in range(0 if first.alone else count - 1):
            item = queue[0]
            if item.alone or size >= items.BATCH_BYTES or item.view is not view or item.function_name != name:
                break
            batch.append(queue.popleft())
            size += item.size
        self.out += len(batch)
        return batch

    def give_back(self, batch: list[WorkItem]) -> None:
        self.out -= len(batch)
        self.queue.extendleft(reversed(batch))

    def finish(self, batch: list[WorkItem], outcomes: Sequence[Outcome]) -> None:
        self.out -= len(batch)
        self.deliver(batch, outcomes)

    def lose(self, batch: list[WorkItem], error: ErrorFactory, preempted: bool = False) -> None:
        """Retry or fail items whose actor died. Any item of a batch may be the cause, so each is retried alone."""
        first = batch[0]  # An item that has used up a retry travels alone, so the first speaks for the batch.
        decision = self._policy.decide("preempted" if preempted else "crashed", first.deaths, in_batch=len(batch) > 1)
        if decision == "retry":
            first.deaths += 1
        if decision != "stop":
            for item in batch:
                item.alone |= not preempted
            self.give_back(batch)
            return
        tries = first.deaths + 1
        advice = f", on all {tries} tries" if tries > 1 else ". With retries=1 or more it would have run again"
        note = f"\nThe actor was lost while it had {self.describe(batch)}{advice}."
        self.finish(batch, [with_note(error, note)] * len(batch))

    @abc.abstractmethod
    def describe(self, batch: list[WorkItem]) -> str: ...

    @abc.abstractmethod
    def deliver(self, batch: list[WorkItem], outcomes: Sequence[Outcome]) -> None: ...

    @abc.abstractmethod
    def refresh(self, slots: int) -> bool:
        """Note how many items can run at once, drop those that nobody wants, and say whether more may be added."""

    @abc.abstractmethod
    def fail(self, error: ErrorFactory) -> None:
        """No item that is still queued will run."""


def with_note(original: ErrorFactory, note: str) -> ErrorFactory:
    return ErrorFactory(lambda: noted(original.make(), note))


def noted(error: BaseException, note: str) -> BaseException:
    """Return a copy of one of xparl's own errors, with the note at the end of its text."""
    if isinstance(error, RemoteError):
        kind, _, cause = error.__reduce__()[1]
        copy: RemoteError = kind.caused_by(f"{error}{note}", cause)
        return copy
    return type(error)(f"{error}{note}")
