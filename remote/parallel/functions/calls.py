"""The calls of one function that wait for their inputs or for a process. Quick ones leave in batches."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from remote.calls import items
from remote.calls import stream as s
from remote.calls.pickling import errors
from remote.calls.pickling.inputs import InputNotReady
from remote.calls.pickling.values import Payload, size_of
from remote.calls.value_files import is_stored
from remote.client.futures import ErrorFactory, FutureObject, UnreadError, error_of, listen, reply_of
from remote.client.inputs import Inputs
from remote.client.payloads import NOTHING
from remote.client.threads.io_thread import IoThread
from remote.client.values.shared import OwnedValues, SharedValue
from remote.parallel.functions.future import FunctionFuture, OpenCalls
from remote.parallel.functions.totals import Totals
from remote.parallel.pools.work_queue import Outcome, WorkItem, WorkQueue
from remote.shipping.state.pickling import needs_of
from remote.shipping.state.views import Tracker, View


class DependentItem(WorkItem, kw_only=True):
    """A call with futures among its arguments. It gets its payload, and the rest of its view, once they are done."""

    inputs: Inputs


def dependent_item(inputs: Inputs, view: View) -> DependentItem:
    inputs.capture(view)
    return DependentItem(None, NOTHING, view, inputs=inputs)


class CallsOwner(Protocol):
    """What the calls need of their `FunctionDispatcher`."""

    io_thread: IoThread
    tracker: Tracker
    values: OwnedValues
    error: ErrorFactory | None

    def wake(self) -> None: ...
    def enqueue(self, calls: FunctionCalls, item: WorkItem) -> bool: ...


class FunctionCalls(WorkQueue):
    """An item's key is its future. `shared` is the pickled function, or is empty if each item brings the function."""

    stores_results = True

    def __init__(
        self, method: str, retries: int, shared: Payload, streams: bool, dispatcher: CallsOwner, totals: Totals
    ) -> None:
        super().__init__(method, retries, shared[0])
        self.needs, self.streams, self.function_name = needs_of(shared), streams, method
        self._dispatcher, self._retries = dispatcher, retries
        self.open = OpenCalls(method, dispatcher.io_thread, dispatcher.wake, totals)
        self.is_posted = False
        """The dispatcher knows of this queue."""
        self.latest_view: View | None = None
        self.has_inputs = False
        self._recomputers: weakref.WeakSet[Callable[[str], None]] = weakref.WeakSet()
        """There is one for each result that may yet have to be computed again."""

    @property
    def expects_work(self) -> bool:
        return bool(self.queue or self.open.unsent or self._recomputers)

    def note_view(self, view: View) -> None:
        self.latest_view = view
        self.open.possible_needs |= view.result_needs

    def queue_when_ready(self, item: DependentItem) -> None:
        """The item's future must be among the unsent ones."""
        self.has_inputs = True
        self.open.possible_needs |= item.inputs.possible_needs
        item.inputs.when_ready(partial(self._fill, item), self.open)

    def _fill(self, item: DependentItem) -> None:
        inputs = item.inputs
        payload, view = inputs.filled(may_wait=False), inputs.extend(item.view, self._dispatcher.tracker)
        if payload is None or view is None:
            self.open.settle_unsent(item.key, inputs.outcome())
            return
        item.payload, item.view, item.size = payload, view, size_of(payload)
        item.alone |= items.is_large(payload)
        self._enqueue(item)

    def _enqueue(self, item: WorkItem) -> None:
        if not self._dispatcher.enqueue(self, item):
            assert self._dispatcher.error
            self.open.settle_unsent(item.key, UnreadError(self._dispatcher.error))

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
            if isinstance(outcome, ErrorFactory):
                if type(item) is DependentItem and _lacked_an_input(item, outcome):
                    self.open.take_back(item.key)
                    self._queue_when_computed(item, item.inputs.shared_values)
                    continue
            elif is_stored(outcome[0]) and not isinstance(item.key, _Recomputation):
                title = f"a result of {self.method}"
                value = self._dispatcher.values.of_result(outcome[0], title, self._recomputer_for(item))
                self.open.settle_with_shared(item.key, value)
                continue
            self.open.settle(item.key, outcome)
        self.open.wake_waiters()

    # Lost values

    def _queue_when_computed(self, item: DependentItem, left: list[SharedValue]) -> None:
        while left:
            if left.pop().call_when_computed(partial(self._queue_when_computed, item, left)):
                return
        self._fill(item)

    def _recomputer_for(self, item: WorkItem) -> Callable[[str], None] | None:
        """The loss of a result counts as a retry, like the death of a process."""
        if item.deaths >= self._retries:
            return None
        again = copy.copy(item)
        again.key, again.deaths, again.alone = None, item.deaths + 1, True  # Its future would keep the value alive.
        recomputer = partial(self._recompute, again)
        self._recomputers.add(recomputer)
        return recomputer

    def _recompute(self, item: WorkItem, key: str) -> None:
        def on_done(future: FutureObject[Any]) -> None:
            error, reply = error_of(future), reply_of(future)
            if reply and reply.kind == s.VALUE:
                self._dispatcher.values.recomputed(key, (reply.body, reply.buffers), self._recomputer_for(item))
            else:
                why = errors.summary(error.tell()) if error else "the call was cancelled"
                self._dispatcher.values.recomputed(key, why, None)

        item.key = _Recomputation(self.open)
        listen(item.key, on_done)
        self.open.unsent.add(item.key)
        self._enqueue(item)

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


class _Recomputation(FunctionFuture[Any]):
    """The future of a call that is run again for its lost result."""

    __slots__ = ()


def _lacked_an_input(item: DependentItem, error: ErrorFactory) -> bool:
    """Whether the function did not start, because one of its inputs is being computed again."""
    may_have = any(value.was_recomputed for value in item.inputs.shared_values)
    return may_have and isinstance(getattr(error.make(), "cause", None), InputNotReady)
