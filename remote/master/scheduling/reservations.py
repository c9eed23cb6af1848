"""Which workers could hold a request, and whether a grant would delay a request that has a reservation."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from remote.master.scheduling.queue import Reservation, ResourceRequest
from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.protocol.records import Grant
from remote.resources import Resources

_UNKNOWN_WAIT_S = 600.0


def spread(request: ResourceRequest, workers: Iterable[WorkerCapacity], outsiders: bool = False) -> dict[str, int]:
    """Return how many of the request's jobs each worker would take if all were idle, or {} if some find no room."""
    missing, shares = len(request.jobs), {}
    step = min(request.per_worker, missing)
    remainder = missing % step if step else 0
    for worker in workers:
        share = worker.suits(request) and worker.room_for(request.resources, step or missing, outsiders)
        if step and (share < step or missing < step):
            share, remainder = (remainder, 0) if share >= remainder else (0, remainder)
        if share:
            shares[worker.spec.id] = share
            missing -= share
            if not missing:
                return shares
    return {}


def workers_to_reserve(request: ResourceRequest, workers: Iterable[WorkerCapacity]) -> dict[str, int]:
    """Choose the workers on which the fewest jobs must end for the request to fit. Empty if it would never fit."""
    wanted = request.resources

    def distance(worker: WorkerCapacity) -> tuple[int, int, int, int]:
        free = worker.cpus
        custom = (
            sum(max(amount - free.custom.get(name, 0), 0) for name, amount in wanted.custom) if wanted.custom else 0
        )
        return max(wanted.gpu - worker.gpus.free, 0), custom, max(wanted.cpu - free.cpu, 0), len(worker.holdings)

    open_workers = [worker for worker in workers if not worker.closed]
    return spread(request, sorted(open_workers, key=distance), outsiders=True)


def would_delay(grant: Grant, worker: WorkerCapacity, needed: Resources, count: int) -> bool:
    """Whether making the grant would delay `count` jobs for which the worker is reserved."""
    free = worker.cpus
    if needed.custom:
        taken = dict(grant.custom)
        if any(name in taken and free.custom[name] - taken[name] < amount * count for name, amount in needed.custom):
            return True
    if needed.wants_gpu:
        gpus = [worker.gpus.by_uuid[share.uuid] for share in grant.gpus]
        if any(gpu.matches(needed) and gpu.spec.memory >= needed.gpu_memory for gpu in gpus):
            return True
        if worker.gpus.pick(needed) is None:
            return False  # The reserved jobs wait for GPUs, and CPUs need not stand idle meanwhile.
    if needed.custom and free.lacking(needed.custom, count):
        return False  # Nor need CPUs stand idle while the reserved jobs wait for a custom resource.
    return bool(
        free.slots <= count
        or (grant.cpu and free.cpu - grant.cpu < needed.cpu * count)
        or (grant.memory and free.memory - grant.memory < needed.memory * count)
    )


def is_within(grant: Grant, other: Grant) -> bool:
    """Whether a grant takes no more of anything than another does. What a low job holds counts as free to others."""
    if other.priority == "low" and grant.priority != "low":
        return False
    return (
        grant.cpu <= other.cpu
        and grant.memory <= other.memory
        and sum(share.gpu for share in grant.gpus) <= sum(share.gpu for share in other.gpus)
        and all(amount <= dict(other.custom).get(name, 0) for name, amount in grant.custom)
    )


def would_take_shared_memory(
    grant: Grant, worker: WorkerCapacity, needed: Resources, reserved: Mapping[str, int]
) -> bool:
    """Whether the grant would take memory that its worker shares with a reserved one, and that is needed there."""
    if not (grant.memory and needed.memory):
        return False
    for pool in worker.pools:
        count = sum(reserved.get(worker_id, 0) for worker_id in pool.workers)
        if count and len(pool.workers) > 1 and pool.booked + grant.memory + needed.memory * count > pool.size:
            return True
    return False


def programs_awaited(needed: Resources, reservation: Reservation, workers: Mapping[str, WorkerCapacity]) -> set[str]:
    """Return the programs that a reservation waits for: those whose earlier grants alone leave too little room."""
    programs: set[str] = set()
    for worker_id, count in reservation.workers.items():
        worker = workers[worker_id]
        first = {
            job: holding
            for job, holding in worker.holdings.items()
            if holding.order <= reservation.after_order and job not in worker.lows
        }
        if first and worker.room_for(needed, count, outsiders=True, beside=first) < count:
            programs.update(holding.program for holding in first.values())
        for neighbour in worker.neighbours() if needed.memory else ():
            for holding in workers[neighbour].holdings.values():
                if holding.order <= reservation.after_order and holding.grant.memory:
                    programs.add(holding.program)
    return programs - {""}


def ends_in_time(ends_by: float, now: float, worker: WorkerCapacity, needed: Resources, count: int) -> bool:
    """Whether a job that ends by `ends_by` can backfill: the reserved jobs could not start before then anyway.

    A running job with no time limit is assumed to need ten more minutes, so backfilling costs at most that long.
    """
    if ends_by == math.inf:
        return False
    staying = {
        job: holding
        for job, holding in worker.holdings.items()
        if (holding.ends_by if holding.ends_by < math.inf else now + _UNKNOWN_WAIT_S) >= ends_by
    }
    return bool(staying) and worker.room_for(needed, count, outsiders=True, beside=staying) < count
