"""The dispatcher of a program's functions of equal options. It has processes only while there are calls for them.

While none of its processes can take a call, it has one request at the master, which waits, warns and fails as any
actor does. Further requests wait silently, and without a limit. Its thread ends once it has had nothing to do for a
while, and the next call makes a new dispatcher.
"""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import CancelledError

from remote.calls.pickling import errors
from remote.client.actor_definition import ActorDefinition
from remote.client.futures import ErrorFactory
from remote.client.output import notice
from remote.client.threads.interrupts import uninterrupted
from remote.exceptions import ActorDiedError, ResourceError
from remote.options import actor_options as opts
from remote.parallel.functions import locality
from remote.parallel.functions.calls import DependentItem, FunctionCalls
from remote.parallel.functions.sent_calls import SentCalls
from remote.parallel.functions.streams import SentStream
from remote.parallel.functions.totals import totals_of
from remote.parallel.functions.turns import Turns
from remote.parallel.pools.broadcasts import TRIES
from remote.parallel.pools.dispatcher import Dispatcher, capacity
from remote.parallel.pools.pool_actor import PoolActor, SentBatch, SentWork
from remote.parallel.pools.work_queue import WorkItem, WorkQueue, with_note

IDLE_S = 2.0
"""How long a process is kept without a call."""
_LEAST_TURN_S = 2.0
"""A process is not given up to another user before this age, so that two users do not spend their turns on starts."""
_STARVED_S = 0.1
"""Once the program's other functions have waited this long for room, idle processes end at once."""
_LOOK_S = 0.1
_AGAIN_S = 0.5
"""The pause before a request that has timed out is made again."""
_LEAVING_S = 20.0
"""A process that has been told to end is killed after this long."""
_INTERRUPT_S = 10.0


class FunctionDispatcher(Dispatcher):
    """`siblings` gives the program's function dispatchers, which may compete with this one for room."""

    def __init__(self, definition: ActorDefinition, siblings: Callable[[], Iterable[FunctionDispatcher]]) -> None:
        held, client = opts.resources(definition.options), definition.client
        size = sys.maxsize if held.cpu or held.wants_gpu else capacity(client, held)
        super().__init__("the remote function", definition, size)
        self._opening, self._siblings, self._options = None, siblings, definition.options
        self.io_thread, self.totals, self.values = client.io_thread, totals_of(client), client.cluster.values
        self.calls: dict[Hashable, FunctionCalls] = {}
        self._lock = threading.RLock()
        """Keeps work from being added at the moment when the dispatcher ends."""
        self._turns = Turns(client, held, time.monotonic())
        self._timed: PoolActor | None = None
        """The request that has the user's `start_timeout`, while it waits for room."""
        self._ask_at = 0.0
        self._failed_starts = self._deaths_at_start = 0
        self._leaving: dict[PoolActor, float] = {}
        """The processes that have been told to end, and when to kill each."""
        self._drained: set[PoolActor] = set()
        """The processes on draining workers. They get no further call, and end once they have none."""
        self._interrupted: dict[WorkQueue, tuple[list[PoolActor], threading.Event]] = {}
        """For each interrupted map, the processes that were killed for it, and the event that says they are gone."""
        self.active_at = -math.inf
        """When a call last ran, or a stream was last read."""
        self.starved_since = math.inf

    # For any thread

    def add(self, calls: FunctionCalls, item: WorkItem) -> bool:
        """Queue a call, unless the dispatcher has ended."""
        with self._lock:
            if self.error:
                return False
            if not calls.is_posted:
                calls.is_posted = self.add_work(calls)
            calls.open.unsent.add(item.key)
            if type(item) is not DependentItem:
                calls.queue.append(item)
                self.wake()
                return True
        uninterrupted(calls.queue_when_ready, item)
        return True

    def enqueue(self, calls: FunctionCalls, item: WorkItem) -> bool:
        """Queue a call that was added earlier, unless the dispatcher has ended."""
        with self._lock:
            if self.error:
                return False
            calls.queue.append(item)
        self.wake()
        return True

    def add_work(self, work: WorkQueue) -> bool:
        """Take on a map or a new queue of calls, unless the dispatcher has ended."""
        with self._lock:
            if self.error:
                return False
            work.awaited_jobs = self.awaited_jobs
            if isinstance(work, FunctionCalls):
                work.open.dispatchers_jobs = self.awaited_jobs
            self._inbox.append(work)
            if self._thread.ident is None:
                self._thread.start()
        self.wake()
        return True

    def interrupt(self, work: WorkQueue) -> None:
        """Kill the processes that run items of a stopped map, and wait until they are gone."""
        gone = threading.Event()
        self._interrupted[work] = [], gone
        self.wake()
        if self._thread.is_alive() and not self._ended:
            gone.wait(_INTERRUPT_S)

    @property
    def unfinished(self) -> int:
        """How many calls have no outcome. Streams do not count, since they do nothing until they are read."""
        waiting = [calls for calls in list(self.calls.values()) if not calls.streams]
        return 0 if self._ended else sum(calls.unfinished for calls in waiting)

    def open_work(self) -> tuple[list[WorkQueue], list[SentWork]]:
        """Return the queues and maps, and the batches and streams that the processes have from them."""
        return list(self._works), [sent for member in list(self._members) for sent in list(member.batches)]

    # The loop

    def _begin(self) -> None:
        """No process is asked for until a call needs one."""

    def _dispatch(self) -> None:
        now = time.monotonic()
        if self._interrupted:
            self._kill_interrupted(now)
        if any(calls.open.to_kill for calls in list(self.calls.values())):
            self._kill_cancelled(now)
        if self._drained:
            self._release_drained(now)
        if self._turns.waiting:
            self._give_turn(now)
        if with_inputs := [calls for calls in list(self.calls.values()) if calls.has_inputs and calls.queue]:
            self._dispatch_locally(with_inputs)
        super()._dispatch()

    def _dispatch_locally(self, works: list[FunctionCalls]) -> None:
        takers = [(member, route.worker.id) for member in self._takers() if (route := member.driver.route)]
        workers = {worker for _, worker in takers}
        for member, worker in takers if len(workers) > 1 else ():
            for work in works:
                is_free = len(member.batches) < self._concurrency and not member.prerequisite
                if is_free and (batch := locality.take_local(work, worker, workers)):
                    member.batches.append(self._send(work, batch, member))

    def _preferred_worker(self) -> str:
        return locality.worker_for_process(self._works, sum(not member.working for member in self._members))

    def _takers(self) -> list[PoolActor]:
        takers = super()._takers()
        if self._drained:
            takers = [member for member in takers if member not in self._drained]
        if self._turns.owed:
            takers = [member for member in takers if time.monotonic() < member.made_at + _LEAST_TURN_S]
        if self._interrupted:
            takers = [member for member in takers if all(sent.work not in self._interrupted for sent in member.batches)]
        return takers

    def _send(self, work: WorkQueue, batch: list[WorkItem], member: PoolActor) -> SentWork:
        member.used_at = self.active_at = time.monotonic()
        self._turns.has_given_all, self._deaths_at_start = False, 0
        if isinstance(work, FunctionCalls) and work.streams:
            return SentStream(work, batch[0], member, self.wake)
        return SentCalls(work, batch, member, self.totals.of(work.method))

    def _add_missing(self, now: float) -> None:
        for member, deadline in list(self._vacating.items()):
            if member.driver.freed.is_set() or now > deadline:
                del self._vacating[member]
        if self._timed and not (self._timed in self._members and self._timed.waits_for_room):
            self._timed = None
        queued = sum(len(work.queue) for work in self._works)
        self._release_idle(now, queued)
        if not queued or self._vacating or self._turns.waiting or now < self._ask_at:
            return
        able = [member for member in self._members if self._can_work(member)]
        if not (able or self._timed):
            self._withdraw_requests(now)
            self._definition.options = self._options
            self._add_member(quiet=False)
            self._timed = self._members[-1]
        elif any(member.working for member in able) and self._failed_starts < TRIES:
            self._definition.options = self._options | {"start_timeout": math.inf}
            self._grow_to(min(self._size, self._actors_needed()))

    def _watch_for_room(self, now: float) -> float:
        """End the dispatcher if it has nothing left to do. Return when to look again."""
        cut_at = math.inf
        for member in self._members:
            for sent in member.batches:
                cut_at = min(cut_at, sent.cut_at)
                self.active_at = max(self.active_at, sent.read_at if isinstance(sent, SentStream) else now)
        self.starved_since = self._timed.made_at if self._timed else math.inf
        if any(work.queue or work.out for work in self._works):
            self._update_turns(now)
        else:
            self._turns.resume()
        if not (self._members or self._leaving or self._vacating or self._interrupted):
            with self._lock:
                is_done = all(isinstance(work, FunctionCalls) and not work.expects_work for work in self._works)
                if is_done and not self._inbox:
                    self._stop(ErrorFactory.saying(RuntimeError, f"{self.title} has no work"))
        return min(cut_at, now + (_LOOK_S / 10 if self._vacating or self._interrupted else _LOOK_S))

    def _update_turns(self, now: float) -> None:
        if draining := self._turns.update(now, filter(None, map(_worker_of, self._members))):
            self._drained = {member for member in self._members if _worker_of(member) in draining}

    def _can_work(self, member: PoolActor) -> bool:
        return not (member.waits_for_room or member in self._drained or self._only_streams(member))

    def _only_streams(self, member: PoolActor) -> bool:
        """Whether streams fill the actor. They end only if the program reads them, which it may never do."""
        return sum(isinstance(sent, SentStream) for sent in member.batches) >= self._concurrency

    # Processes that fail to start

    def _on_failed_start(self, member: PoolActor, error: ErrorFactory) -> None:
        lacks_room = isinstance(error.make(), ResourceError)
        if any(other.working and not self._only_streams(other) for other in self._members):
            self._failed_starts += not lacks_room
            if self._failed_starts == TRIES and not lacks_room:
                why = errors.summary(error.make()).partition("\n")[0]
                notice(f"remote functions get no further process, since {TRIES} failed to start. The last: {why}")
        elif lacks_room and self._may_wait_on(member):
            self._ask_at = time.monotonic() + _AGAIN_S
        elif isinstance(error.make(), ActorDiedError) and self._deaths_at_start < TRIES - 1:
            self._deaths_at_start += 1  # No call has run there, and its worker may just have been lost.
        else:
            self._deaths_at_start = 0
            names = ", ".join(dict.fromkeys(work.method for work in self._works if work.queue))
            note = f"\nThat process was to run {names}."
            self._fail_works(with_note(error, note))

    def _can_never_fit(self, refused: PoolActor) -> bool:
        """The master refuses such a request at once, and any other only after its timeout."""
        timeout_s: float = self._start_timeout_s
        return time.monotonic() - refused.made_at < timeout_s / 2

    def _may_wait_on(self, refused: PoolActor) -> bool:
        """Whether a request that has timed out waited only behind work that is moving, and so is made again."""
        since = refused.made_at
        if self.active_at > since:
            return True
        if self._can_never_fit(refused) or "start_timeout" in self._options:
            return False
        behind_others = self._turns.has_given_all and self._turns.others_run
        since = min(since, time.monotonic() - _LEAVING_S)  # processes that have just gone idle are about to make room
        return behind_others or any(sibling.active_at > since for sibling in self._siblings())

    # Giving resources back

    def _release_idle(self, now: float, queued: int) -> None:
        for member, deadline in list(self._leaving.items()):
            if member.driver.freed.is_set():
                del self._leaving[member]
            elif now > deadline:
                self._kill(member, "did not end when it was idle", now)
                del self._leaving[member]
        idle = []
        for member in self._members:
            if member.batches or queued:
                member.used_at = now
            elif now > member.used_at + _STARVED_S:
                idle.append(member)
        if idle:
            is_wanted = any(now > other.starved_since + _STARVED_S for other in self._siblings())
            for member in idle:
                if is_wanted or now > member.used_at + IDLE_S:
                    self._release(member, now)

    def _release_drained(self, now: float) -> None:
        for member in [member for member in self._members if member in self._drained and not member.batches]:
            self._release(member, now)
        self._drained.intersection_update(self._members)

    def _give_turn(self, now: float) -> None:
        self._withdraw_requests(now)
        for member in list(self._members):
            if self._turns.owed and member.working and not member.batches and now >= member.made_at + _LEAST_TURN_S:
                self._release(member, now)
                self._turns.owed -= 1
        if all(map(self._only_streams, self._members)) and not self._leaving:
            self._turns.note_all_given(now)

    def _withdraw_requests(self, now: float) -> None:
        for member in [member for member in self._members if member.waits_for_room]:
            self._release(member, now)

    def _release(self, member: PoolActor, now: float) -> None:
        self._members.remove(member)
        if member is self._timed:
            self._timed = None
        if member.working:
            member.driver.stop()
        else:
            member.driver.kill("was no longer needed")
        self._leaving[member] = now + _LEAVING_S

    def _kill_interrupted(self, now: float) -> None:
        """A process that also runs other calls is killed only once those are done."""
        for member in list(self._members):
            works = {sent.work for sent in member.batches}
            if works and all(work in self._interrupted for work in works):
                self._abort(member, "was killed, since its map was interrupted", now)
                for work in works:
                    self._interrupted[work][0].append(member)
        for work, (killed, gone) in list(self._interrupted.items()):
            work.queue.clear()
            if not work.out and all(member.driver.freed.is_set() for member in killed):
                del self._interrupted[work]
                gone.set()

    def _kill_cancelled(self, now: float) -> None:
        for member in list(self._members):
            if member.batches and all(map(_is_cancelled_by_force, member.batches)):
                self._abort(member, "was ended to cancel a call by force", now)

    def _abort(self, member: PoolActor, why: str, now: float) -> None:
        """Kill the process, and give its items back to their queues, which no longer want them."""
        self._members.remove(member)
        self._kill(member, why, now)
        while member.batches:
            member.batches.pop().lose(ErrorFactory(CancelledError), for_good=True)

    def _end(self) -> None:
        with self._lock:  # whoever was adding work has now done so, and the work will be failed
            self._ended = True
        self.starved_since = math.inf
        super()._end()
        self.calls = {}
        for _, gone in list(self._interrupted.values()):
            gone.set()


def _worker_of(member: PoolActor) -> str:
    route = member.driver.route
    return route.worker.id if route else ""


def _is_cancelled_by_force(sent: SentWork) -> bool:
    if isinstance(sent, SentStream):
        return sent.is_cancelled_by_force
    if not (isinstance(sent, SentBatch) and isinstance(sent.work, FunctionCalls)):
        return False
    return bool(sent.batch) and all(item.key in sent.work.open.to_kill for item in sent.batch)
