"""The one record of what each worker has, who holds it, and who waits for it. No I/O and no clock."""

from __future__ import annotations

import heapq
import math
import threading
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain

from msgspec.structs import replace

from remote.master.scheduling import launchable, reservations, wait_reasons
from remote.master.scheduling.memory_pool import MemoryPool
from remote.master.scheduling.queue import Bucket, Reservation, ResourceRequest, WaitingQueue
from remote.master.scheduling.queue_order import UseOf, weight
from remote.master.scheduling.ranking import Ranking
from remote.master.scheduling.worker_capacity import Holding, WorkerCapacity
from remote.protocol.records import GpuLoad, Grant, MemoryLimit, WorkerSpec
from remote.resources import UNIT, Resources, as_number

_FIRST_RESERVATION_S = 10.0
_ADVANCE_S = 60.0
"""Within one pass a grant counts as this much use, so that users who are about level share the room that has opened."""


class WorkerManager:
    """Every method is thread-safe. Changes take effect on waiting requests at the next `schedule`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._capacities: dict[str, WorkerCapacity] = {}
        self._pools: dict[MemoryLimit, MemoryPool] = {}
        self._ranking = Ranking()
        self._queue = WaitingQueue()
        self._granted: dict[str, WorkerCapacity] = {}
        self._order = 0
        self._changed: set[str] = set()
        """Workers that may now fit a request that they did not fit at the last pass."""
        self._pass_due = False
        self._grants_by_program: Counter[str] = Counter()
        self._reserving: set[Bucket] = set()
        self._low_num = 0
        self._crowding: dict[str, dict[str, Grant]] = {}
        """For each worker with low jobs, the new grants that `preempt` has yet to look at."""
        self._launchable = launchable.LaunchableWorkers()
        self._inherited: dict[str, Grant] = {}
        """For each job that replaces an actor, what that actor has given back since the last pass."""

    # Workers

    def add_worker(self, spec: WorkerSpec) -> None:
        with self._lock:
            if spec.id in self._capacities:
                raise ValueError(f"worker {spec.id} is already known")
            self._capacities[spec.id] = capacity = WorkerCapacity(spec)
            for limit in dict.fromkeys(spec.memory_limits):
                capacity.pools.append(self._pools.setdefault(limit, MemoryPool(limit.size)))
                capacity.pools[-1].workers.add(spec.id)
            self._note_change(capacity)

    def remove_worker(self, worker: str) -> list[str]:
        """Forget the worker, and return the jobs that held grants on it."""
        with self._lock:
            capacity = self._capacities.pop(worker)
            self._changed.update(capacity.neighbours())
            for limit, pool in zip(dict.fromkeys(capacity.spec.memory_limits), capacity.pools, strict=True):
                pool.booked -= capacity.memory_booked
                pool.workers.remove(worker)
                if not pool.workers:
                    del self._pools[limit]
            self._ranking.remove(worker)
            self._changed.discard(worker)
            self._crowding.pop(worker, None)
            self._low_num -= len(capacity.lows)
            self._unreserve_worker(worker)
            for job, holding in capacity.holdings.items():
                del self._granted[job]
                self._uncount_grant(holding.program)
            return list(capacity.holdings)

    def update_worker(
        self, worker: str, closed: str = "", gpus: Iterable[GpuLoad] = (), left_s: float = math.inf
    ) -> None:
        """Note why the worker takes no new job (if so), its GPUs' load, and the time until its allocation ends."""
        with self._lock:
            capacity = self._capacities[worker]
            capacity.left_s = min(capacity.left_s, left_s)
            changed, capacity.closed = capacity.closed != closed, closed
            for load in gpus:
                if gpu := capacity.gpus.by_uuid.get(load.uuid):
                    changed |= load.outside < gpu.load.outside or load.silent != gpu.load.silent
                    if gpu.admits_low and (gpu.shares or gpu.lows):  # Room for a low job depends on these jobs' use.
                        changed |= (load.used, load.held) != (gpu.load.used, gpu.load.held)
                    self._pass_due |= bool(self._reserving) and load.outside != gpu.load.outside
                    gpu.load = load
            if changed:
                self._note_change(capacity)
                if closed:
                    self._unreserve_worker(worker)

    def offer_workers(self, shape: WorkerSpec, count: int, left_s: float, now: float) -> int:
        """Note that `count` such workers could be launched, and say how many the waiting requests would use."""
        with self._lock:
            self._launchable.offer(shape, count, left_s, now)
            return launchable.demand(self._queue.buckets.values(), shape, count, left_s)

    # Jobs

    def request_job(self, request: ResourceRequest, inherits: Grant | None = None) -> None:
        """`inherits` is the grant of the actor that the job replaces. The job goes first if it needs no more."""
        with self._lock:
            if any(job in self._queue or job in self._granted for job in request.jobs):
                raise ValueError(f"{request.jobs} is already requested")
            if inherits:
                self._inherited[request.jobs[0]] = inherits
            if not self._queue.add(request).blocked:
                self._pass_due = True

    def update_job(self, job: str) -> None:
        """Free an ended job's grant, or withdraw its request and its whole group's. A repeat is harmless."""
        with self._lock:
            if job in self._granted:
                capacity = self._granted[job]
                self._changed.add(capacity.spec.id)
                if capacity.holdings[job].grant.memory:
                    self._changed.update(capacity.neighbours())
                self._give_back(job)
            elif job in self._queue:
                bucket, request = self._queue.find(job)
                if request is bucket.head:
                    self._unreserve(bucket)
                self._queue.remove(job)

    def restore_job(self, job: str, grant: Grant, program: str = "", ends_by: float = math.inf) -> None:
        """Enter a grant that an earlier master made."""
        with self._lock:
            self._take(job, grant, program, ends_by)
            if grant.priority == "low":  # A job that preempted this one may have been restored before it.
                held = self._capacities[grant.worker].holdings
                normal = {other: held[other].grant for other in held if held[other].grant.priority == "normal"}
                self._crowding.setdefault(grant.worker, {}).update(normal)

    def schedule(self, now: float, use_of: UseOf | None = None) -> list[tuple[str, Grant]]:
        """Make every grant that fits: first for the user with the least recent use, and then oldest first."""
        with self._lock:
            self._launchable.expire(now)
            for bucket in list(self._reserving):
                if bucket.reservation and bucket.reservation.expires <= now:
                    self._reserve(bucket, now)
            grants = self._grant_inherited() if self._inherited else []
            while self._changed or self._pass_due:
                changed = [self._capacities[worker] for worker in self._changed]
                self._changed, self._pass_due = set(), False
                grants += self._pass(changed, now, use_of)
            return grants

    def preempt(self) -> dict[str, int]:
        """Return the low jobs that the grants since the last call preempt. Each keeps its grant until it has ended.

        Each job comes with the GPU memory that it is to book from now on, or 0 for no change.
        """
        with self._lock:
            preempted: dict[str, int] = {}
            for worker, grants in sorted(self._crowding.items()):
                preempted |= self._capacities[worker].preempt(grants.values())
                self._ranking.update(self._capacities[worker])
            self._crowding.clear()
            return preempted

    def waiting_for(self, worker: str, in_vain: bool = False) -> list[str]:
        """Return the jobs that wait for this very worker. With `in_vain`, only those that it has no time for."""
        with self._lock:
            buckets = [bucket for bucket in self._queue.buckets.values() if bucket.head.worker == worker]
            buckets = [bucket for bucket in buckets if not (in_vain and self._capacities[worker].suits(bucket.head))]
            return [job for bucket in buckets for job in bucket.requests]

    def could_ever_fit(self, request: ResourceRequest) -> bool:
        with self._lock:
            return bool(reservations.spread(request, chain(self._capacities.values(), self._launchable.capacities())))

    def explain(self, request: ResourceRequest) -> wait_reasons.Reason:
        with self._lock:
            return wait_reasons.explain(request, self._capacities.values(), self._launchable.capacities())

    def buckets(self) -> list[Bucket]:
        """Return the buckets of waiting requests. Only the thread that schedules may read them."""
        with self._lock:
            return list(self._queue.buckets.values())

    def is_waiting(self, job: str) -> bool:
        with self._lock:
            return job in self._queue

    # Lending

    def borrow(self, job: str, lendable: Mapping[str, int], now: float, use_of: UseOf) -> list[tuple[str, Grant]]:
        """Grant the job's request if it fits with the `lendable` CPUs of each worker, and no launched worker would do.

        The grants book only what is not borrowed, and take nothing that is kept for a user whose turn comes first.
        """
        with self._lock:
            bucket, request = self._queue.find(job)
            if reservations.spread(request, self._launchable.capacities()):
                return []
            self._add_cpus(lendable, 1)
            placed = self._place(Bucket((), OrderedDict({job: (0, request)})), [], now) or []
            for member, _ in placed:
                self._give_back(member)
            self._add_cpus(lendable, -1)
            left, grants = Counter(lendable), []
            for member, grant in placed:
                borrowed = min(grant.cpu, left[grant.worker])
                left[grant.worker] -= borrowed
                grants.append((member, replace(grant, cpu=grant.cpu - borrowed)))
            ahead = [] if bucket.is_low else self._earlier_buckets(request.user, use_of)
            passes = any(self._holds_back(each, grant, request, True, now) for _, grant in grants for each in ahead)
            if passes or grants == placed:
                return []
            self.update_job(job)
            for member, grant in grants:
                self._take(member, grant, request.program or member, math.inf)
            return grants

    def rebook(self, job: str, grant: Grant) -> None:
        """Change the CPUs that a running job has booked. The caller knows that any further ones are free."""
        with self._lock:
            capacity = self._granted[job]
            capacity.rebook(job, grant)
            self._note_change(capacity)

    def unwanted_cpu(self, job: str, most: int, now: float) -> int:
        """Return how many more CPUs, up to `most`, a running job could book without delaying any waiting request."""
        with self._lock:
            capacity = self._granted[job]
            grant = Grant(capacity.spec.id, max(min(most, capacity.idle.cpu), 0))
            request = ResourceRequest((job,), Resources(grant.cpu))
            waiting = [bucket for bucket in self._queue.buckets.values() if grant.cpu and not bucket.is_low]
            return 0 if any(self._holds_back(bucket, grant, request, False, now) for bucket in waiting) else grant.cpu

    def is_wanted_by_earlier_user(self, worker: str, user: str, use_of: UseOf) -> bool:
        """Whether another user, whose turn comes first, waits for CPUs that this worker could give."""
        with self._lock:
            capacity, heads = self._capacities[worker], [bucket.head for bucket in self._earlier_buckets(user, use_of)]
            wanted = [head.resources for head in heads if head.resources.cpu and capacity.suits(head)]
            return any(capacity.room_for(each, 1) for each in wanted)

    def has_idle_room(self, wanted: Resources, count: int) -> bool:
        """Whether `count` such jobs fit in what no job holds, so that they would preempt nobody."""
        with self._lock:
            ready = (capacity.copy() for capacity in self._capacities.values() if not capacity.closed)
            return sum(capacity.fill(replace(wanted, priority="low"), count) for capacity in ready) >= count

    def preempt_job(self, job: str) -> None:
        """Count a low job as preempted, as `preempt` does for those that it returns."""
        with self._lock:
            self._granted[job].mark_preempted(job)
            self._ranking.update(self._granted[job])

    def is_preempted(self, job: str) -> bool:
        with self._lock:
            return job in self._granted and job in self._granted[job].preempted

    def has_grant(self, job: str) -> bool:
        with self._lock:
            return job in self._granted

    def held_up_by(self, request: ResourceRequest, staying: Mapping[str, bool]) -> list[str]:
        """Return the `staying` jobs that would keep the request from fitting, even if all other jobs had ended.

        Each job comes with whether it could lend the request its CPUs.
        """
        with self._lock:
            holding = dict.fromkeys(self._granted[job] for job in staying)
            trials = [capacity.with_only(staying) for capacity in holding]
            others = chain(
                (each for each in self._capacities.values() if each not in holding), self._launchable.capacities()
            )
            missing = count = len(request.jobs)
            for each, beside in chain(
                ((trial, trial.holdings) for trial in trials), ((other, None) for other in others)
            ):
                missing -= each.suits(request) and each.room_for(request.resources, count, beside=beside)
                if missing <= 0:
                    return []
            if not reservations.spread(request, self._capacities.values()):
                return []
            return list(wait_reasons.holders_of(request, trials))

    def _add_cpus(self, amounts: Mapping[str, int], sign: int) -> None:
        for worker, cpu in amounts.items():
            capacity = self._capacities[worker]
            for layer in (capacity.cpus, capacity.idle, capacity.spare):
                layer.cpu += sign * cpu
            self._ranking.update(capacity)

    def _earlier_buckets(self, user: str, use_of: UseOf) -> list[Bucket]:
        others = [bucket for bucket in self._queue.buckets.values() if bucket.head.user != user and not bucket.is_low]
        return [bucket for bucket in others if use_of(bucket.head.user) <= use_of(user)]

    # Counts

    @property
    def worker_num(self) -> int:
        with self._lock:
            return len(self._capacities)

    @property
    def waiting_num(self) -> int:
        with self._lock:
            return len(self._queue)

    @property
    def job_num(self) -> int:
        """Vacant job slots."""
        with self._lock:
            return sum(capacity.cpus.slots for capacity in self._capacities.values())

    @property
    def cpu_num(self) -> float:
        """Vacant CPUs."""
        with self._lock:
            return as_number(sum(capacity.cpus.cpu for capacity in self._capacities.values()))

    @property
    def gpu_num(self) -> float:
        """Vacant GPUs."""
        with self._lock:
            return as_number(sum(capacity.gpus.free for capacity in self._capacities.values()))

    def capacity(self, worker: str) -> WorkerCapacity:
        """Return a copy of a worker's totals (`spec`), vacant amounts (`cpus`, `gpus`) and grants (`holdings`)."""
        with self._lock:
            return self._capacities[worker].copy()

    def capacities(self) -> list[WorkerCapacity]:
        """Return the workers' own records, in the order of their joining. Only the scheduling thread may read them."""
        with self._lock:
            return list(self._capacities.values())

    def is_idle(self, worker: str) -> bool:
        with self._lock:
            return not self._capacities[worker].holdings

    def preempted_by(self, grant: Grant) -> list[str]:
        """Return the low jobs that must be gone before the grant's job starts."""
        with self._lock:
            return self._capacities[grant.worker].preempted_by(grant)

    def explain_running(self, job: str, has_begun: bool) -> str:
        with self._lock:
            return wait_reasons.running(job, self._granted[job], has_begun)

    def validate(self) -> None:
        """Recompute everything from the grants, and assert that it agrees and that nothing is overbooked."""
        with self._lock:
            for worker, capacity in self._capacities.items():
                assert all(self._granted[job] is capacity for job in capacity.holdings)
                capacity.validate(settled=worker not in self._crowding)
            assert len(self._granted) == sum(len(capacity.holdings) for capacity in self._capacities.values())
            for pool in self._pools.values():
                assert pool.workers
                assert pool.booked == sum(self._capacities[worker].memory_booked for worker in pool.workers)
            assert self._low_num == sum(len(capacity.lows) for capacity in self._capacities.values())
            assert not any(job in self._queue for job in self._granted)
            holdings = [holding for capacity in self._capacities.values() for holding in capacity.holdings.values()]
            assert self._grants_by_program == Counter(holding.program for holding in holdings)
            assert self._ranking.matches(self._capacities.values())
            assert self._reserving == {bucket for bucket in self._queue.buckets.values() if bucket.reservation}

    # Scheduling

    def _grant_inherited(self) -> list[tuple[str, Grant]]:
        """Give replacements what the replaced actors held. Nobody waits longer than if those actors had stayed."""
        grants = []
        for job, freed in self._inherited.items():
            capacity = self._capacities.get(freed.worker)
            if job not in self._queue or capacity is None or capacity.closed:
                continue
            _, request = self._queue.find(job)
            grant = capacity.offer(request.resources)
            if grant and reservations.is_within(grant, freed):
                self.update_job(job)
                self._take(job, grant, request.program or job, math.inf)
                grants.append((job, grant))
        self._inherited.clear()
        return grants

    def _pass(self, changed: list[WorkerCapacity], now: float, use_of: UseOf | None) -> list[tuple[str, Grant]]:
        """Try the head of each bucket in turn, and go on with a bucket for as long as its heads fit."""
        grants: list[tuple[str, Grant]] = []
        users = {bucket.head.user for bucket in self._queue.buckets.values()}
        use = {user: use_of(user) if use_of else 0.0 for user in users}
        oldest: dict[str, int] = {}
        for bucket in self._queue.buckets.values():
            if not bucket.is_low:
                oldest[bucket.head.user] = min(bucket.arrival, oldest.get(bucket.head.user, bucket.arrival))

        def rank(bucket: Bucket) -> tuple[bool, float, int, bool, int, Bucket]:
            """A high request takes the turn of its user's oldest request, and so overtakes no other user."""
            user, high = bucket.head.user, bucket.head.resources.priority == "high"
            return bucket.is_low, use[user], oldest[user] if high else bucket.arrival, not high, bucket.arrival, bucket

        buckets = [rank(bucket) for bucket in self._queue.buckets.values()]
        heapq.heapify(buckets)
        ahead: list[Bucket] = []
        any_held_back = False
        while buckets:
            low, ranked_at, _, _, _, bucket = heapq.heappop(buckets)
            request = bucket.head
            if ranked_at < use[request.user]:  # The user has had a grant since this bucket was ranked.
                heapq.heappush(buckets, rank(bucket))
                continue
            hopeful = bucket.held_back or not bucket.blocked or any(one.offer(request.resources) for one in changed)
            bucket.held_back = False
            # A low job holds up nobody, so it neither reserves nor heeds a reservation.
            placed = self._place(bucket, [] if low else ahead, now) if hopeful else None
            bucket.blocked = placed is None
            if placed is None:
                ahead.append(bucket)
                any_held_back |= bucket.held_back
                continue
            grants += placed
            if use_of and len(users) > 1:
                use[request.user] += sum(weight(grant) for _, grant in placed) / UNIT * _ADVANCE_S
            self._pass_due |= any_held_back
            self._unreserve(bucket)
            self._queue.remove(request.jobs[0])
            if bucket.requests:
                heapq.heappush(buckets, rank(bucket))
        return grants

    def _place(self, bucket: Bucket, ahead: list[Bucket], now: float) -> list[tuple[str, Grant]] | None:
        """Grant all of the head's jobs, or none."""
        request = bucket.head
        holds_any = request.program in self._grants_by_program
        placed: list[tuple[str, Grant]] = []
        gpus: dict[str, set[str]] = {}
        """For each worker, the GPUs of the jobs that have been placed there."""
        step = request.per_worker or 1
        while len(placed) < len(request.jobs):
            jobs = request.jobs[len(placed) : len(placed) + step]
            for capacity in self._candidates(request, gpus):
                if request.per_worker and capacity.spec.id in gpus:
                    continue
                grants = self._try(jobs, bucket, holds_any, capacity, gpus.get(capacity.spec.id, ()), ahead, now)
                if grants:
                    break
            else:
                for job, _ in placed:
                    self._give_back(job)
                return None
            for job, grant in zip(jobs, grants, strict=True):
                # A command has no client, so it is itself the program of the actors that it creates.
                self._take(job, grant, request.program or job, now + request.time_limit_s)
                placed.append((job, grant))
                gpus.setdefault(capacity.spec.id, set()).update(share.uuid for share in grant.gpus)
        return placed if len(gpus) == 1 or request.per_worker else self._side_by_side(placed, request, now)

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

    def _candidates(self, request: ResourceRequest, gpus: dict[str, set[str]]) -> Iterator[WorkerCapacity]:
        """Yield workers, best first. Those where low jobs would meet other jobs come last, even if preferred."""
        wanted = request.resources
        preferred = self._capacities.get(request.prefers_worker)
        if preferred and not preferred.closed and preferred.suits(request):
            offered = preferred.offer(wanted)
            if offered and not preferred.crowds(offered):
                yield preferred
        if self._low_num or wanted.priority == "low":
            for capacity in self._ranking.candidates(wanted, apart=True):
                grant = capacity.suits(request) and capacity.offer(wanted, gpus.get(capacity.spec.id, ()))
                if grant and not capacity.crowds(grant):
                    yield capacity
        yield from (capacity for capacity in self._ranking.candidates(wanted) if capacity.suits(request))

    def _try(
        self,
        jobs: tuple[str, ...],
        bucket: Bucket,
        holds_any: bool,
        capacity: WorkerCapacity,
        peers_gpus: Collection[str],
        ahead: list[Bucket],
        now: float,
    ) -> list[Grant] | None:
        """Return the grants that `jobs` would get on one worker, if all fit. Nothing stays booked."""
        if len(jobs) == 1 and not ahead:
            grant = capacity.offer(bucket.head.resources, peers_gpus)
            return [grant] if grant else None
        grants, gpus = [], set(peers_gpus)
        for job in jobs:
            grant = capacity.offer(bucket.head.resources, gpus)
            if grant is None:
                break
            if any(self._holds_back(earlier, grant, bucket.head, holds_any, now) for earlier in ahead):
                bucket.held_back = True
                break
            capacity.take(job, Holding(grant, "", self._order + 1))
            grants.append(grant)
            gpus.update(share.uuid for share in grant.gpus)
        for job in jobs[: len(grants)]:
            capacity.give_back(job)
        return grants if len(grants) == len(jobs) else None

    def _holds_back(self, earlier: Bucket, grant: Grant, request: ResourceRequest, holds_any: bool, now: float) -> bool:
        """Whether the reservation of an earlier request forbids this grant. `holds_any` is about its program."""
        if holds_any and earlier.held_back:  # It waits only for another reservation, which may wait for this program.
            return False
        # Reserving only once somebody is about to overtake keeps a queue of equal requests cheap.
        reservation = earlier.reservation or self._reserve(earlier, now)
        needed, count = earlier.head.resources, reservation.workers.get(grant.worker)
        capacity = self._capacities[grant.worker]
        if not reservations.would_take_shared_memory(grant, capacity, needed, reservation.workers):
            if not count or not reservations.would_delay(grant, capacity, needed, count):
                return False
            if reservations.ends_in_time(now + request.time_limit_s, now, capacity, needed, count):
                return False
        if not holds_any:
            return True
        # The reservation may wait for a program that needs this job before it can finish. And if an awaited program is
        # itself in the queue, that program may be waiting for any program that holds a grant.
        awaited = reservations.programs_awaited(needed, reservation, self._capacities)
        others = (bucket for bucket in self._queue.buckets.values() if bucket is not earlier)
        return request.program not in awaited and not any(bucket.head.program in awaited for bucket in others)

    def _take(self, job: str, grant: Grant, program: str, ends_by: float) -> None:
        self._granted[job] = capacity = self._capacities[grant.worker]
        self._order += 1
        self._grants_by_program[program] += 1
        capacity.take(job, Holding(grant, program, self._order, ends_by))
        self._ranking.update(capacity)
        self._low_num += grant.priority == "low"
        if capacity.lows and grant.priority != "low":
            self._crowding.setdefault(grant.worker, {})[job] = grant

    def _give_back(self, job: str) -> None:
        capacity = self._granted.pop(job)
        self._uncount_grant(capacity.holdings[job].program)
        self._low_num -= job in capacity.lows
        self._crowding.get(capacity.spec.id, {}).pop(job, None)
        capacity.give_back(job)
        self._ranking.update(capacity)

    def _uncount_grant(self, program: str) -> None:
        self._grants_by_program[program] -= 1
        if not self._grants_by_program[program]:
            del self._grants_by_program[program]

    def _reserve(self, bucket: Bucket, now: float) -> Reservation:
        """Reserve workers for the bucket's head, or renew the reservation.

        A renewal lets through the programs that have got grants there meanwhile, which ends any deadlock. The timeout
        doubles each time, so it outgrows the jobs that block the head, and no request starves.
        """
        earlier = bucket.reservation
        workers = reservations.workers_to_reserve(bucket.head, self._capacities.values())
        timeout_s = 2 * earlier.timeout_s if earlier and earlier.workers else _FIRST_RESERVATION_S
        self._unreserve(bucket)
        bucket.reservation = Reservation(workers, self._order, timeout_s, now + timeout_s)
        self._reserving.add(bucket)
        return bucket.reservation

    def _unreserve(self, bucket: Bucket) -> None:
        if bucket.reservation:
            self._pass_due = True
            self._reserving.remove(bucket)
            bucket.reservation = None

    def _unreserve_worker(self, worker: str) -> None:
        for bucket in list(self._reserving):
            if bucket.reservation and worker in bucket.reservation.workers:
                self._unreserve(bucket)

    def _note_change(self, capacity: WorkerCapacity) -> None:
        self._ranking.update(capacity)
        self._changed.add(capacity.spec.id)
