"""The one record of what each worker has, who holds it, and who waits for it. No I/O and no clock."""

from __future__ import annotations

import heapq
import math
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain

from remote.master.scheduling import fair_share, launchable, placement, wait_reasons
from remote.master.scheduling.memory_pool import MemoryPool
from remote.master.scheduling.queue import Bucket, Reservation, ResourceRequest, WaitingQueue
from remote.master.scheduling.ranking import Ranking
from remote.master.scheduling.worker_capacity import Holding, WorkerCapacity
from remote.protocol.records import GpuLoad, Grant, MemoryLimit, WorkerSpec
from remote.resources import UNIT, as_number

_FIRST_PATIENCE_S = 10.0
_ADVANCE_S = 60.0
"""Within one pass a grant counts as this much use, so that users who are about level share the room that has opened."""


class WorkerManager:
    """Every method is thread-safe. Changes take effect on waiting requests at the next `schedule`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._books: dict[str, WorkerCapacity] = {}
        self._pools: dict[MemoryLimit, MemoryPool] = {}
        self._ranking = Ranking()
        self._queue = WaitingQueue()
        self._granted: dict[str, WorkerCapacity] = {}
        self._order = 0
        self._changed: set[str] = set()
        """Workers that may now fit a request that they did not fit at the last pass."""
        self._pass_due = False
        self._grants_of: Counter[str] = Counter()
        """By program."""
        self._reserving: set[Bucket] = set()
        self._low_num = 0
        self._crowding: dict[str, dict[str, Grant]] = {}
        """By worker: the new grants that low jobs there may be in the way of."""
        self._launchable = launchable.LaunchableWorkers()

    # Workers

    def add_worker(self, spec: WorkerSpec) -> None:
        with self._lock:
            if spec.id in self._books:
                raise ValueError(f"worker {spec.id} is already known")
            self._books[spec.id] = book = WorkerCapacity(spec)
            for limit in dict.fromkeys(spec.memory_limits):
                book.pools.append(self._pools.setdefault(limit, MemoryPool(limit.size)))
                book.pools[-1].books[spec.id] = book
            self._note_change(book)

    def remove_worker(self, worker: str) -> list[str]:
        """Returns the jobs that held grants on it."""
        with self._lock:
            book = self._books.pop(worker)
            self._changed.update(book.neighbours())
            for limit, pool in zip(dict.fromkeys(book.spec.memory_limits), book.pools, strict=True):
                pool.booked -= book.memory_booked
                del pool.books[worker]
                if not pool.books:
                    del self._pools[limit]
            self._ranking.remove(worker)
            self._changed.discard(worker)
            self._crowding.pop(worker, None)
            self._low_num -= len(book.lows)
            self._unreserve_worker(worker)
            for job, holding in book.holdings.items():
                del self._granted[job]
                self._count_off(holding.program)
            return list(book.holdings)

    def update_worker(
        self, worker: str, closed: str = "", cards: Iterable[GpuLoad] = (), left_s: float = math.inf
    ) -> None:
        """Note why the worker takes no new job if it takes none, the cards' load, and how long it will stay."""
        with self._lock:
            book = self._books[worker]
            book.left_s = min(book.left_s, left_s)
            changed, book.closed = book.closed != closed, closed
            for load in cards:
                if page := book.gpus.books.get(load.uuid):
                    changed |= load.outside < page.load.outside or load.silent != page.load.silent
                    if page.admits_low and (page.shares or page.lows):  # the room for a low job depends on their use
                        changed |= (load.used, load.held) != (page.load.used, page.load.held)
                    self._pass_due |= bool(self._reserving) and load.outside != page.load.outside
                    page.load = load
            if changed:
                self._note_change(book)
                if closed:
                    self._unreserve_worker(worker)

    def offer_workers(self, shape: WorkerSpec, count: int, left_s: float, now: float) -> int:
        """Note that `count` such workers could be launched, and say how many the waiting requests would use."""
        with self._lock:
            self._launchable.offer(shape, count, left_s, now)
            return launchable.demand(self._queue.lanes.values(), shape, count, left_s)

    # Jobs

    def request_job(self, request: ResourceRequest) -> None:
        with self._lock:
            if any(job in self._queue or job in self._granted for job in request.jobs):
                raise ValueError(f"{request.jobs} is already requested")
            if not self._queue.add(request).blocked:
                self._pass_due = True

    def update_job(self, job: str) -> None:
        """The job is over: free its grant, or withdraw its request and that of its whole group. Twice is harmless."""
        with self._lock:
            if job in self._granted:
                book = self._granted[job]
                self._changed.update([book.spec.id, *(book.neighbours() if book.holdings[job].grant.memory else ())])
                self._give_back(job)
            elif job in self._queue:
                lane, request = self._queue.find(job)
                if request is lane.head:
                    self._unreserve(lane)
                self._queue.remove(job)

    def restore_job(self, job: str, grant: Grant, program: str = "", ends_by: float = math.inf) -> None:
        """Enter a grant that an earlier master made."""
        with self._lock:
            self._take(job, grant, program, ends_by)

    def schedule(self, now: float, use_of: Callable[[str], float] | None = None) -> list[tuple[str, Grant]]:
        """Grant all that can be granted: first to the user with the least use, in CPU seconds, and then oldest first.

        With no change since the last call it does nothing.
        """
        with self._lock:
            self._launchable.expire(now)
            for lane in [lane for lane in self._reserving if lane.reservation and lane.reservation.expires <= now]:
                self._reserve(lane, now)
            grants: list[tuple[str, Grant]] = []
            while self._changed or self._pass_due:
                changed = [self._books[worker] for worker in self._changed]
                self._changed, self._pass_due = set(), False
                self._pass(changed, now, use_of, grants)
            return grants

    def evict(self) -> dict[str, int]:
        """The low jobs that must make room for the grants made since the last call. They keep theirs until over.

        Each comes with the GPU memory that it is to book from now on, or 0.
        """
        with self._lock:
            evicted: dict[str, int] = {}
            for worker, grants in sorted(self._crowding.items()):
                evicted |= self._books[worker].evict(grants.values())
                self._ranking.update(self._books[worker])
            self._crowding.clear()
            return evicted

    def waiting_for(self, worker: str, in_vain: bool = False) -> list[str]:
        """The jobs for which no other worker will do. With `in_vain`, only those that it has no time left for."""
        with self._lock:
            lanes = [lane for lane in self._queue.lanes.values() if lane.head.worker == worker]
            lanes = [lane for lane in lanes if not (in_vain and self._books[worker].suits(lane.head))]
            return [job for lane in lanes for job in lane.requests]

    def could_ever_fit(self, request: ResourceRequest) -> bool:
        with self._lock:
            return bool(placement.spread(request, chain(self._books.values(), self._launchable.books())))

    def explain(self, request: ResourceRequest) -> wait_reasons.Reason:
        with self._lock:
            return wait_reasons.explain(request, self._books.values(), self._launchable.books())

    def lanes(self) -> list[Bucket]:
        """The waiting requests. They are for reading only, on the thread that schedules."""
        with self._lock:
            return list(self._queue.lanes.values())

    def is_waiting(self, job: str) -> bool:
        with self._lock:
            return job in self._queue

    # Counts

    @property
    def worker_num(self) -> int:
        with self._lock:
            return len(self._books)

    @property
    def waiting_num(self) -> int:
        with self._lock:
            return len(self._queue)

    @property
    def job_num(self) -> int:
        """Vacant job slots."""
        with self._lock:
            return sum(book.cpus.slots for book in self._books.values())

    @property
    def cpu_num(self) -> float:
        """Vacant CPUs."""
        with self._lock:
            return as_number(sum(book.cpus.cpu for book in self._books.values()))

    @property
    def gpu_num(self) -> float:
        """Vacant GPUs."""
        with self._lock:
            return as_number(sum(book.gpus.free for book in self._books.values()))

    def book(self, worker: str) -> WorkerCapacity:
        """A worker's totals (`spec`), vacant amounts (`cpus`, `gpus`) and grants (`holdings`), as a copy."""
        with self._lock:
            return self._books[worker].copy()

    def is_idle(self, worker: str) -> bool:
        with self._lock:
            return not self._books[worker].holdings

    def displaced_by(self, grant: Grant) -> list[str]:
        """The low jobs that must be gone before the grant's job starts."""
        with self._lock:
            return self._books[grant.worker].displaced_by(grant)

    def explain_running(self, job: str, has_begun: bool) -> str:
        with self._lock:
            return wait_reasons.running(job, self._granted[job], has_begun)

    def validate(self) -> None:
        """Recompute everything from the grants, and assert that it agrees and that nothing is overbooked."""
        with self._lock:
            for worker, book in self._books.items():
                assert all(self._granted[job] is book for job in book.holdings)
                book.validate(settled=worker not in self._crowding)
            assert len(self._granted) == sum(len(book.holdings) for book in self._books.values())
            for pool in self._pools.values():
                assert pool.books and pool.booked == sum(self._books[worker].memory_booked for worker in pool.books)
            assert self._low_num == sum(len(book.lows) for book in self._books.values())
            assert not any(job in self._queue for job in self._granted)
            holdings = [holding for book in self._books.values() for holding in book.holdings.values()]
            assert self._grants_of == Counter(holding.program for holding in holdings)
            assert self._ranking.matches(self._books.values())
            assert self._reserving == {lane for lane in self._queue.lanes.values() if lane.reservation}

    # Scheduling

    def _pass(
        self,
        changed: list[WorkerCapacity],
        now: float,
        use_of: Callable[[str], float] | None,
        grants: list[tuple[str, Grant]],
    ) -> None:
        users = {lane.head.user for lane in self._queue.lanes.values()}
        use = {user: use_of(user) if use_of else 0.0 for user in users}
        oldest: dict[str, int] = {}
        for lane in self._queue.lanes.values():
            if not lane.is_low:
                oldest[lane.head.user] = min(lane.arrival, oldest.get(lane.head.user, lane.arrival))

        def rank(lane: Bucket) -> tuple[bool, float, int, bool, int, Bucket]:
            """A high request takes the turn of its user's oldest one, and so overtakes nobody else's."""
            user, high = lane.head.user, lane.head.resources.priority == "high"
            return lane.is_low, use[user], oldest[user] if high else lane.arrival, not high, lane.arrival, lane

        lanes = [rank(lane) for lane in self._queue.lanes.values()]
        heapq.heapify(lanes)
        ahead: list[Bucket] = []
        any_held_back = False
        while lanes:
            low, ranked_at, _, _, _, lane = heapq.heappop(lanes)
            request = lane.head
            if ranked_at < use[request.user]:
                heapq.heappush(lanes, rank(lane))
                continue
            hopeful = lane.held_back or not lane.blocked or any(book.offer(request.resources) for book in changed)
            lane.held_back = False
            # A low job holds up nobody, so it neither reserves nor heeds a reservation.
            placed = self._place(lane, [] if low else ahead, now) if hopeful else None
            lane.blocked = placed is None
            if placed is None:
                ahead.append(lane)
                any_held_back |= lane.held_back
                continue
            grants += placed
            if use_of and len(users) > 1:
                use[request.user] += sum(fair_share.weight(grant) for _, grant in placed) / UNIT * _ADVANCE_S
            self._pass_due |= any_held_back
            self._unreserve(lane)
            self._queue.remove(request.jobs[0])
            if lane.requests:
                heapq.heappush(lanes, rank(lane))

    def _place(self, lane: Bucket, ahead: list[Bucket], now: float) -> list[tuple[str, Grant]] | None:
        """Grant all of the head's jobs, or none."""
        request = lane.head
        holds_any = request.program in self._grants_of
        placed: list[tuple[str, Grant]] = []
        cards: dict[str, set[str]] = {}
        """By worker: the cards of the jobs that have been placed there."""
        step = request.per_worker or 1
        while len(placed) < len(request.jobs):
            jobs = request.jobs[len(placed) : len(placed) + step]
            for book in self._candidates(request, cards):
                if request.per_worker and book.spec.id in cards:
                    continue
                if grants := self._try(jobs, lane, holds_any, book, cards.get(book.spec.id, ()), ahead, now):
                    break
            else:
                for job, _ in placed:
                    self._give_back(job)
                return None
            for job, grant in zip(jobs, grants, strict=True):
                # A command is a program of its own to the actors that it creates.
                self._take(job, grant, request.program or job, now + request.time_limit_s)
                placed.append((job, grant))
                cards.setdefault(book.spec.id, set()).update(share.uuid for share in grant.cards)
        return placed if len(cards) == 1 or request.per_worker else self._side_by_side(placed, request, now)

    def _side_by_side(
        self, placed: list[tuple[str, Grant]], request: ResourceRequest, now: float
    ) -> list[tuple[str, Grant]]:
        """Reorder a group's grants so that each worker has consecutive ranks, as programs for torchrun expect."""
        places = {worker: place for place, worker in enumerate(dict.fromkeys(grant.worker for _, grant in placed))}
        grants = sorted((grant for _, grant in placed), key=lambda grant: places[grant.worker])
        for job, _ in placed:
            self._give_back(job)
        for job, grant in zip(request.jobs, grants, strict=True):
            self._take(job, grant, request.program or job, now + request.time_limit_s)
        return list(zip(request.jobs, grants, strict=True))

    def _candidates(self, request: ResourceRequest, cards: dict[str, set[str]]) -> Iterator[WorkerCapacity]:
        """Best first. Those where high or normal jobs would meet low ones come last."""
        wanted = request.resources
        if self._low_num or wanted.priority == "low":
            for book in self._ranking.candidates(wanted, apart=True):
                grant = book.suits(request) and book.offer(wanted, cards.get(book.spec.id, ()))
                if grant and not book.crowds(grant):
                    yield book
        yield from (book for book in self._ranking.candidates(wanted) if book.suits(request))

    def _try(
        self,
        jobs: tuple[str, ...],
        lane: Bucket,
        holds_any: bool,
        book: WorkerCapacity,
        peers_cards: Collection[str],
        ahead: list[Bucket],
        now: float,
    ) -> list[Grant] | None:
        """The grants that `jobs` would get on one worker, if all fit. It leaves the book as it was."""
        if len(jobs) == 1 and not ahead:
            grant = book.offer(lane.head.resources, peers_cards)
            return [grant] if grant else None
        grants, cards = [], set(peers_cards)
        for job in jobs:
            grant = book.offer(lane.head.resources, cards)
            if grant is None:
                break
            if any(self._holds_back(earlier, grant, lane.head, holds_any, now) for earlier in ahead):
                lane.held_back = True
                break
            book.take(job, Holding(grant, "", self._order + 1))
            grants.append(grant)
            cards.update(share.uuid for share in grant.cards)
        for job in jobs[: len(grants)]:
            book.give_back(job)
        return grants if len(grants) == len(jobs) else None

    def _holds_back(self, earlier: Bucket, grant: Grant, request: ResourceRequest, holds_any: bool, now: float) -> bool:
        """Whether a request that is ahead forbids this grant."""
        # Reserving only once somebody is about to overtake keeps a queue of equal requests cheap.
        reservation = earlier.reservation or self._reserve(earlier, now)
        needed, count = earlier.head.resources, reservation.workers.get(grant.worker)
        book = self._books[grant.worker]
        if not placement.would_take_shared_memory(grant, book, needed, reservation.workers):
            if not count or not placement.would_delay(grant, book, needed, count):
                return False
            if placement.ends_in_time(now + request.time_limit_s, now, book, needed, count):
                return False
        if not holds_any:
            return True
        # A program may need this job before it can end the ones that are awaited. If an awaited program is itself
        # in the queue, it may in turn be waiting on any program that holds something.
        awaited = placement.programs_awaited(needed, reservation, self._books)
        others = (lane for lane in self._queue.lanes.values() if lane is not earlier)
        return request.program not in awaited and not any(lane.head.program in awaited for lane in others)

    def _take(self, job: str, grant: Grant, program: str, ends_by: float) -> None:
        self._granted[job] = book = self._books[grant.worker]
        self._order += 1
        self._grants_of[program] += 1
        book.take(job, Holding(grant, program, self._order, ends_by))
        self._ranking.update(book)
        self._low_num += grant.priority == "low"
        if book.lows and grant.priority != "low":
            self._crowding.setdefault(grant.worker, {})[job] = grant

    def _give_back(self, job: str) -> None:
        book = self._granted.pop(job)
        self._count_off(book.holdings[job].program)
        self._low_num -= job in book.lows
        self._crowding.get(book.spec.id, {}).pop(job, None)
        book.give_back(job)
        self._ranking.update(book)

    def _count_off(self, program: str) -> None:
        self._grants_of[program] -= 1
        if not self._grants_of[program]:
            del self._grants_of[program]

    def _reserve(self, lane: Bucket, now: float) -> Reservation:
        """Reserve, or reserve afresh, which lets through programs that have come to hold the worker meanwhile.

        That ends any deadlock. Patience doubles each time, so it outgrows the jobs in the way and nobody starves.
        """
        earlier = lane.reservation
        workers = placement.workers_to_reserve(lane.head, self._books.values())
        patience_s = 2 * earlier.patience_s if earlier and earlier.workers else _FIRST_PATIENCE_S
        self._unreserve(lane)
        lane.reservation = Reservation(workers, self._order, patience_s, now + patience_s)
        self._reserving.add(lane)
        return lane.reservation

    def _unreserve(self, lane: Bucket) -> None:
        if lane.reservation:
            self._pass_due = True
            self._reserving.remove(lane)
            lane.reservation = None

    def _unreserve_worker(self, worker: str) -> None:
        for lane in [lane for lane in self._reserving if lane.reservation and worker in lane.reservation.workers]:
            self._unreserve(lane)

    def _note_change(self, book: WorkerCapacity) -> None:
        self._ranking.update(book)
        self._changed.add(book.spec.id)
