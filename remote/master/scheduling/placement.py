"""Which workers could hold a request, and which it may not take from a request that has waited longer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from remote.master.scheduling.queue import Reservation, ResourceRequest
from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.protocol.records import Grant
from remote.resources import Resources

_UNKNOWN_WAIT_S = 600.0


def spread(request: ResourceRequest, capacities: Iterable[WorkerCapacity], outsiders: bool = False) -> dict[str, int]:
    """How many of the request's jobs each worker would take if all were idle, earlier ones first. Empty if too few."""
    missing, shares = len(request.jobs), {}
    step = min(request.per_worker, missing)
    remainder = missing % step if step else 0
    for capacity in capacities:
        share = capacity.suits(request) and capacity.capacity(request.resources, step or missing, outsiders)
        if step and (share < step or missing < step):
            share, remainder = (remainder, 0) if share >= remainder else (0, remainder)
        if share:
            shares[capacity.spec.id] = share
            missing -= share
            if not missing:
                return shares
    return {}


def workers_to_reserve(request: ResourceRequest, capacities: Iterable[WorkerCapacity]) -> dict[str, int]:
    """The workers that would fit the request with the fewest jobs out of the way; none if that would not help."""
    wanted = request.resources

    def distance(capacity: WorkerCapacity) -> tuple[int, int, int]:
        return max(wanted.gpu - capacity.gpus.free, 0), max(wanted.cpu - capacity.cpus.cpu, 0), len(capacity.holdings)

    return spread(
        request, sorted((capacity for capacity in capacities if not capacity.closed), key=distance), outsiders=True
    )


def would_delay(grant: Grant, capacity: WorkerCapacity, needed: Resources, count: int) -> bool:
    """Whether making the grant would delay `count` jobs for which the worker is reserved."""
    if needed.wants_gpu:
        gpus = [capacity.gpus.capacities[share.uuid] for share in grant.gpus]
        if any(gpu.matches(needed) and gpu.spec.memory >= needed.gpu_memory for gpu in gpus):
            return True
        if capacity.gpus.pick(needed) is None:
            return False  # they wait for GPUs, and CPUs need not stand idle meanwhile
    free = capacity.cpus
    return bool(
        free.slots <= count
        or (grant.cpu and free.cpu - grant.cpu < needed.cpu * count)
        or (grant.memory and free.memory - grant.memory < needed.memory * count)
    )


def would_take_shared_memory(
    grant: Grant, capacity: WorkerCapacity, needed: Resources, reserved: Mapping[str, int]
) -> bool:
    """Whether the grant would take memory that its worker shares with a reserved one, and that is needed there."""
    for pool in capacity.pools if grant.memory and needed.memory else ():
        count = sum(reserved.get(worker, 0) for worker in pool.capacities)
        if count and len(pool.capacities) > 1 and pool.booked + grant.memory + needed.memory * count > pool.size:
            return True
    return False


def programs_awaited(needed: Resources, reservation: Reservation, capacities: Mapping[str, WorkerCapacity]) -> set[str]:
    """The programs that were there first, on each reserved worker where their jobs alone leave too little room."""
    programs: set[str] = set()
    for worker, count in reservation.workers.items():
        capacity = capacities[worker]
        first = {
            job: holding
            for job, holding in capacity.holdings.items()
            if holding.order <= reservation.after_order and job not in capacity.lows
        }
        if first and capacity.capacity(needed, count, outsiders=True, beside=first) < count:
            programs.update(holding.program for holding in first.values())
        for other in capacity.neighbours().values() if needed.memory else ():
            earlier = (holding for holding in other.holdings.values() if holding.order <= reservation.after_order)
            programs.update(holding.program for holding in earlier if holding.grant.memory)
    return programs - {""}


def ends_in_time(ends_by: float, now: float, capacity: WorkerCapacity, needed: Resources, count: int) -> bool:
    """Whether a job fills a gap: by the time limits of those in the way, the reserved jobs cannot count on less.

    A job in the way that has no limit is taken to need ten more minutes, so that is the most that filling can cost.
    """
    if ends_by == math.inf:
        return False
    staying = {
        job: holding
        for job, holding in capacity.holdings.items()
        if (holding.ends_by if holding.ends_by < math.inf else now + _UNKNOWN_WAIT_S) >= ends_by
    }
    return bool(staying) and capacity.capacity(needed, count, outsiders=True, beside=staying) < count
