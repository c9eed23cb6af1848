"""One actor of a pool, and the batches that it has been sent."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from remote.calls import items
from remote.calls import stream as s
from remote.calls.pickling.values import Payload
from remote.calls.stream import CallRecord
from remote.client import call_log
from remote.client.futures import ErrorFactory, FutureObject, abandon, cancel_key, error_of, listen, reply_of
from remote.client.io.actor_driver import ActorDriver
from remote.client.io.call_queue import CallQueue
from remote.client.payloads import NOTHING, with_view
from remote.exceptions import ActorDiedError, ClusterError
from remote.parallel.pools.work_queue import WorkItem, WorkQueue

_TIMEOUT_S = 0.02
"""A batch that takes longer is cut short, so that its other items need not wait behind a slow one."""


class SentWork(Protocol):
    """What a dispatcher needs of the work that an actor has. `SentBatch` explains the members."""

    cut_at: float

    @property
    def work(self) -> WorkQueue: ...
    @property
    def error(self) -> ErrorFactory | None: ...
    def advance(self, now: float) -> bool: ...
    def lose(self, error: ErrorFactory, for_good: bool) -> None: ...


class SentBatch:
    """A batch on its way. Each item goes back to its work queue exactly once: finished, unstarted or lost."""

    def __init__(self, work: WorkQueue, batch: list[WorkItem], member: PoolActor, journal: str = "") -> None:
        self.work, self.batch, self._member = work, batch, member
        values, stores = [item.payload for item in batch], work.stores_results
        request = items.Items(values, work.shared, stores=stores, takes_plain=work.takes_plain, journal=journal)
        self._answer = member.send(s.EACH, work.method, with_view(items.pack(request), batch[0].view))
        self._cut: FutureObject[Any] | None = None
        self._name = batch[0].function_name or work.function_name or f"{member.driver.label}.{work.method}"
        self._heard_at = time.monotonic()
        """When the batch was sent, or when its latest results came."""
        self._plan_cut()

    def _plan_cut(self) -> None:
        self.cut_at = time.monotonic() + _TIMEOUT_S if len(self.batch) > 1 else math.inf

    @property
    def error(self) -> ErrorFactory | None:
        """The error with which the actor was lost, if it was. An item's own error is part of the answer instead."""
        return error_of(self._answer)

    def advance(self, now: float) -> bool:
        """Pass on what has been heard, and say whether the batch is over."""
        answer = reply_of(self._answer)  # read first, since the reply to a cut arrives before the batch's own
        so_far = reply_of(self._cut) if self._cut else None
        if so_far:
            self._cut = None
            if so_far.kind == s.VALUE:
                self.work.sizer.note_slow_item()
                self._hand_over(items.unpack(so_far), running=1)
            self._plan_cut()
        if answer:
            results = items.unpack(answer) if answer.kind == s.VALUE else items.Items([])
            self.work.sizer.note(len(self.batch), len(results.values), results.seconds)
            self._hand_over(results, running=0)
            return True
        if now >= self.cut_at:
            self.cut_at = math.inf
            self._cut = self._member.send(s.CANCEL, cancel_key(self._answer), NOTHING)
        return False

    def _hand_over(self, results: items.Items, running: int) -> None:
        outcomes: list[Payload | ErrorFactory] = [*results.values]
        if results.extra:
            outcomes.append(ErrorFactory.of_reply(CallRecord(s.ERROR, 0, body=results.extra)))
        batch, done, self._heard_at = self.batch, len(outcomes), time.monotonic()
        if ran := len(results.times) // items.TIMES_BYTES:
            stopped: call_log.Outcome = "failed" if results.extra else "cancelled"
            self._log(ran, results.times, "done" if ran == len(results.values) else stopped)
        self.batch = batch[done : done + running]
        self.work.give_back(batch[done + running :])
        if done:
            self.work.finish(batch[:done], outcomes)

    def lose(self, error: ErrorFactory, for_good: bool) -> None:
        """`for_good` says that no other actor can be had either."""
        now = time.monotonic()
        self._log(1, items.pack_times([self._heard_at, now, now]), "lost")
        if for_good:  # the items then fail with the others, with the cluster's error and not one actor's
            self.work.give_back(self.batch)
        else:
            self.work.lose(self.batch, error, self._member.driver.state.location.preempted)

    def _log(self, calls: int, times: bytes, last: call_log.Outcome) -> None:
        driver = self._member.driver
        if route := driver.last_route:
            process = call_log.process_of(driver.job, driver.label, route)
            call_log.batches.add(call_log.Entry(process, self._heard_at, calls, times, self._name, last))


class PoolActor:
    def __init__(self, handle: Any, failed_starts: int, wake: Callable[..., object]) -> None:
        self.handle, self._wake = handle, wake
        self.driver: ActorDriver = handle.__xparl_lease__.driver
        self.call_queue: CallQueue = self.driver.call_queue
        assert self.driver.creation and self.driver.construction
        self.creation = self.driver.creation
        self.creation.answered.add_done_callback(wake)
        self.prerequisite: FutureObject[Any] | None = self.watch(self.driver.construction)
        """The call that must succeed before the actor takes work: its constructor, a `set_state`, or a reconnect."""
        self.version = 0
        """The version of the latest `set_state` that the actor has had."""
        self.working = False
        """The actor may take work, since it has had every broadcast that the others have had."""
        self.failed_starts = failed_starts
        """How many actors in a row failed to start before this one was asked for."""
        self.batches: list[SentWork] = []
        self.made_at = self.used_at = time.monotonic()
        """When the actor was asked for, and when it last had work. They decide when a function's process ends."""

    def watch(self, future: FutureObject[Any]) -> FutureObject[Any]:
        abandon(future)
        listen(future, self._wake)
        return future

    def send(self, kind: int, name: str, payload: Payload) -> FutureObject[Any]:
        return self.watch(self.call_queue.submit(kind, name, payload))

    @property
    def waits_for_room(self) -> bool:
        return not self.working and (self.driver.state.is_unborn or not self.creation.answered.done())

    @property
    def is_connected(self) -> bool:
        return bool(self.call_queue.fds and self.driver.route)


def is_death(error: ErrorFactory | None) -> bool:
    """Whether the error says that the actor is lost, and was not raised by the user's code."""
    return error is not None and isinstance(error.make(), ActorDiedError | ClusterError)
