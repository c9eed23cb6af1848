"""The thread behind a pool or an executor. It starts and replaces actors, and gives a batch to whichever is free.

Only that thread touches the actors and their records. Other threads post to it and wait for an answer, so Ctrl-C
interrupts nothing but a wait.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from queue import SimpleQueue

from remote.calls import stream as s
from remote.calls.pickling import errors
from remote.calls.pickling.values import captured
from remote.client.actor_definition import ActorDefinition
from remote.client.core import ClientCore
from remote.client.futures import ErrorFactory, error_of, is_settled
from remote.client.io.call_queue import CallQueue
from remote.client.output import notice
from remote.client.payloads import NOTHING
from remote.client.threads import activity
from remote.client.threads.waiting import own_waker, wait_until
from remote.exceptions import ClusterError, ResourceError
from remote.options import actor_options as opts
from remote.parallel.pools.broadcasts import TRIES, Broadcast, Broadcasts
from remote.parallel.pools.executor_calls import ExecutorCalls
from remote.parallel.pools.journaled_batch import send_calls
from remote.parallel.pools.pool_actor import PoolActor, SentBatch, SentWork, is_death
from remote.parallel.pools.work_queue import WorkItem, WorkQueue, with_note
from remote.parallel.shutdown import end_all
from remote.protocol import messages as m
from remote.protocol.records import WorkerSpec
from remote.resources import UNIT, Resources, format_duration
from remote.transport.event_loop import Waker
from remote.transport.session import expect

_VACATING_S = 2.0
"""A replacement is asked for once the dead actor's resources are free, or after this long."""
_POLL_S = 0.02
"""How often to check whether those resources are free, which does not wake the thread."""
_MOST_WAITING = 16
"""At most this many requests wait at the master, or as many as there are actors, since `size` may be far too large."""


class Dispatcher:
    """An executor's dispatcher has `calls`, and asks for further actors only when items wait for them."""

    def __init__(self, title: str, definition: ActorDefinition, size: int, calls: ExecutorCalls | None = None) -> None:
        definition.payload = captured(definition.payload)
        self.title, self._definition, self._client = title, definition, definition.client
        self._start_timeout_s = definition.options.get("start_timeout", opts.START_TIMEOUT_S)
        self.tracker = definition.tracker
        self._size, self._calls, self._concurrency = size, calls, definition.interface.concurrency
        self.slots = self._concurrency * (size if calls else 1)
        """How many items can run at once: for an executor, at its full size; for a pool, now."""
        self._members: list[PoolActor] = []
        self._vacating: dict[PoolActor, float] = {}
        """The lost actors whose resources may not be free yet, and when to replace each regardless."""
        self._works: deque[WorkQueue] = deque([calls] if calls else [])
        if calls:
            calls.awaited_jobs = self.awaited_jobs
        self._broadcasts = Broadcasts()
        self._inbox: deque[WorkQueue | Broadcast] = deque()
        self._opening: SimpleQueue[ErrorFactory | None] | None = SimpleQueue()
        """Takes the outcome that `open` waits for. It is None once the pool has opened."""
        self._starved_since = math.inf
        """Since when there has been work, and every actor has been waiting for resources."""
        self._told_of_holding = False
        self._draining = self._disconnecting = self._ended = False
        self.error: ErrorFactory | None = None
        """Why the dispatcher takes no more work."""
        self._woken = False
        self._waker: Waker | None = None
        self._thread = threading.Thread(target=self._run, name="xparl-pool", daemon=True)

    # For any thread

    def open(self) -> None:
        """Return once at least one actor has been built, and so has every other for which there are resources."""
        opening = self._opening
        assert opening
        try:
            self._thread.start()
            with activity.blocked((self,)):
                error = opening.get()
            if error:
                raise error.make()
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        if self._client.io_thread.orphaned:
            raise ClusterError(f"{self.title} was made before a fork, and only the parent process can use it")
        if self.error:
            raise self.error.make()

    def post(self, task: WorkQueue | Broadcast) -> None:
        self.check()
        if isinstance(task, WorkQueue):
            task.awaited_jobs = self.awaited_jobs
        self._inbox.append(task)
        self.wake()
        if self._ended:
            self._refuse_inbox()

    def wake(self, *_: object) -> None:
        if not self._woken:
            self._woken = True
            waker = self._waker
            if waker and threading.get_ident() != self._thread.ident:
                waker.wake()

    def drain(self) -> None:
        """End once the work that has been posted is done. It takes no lock, so it is safe in `__del__`."""
        if self._calls:
            self._calls.closed = True
        self._draining = True
        self.wake()

    def close(self) -> None:
        self.error = self.error or ErrorFactory.saying(RuntimeError, f"{self.title} is closed")
        self.wake()
        self.join()

    def join(self) -> None:
        if self._thread.is_alive():
            with activity.blocked((self,)):
                self._thread.join()

    def awaited_jobs(self) -> list[str]:
        """Return the actors that have work. A request counts only if no actor could do the work without it."""
        members = list(self._members)
        able = [member for member in members if self._can_work(member)]
        awaited = [member for member in able if member.batches or member.prerequisite]
        has_work = self._opening or self._inbox or self._broadcasts.waiting
        if not awaited and (has_work or any(work.queue or work.out for work in list(self._works))):
            awaited = able or [member for member in members if member.waits_for_room][:1]
        return [member.driver.job for member in awaited]

    def _can_work(self, member: PoolActor) -> bool:
        return not member.waits_for_room

    # The loop

    def _run(self) -> None:
        self._waker = own_waker()
        try:
            self._begin()
            while not self.error:
                self._woken = False
                deadline = self._step(time.monotonic())
                queues = self._queues_to_serve()
                wait_until(queues, lambda: self._woken or any(q.error for q in queues), deadline, lends=False)  # noqa: B023
        except BaseException as error:  # whoever waits must hear of the error
            self.error = ErrorFactory(lambda error=error: error)  # type: ignore[misc]
        finally:
            self._end()

    def _queues_to_serve(self) -> list[CallQueue]:
        """Beside actors that work, requests are left to the I/O thread, or they would slow every batch."""
        active = [each for each in self._members if each.call_queue.fds or not each.prerequisite]
        return [member.call_queue for member in active or self._members]

    def _begin(self) -> None:
        if self._calls:
            self._calls.start()
        # The first actor waits, warns and fails as any actor does. Later ones wait silently, and without a limit.
        self._add_member(quiet=False)
        self._definition.options = self._definition.options | {"start_timeout": math.inf}

    def _step(self, now: float) -> float:
        """Do all that can be done now, and return the time by which to look again."""
        draining = self._draining  # read first, so that all that was posted before `drain` is in the inbox
        while self._inbox:
            task = self._inbox.popleft()
            if isinstance(task, WorkQueue):
                self._works.append(task)
            else:
                self._broadcasts.waiting.append(task)
        for member in list(self._members):
            if member.batches or not member.prerequisite or is_settled(member.prerequisite):
                self._advance(member, now)
        if self._broadcasts.advance(self._members, self._is_starting):
            self.wake()
        if refusal := self._broadcasts.refusal:
            self._fail_works(refusal)
        if not self._calls:
            self.slots = self._concurrency * max(sum(member.working for member in self._members), 1)
        self._works = deque(work for work in self._works if work.refresh(self.slots) or work.queue or work.out)
        if self._disconnecting or self._client.error:
            if not any(member.batches for member in self._members):
                why = self._client.error or "this client has disconnected"
                self._stop(ErrorFactory.saying(ClusterError, f"{self.title} cannot go on: {why}"))
        elif draining and not (self._works or self._broadcasts.waiting):
            self._stop(ErrorFactory.saying(RuntimeError, f"{self.title} is closed"))
        elif not self.error:
            self._dispatch()
            self._add_missing(now)
            return self._watch_for_room(now)
        return math.inf

    def _stop(self, error: ErrorFactory) -> None:
        self.error = self.error or error
        self.wake()

    def _dispatch(self) -> None:
        if self._broadcasts.holds_work:
            return
        working = self._takers()
        for busy in range(self._concurrency):
            for member in working:
                if len(member.batches) == busy and not member.prerequisite and not self._load(member, len(working)):
                    return

    def _takers(self) -> list[PoolActor]:
        """Return the actors that may be given work."""
        return [member for member in self._members if member.working]

    def _load(self, member: PoolActor, actors: int) -> bool:
        """Send the actor a batch, if there is one. Maps take turns."""
        for _ in range(len(self._works)):
            work = self._works[0]
            self._works.rotate(-1)
            # An executor's calls are batched only with a journal, which needs shared memory.
            may_batch = self._concurrency == 1 and (work is not self._calls or member.call_queue.has_local_socket)
            if batch := work.take(actors if may_batch else len(work.queue) + 1):
                member.batches.append(self._send(work, batch, member))
                return True
        return False

    def _send(self, work: WorkQueue, batch: list[WorkItem], member: PoolActor) -> SentWork:
        return send_calls(work, batch, member) if work is self._calls else SentBatch(work, batch, member)

    # Actors

    def _advance(self, member: PoolActor, now: float) -> None:
        error = member.call_queue.error  # read first, since the last replies arrive before this error
        member.batches = [batch for batch in member.batches if not batch.advance(now)]
        # Whether the prerequisite is settled is read before its error, since it may fail at any moment.
        busy = member.prerequisite and not is_settled(member.prerequisite)
        error = (member.prerequisite and error_of(member.prerequisite)) or error
        error = error or next((batch.error for batch in member.batches if batch.error), None)
        if error:
            self._lose(member, error, now)
            return
        if busy:
            return
        member.prerequisite = None
        broadcasts = self._broadcasts
        if state := broadcasts.state_after(member.version):
            member.prerequisite, member.version = member.send(s.CALL, state.method, state.payload), state.version
        elif not (member.is_connected or member.batches):
            # This call does nothing but connect, so that no item is blamed if the actor turns out to be dead.
            member.prerequisite = member.send(s.CREATE, "", NOTHING)
        elif not (member.working or broadcasts.under_way):
            if not broadcasts.unrepeated:
                member.working, member.failed_starts = True, 0
            elif not (self._told_of_holding or broadcasts.loss):
                self._told_of_holding = True
                notice(
                    f"{self.title} has a new actor, which gets no work until the next set_state, "
                    f"since it has missed {broadcasts.unrepeated!r}"
                )

    def _lose(self, member: PoolActor, error: ErrorFactory, now: float) -> None:
        self._members.remove(member)
        # The client stops an actor whose constructor has raised, and otherwise only when it disconnects.
        self._disconnecting |= bool(self._client.error or (member.driver.state.stopping and is_death(error)))
        if member.working:
            self._broadcasts.note_death(error)
            if refusal := self._broadcasts.refusal:
                self._fail_works(refusal)
        while member.batches:
            member.batches.pop().lose(error, for_good=self._disconnecting)
        if self._disconnecting:
            return
        self._kill(member, f"was given up on by {self.title}", now)
        if self._opening:
            self._stop(error)
        elif not (member.working or member.driver.state.location.preempted):  # a preempted actor might have started
            self._on_failed_start(member, error)

    def _kill(self, member: PoolActor, why: str, now: float) -> None:
        member.driver.kill(why)
        self._vacating[member] = now + _VACATING_S

    def _on_failed_start(self, member: PoolActor, error: ErrorFactory) -> None:
        member.failed_starts += 1
        if member.failed_starts == TRIES:
            self._give_up_place(error)

    def _give_up_place(self, error: ErrorFactory) -> None:
        self._size -= 1
        if self._size:
            why = errors.summary(error.make()).partition("\n")[0]
            notice(
                f"{self.title} goes on with one actor fewer, since {TRIES} in a row failed to start. The last: {why}"
            )
        else:
            self._stop(with_note(error, f"\nNo actor is left in {self.title}: {TRIES} in a row failed to start."))

    def _add_missing(self, now: float) -> None:
        for member, deadline in list(self._vacating.items()):
            if member.driver.freed.is_set() or now > deadline:
                del self._vacating[member]
                if member.failed_starts < TRIES:
                    self._add_member(member.failed_starts)
        self._grow_to(min(self._size, self._actors_needed()) if self._calls else self._size)

    def _actors_needed(self) -> int:
        demand = sum(len(work.queue) for work in self._works) + sum(len(each.batches) for each in self._members)
        return -(-demand // self._concurrency)

    def _grow_to(self, wanted: int) -> None:
        missing = wanted - len(self._members) - len(self._vacating)
        if missing > 0:
            waiting = sum(member.waits_for_room for member in self._members)
            for _ in range(min(missing, max(_MOST_WAITING, len(self._members) - waiting) - waiting)):
                self._add_member()

    def _add_member(self, failed_starts: int = 0, quiet: bool = True) -> None:
        handle = self._definition.request(quiet=quiet, prefers_worker=self._preferred_worker())
        self._members.append(PoolActor(handle, failed_starts, self.wake))

    def _preferred_worker(self) -> str:
        return ""

    def _is_starting(self, member: PoolActor) -> bool:
        """Whether the actor has been granted resources, or will know in a moment whether it has."""
        unanswered = not member.creation.answered.done() and self._client.is_master_present
        return not member.working and (unanswered or not member.waits_for_room)

    def _watch_for_room(self, now: float) -> float:
        """Finish opening, or fail the work if no actor has got resources in time. Return when to look again."""
        members = self._members
        deadline = min((batch.cut_at for member in members for batch in member.batches), default=math.inf)
        if self._vacating:
            deadline = min(deadline, now + _POLL_S)
        elif self._opening or self._broadcasts.waiting:  # the master may go away before it answers
            deadline = min(deadline, now + 1)
        if self._opening:
            if any(member.working for member in members) and not any(map(self._is_starting, members)):
                self._opening.put(None)
                self._opening = None
            return deadline
        needed = self._broadcasts.waiting or any(work.queue for work in self._works)
        starved = needed and members and all(member.waits_for_room for member in members)
        if members:
            members[0].creation.quiet = not starved
        self._starved_since = min(self._starved_since, now) if starved else math.inf
        if starved and now >= self._starved_since + self._start_timeout_s:
            waited = format_duration(self._start_timeout_s)
            absent = f"got no other in {waited}: the master at {self._client.access.address} is absent"
            why = f"found no room for another in {waited}" if self._client.is_master_present else absent
            text = f"{self.title} has lost all its actors, and {why}"
            self._fail_works(ErrorFactory.saying(ResourceError, text))
            self._broadcasts.fail(ErrorFactory.saying(ResourceError, text))
            self._starved_since = math.inf
        return min(deadline, self._starved_since + self._start_timeout_s)

    # Ends

    def _fail_works(self, error: ErrorFactory) -> None:
        for work in self._works:
            work.fail(error)

    def _refuse_inbox(self) -> None:
        assert self.error
        while True:
            try:
                self._inbox.popleft().fail(self.error)
            except IndexError:  # two threads may be emptying the inbox
                return

    def _end(self) -> None:
        assert self.error
        self._ended = True
        self._fail_works(self.error)
        self._broadcasts.fail(self.error)
        self._refuse_inbox()
        members = [*self._members, *self._vacating]
        if not self._disconnecting:
            unready = [member.driver for member in members if member.prerequisite or member not in self._members]
            ready = [member.driver for member in members if member.driver not in unready]
            end_all(self._client, unready, ready, f"was ended with {self.title}")
        if self._opening:
            self._opening.put(self.error)
        self._members, self._vacating, self._broadcasts = [], {}, Broadcasts()
        self._works.clear()
        self._definition.payload, self._waker = NOTHING, None
        if self._calls:
            self._calls.end()


def capacity(client: ClientCore, wanted: Resources) -> int:
    """A rough count of the actors that the present workers could hold. One that books nothing counts as one CPU."""
    workers = expect(client.ask(m.GetWorkers()), m.Workers).workers
    return max(1, sum(_capacity_of(worker, wanted) for worker in workers))


def _capacity_of(worker: WorkerSpec, wanted: Resources) -> int:
    if wanted.gpu:
        count = len(worker.gpus) * UNIT // wanted.gpu
    elif wanted.gpu_memory:
        count = sum(gpu.memory // wanted.gpu_memory for gpu in worker.gpus)
    else:
        count = worker.cpu // (wanted.cpu or UNIT)
    offered = dict(worker.custom)
    return min([count, *(offered.get(name, 0) // amount for name, amount in wanted.custom)])
