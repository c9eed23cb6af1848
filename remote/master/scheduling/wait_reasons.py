"""Why a job is held up, as data and in words."""

from __future__ import annotations

import math
from collections.abc import Collection
from itertools import chain, islice
from typing import Literal, NamedTuple

from msgspec.structs import replace

from remote.master.scheduling.gpu_resource import GpuCapacity
from remote.master.scheduling.placement import spread
from remote.master.scheduling.queue import ResourceRequest
from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.master.state.job import Job
from remote.protocol import gpu_memory
from remote.resources import UNIT, Resources, format_count, format_duration, format_size


class Reason(NamedTuple):
    kind: Literal["no_workers", "never", "launching", "closed", "reserved", "busy"]
    text: str
    holders: tuple[str, ...] = ()
    """Jobs that hold what is short, on workers that could take the request without them."""


def explain(
    request: ResourceRequest, capacities: Collection[WorkerCapacity], launchable: Collection[WorkerCapacity] = ()
) -> Reason:
    wanted, count = request.resources, len(request.jobs)
    low = wanted.priority == "low"
    needs = f"needs {wanted} at low priority" if low else f"needs {wanted}"
    if count > 1:
        needs += f" for each of {count} ranks at once"
        if wanted.wants_gpu and wanted.gpu < UNIT:
            needs += ", no two on one GPU"
    if request.per_worker:
        needs += f", {request.per_worker} to a worker"
    if request.worker:
        needs += " on the worker that has its files"
    if not spread(request, capacities):
        if spread(request, chain(capacities, launchable)):
            return Reason("launching", f"{needs}, and waits for a worker to be launched")
        if spread(request._replace(time_limit_s=math.inf), chain(capacities, launchable)):
            limit = format_duration(request.time_limit_s)
            return Reason("never", f"{needs}, but the workers that have that will end before its time limit of {limit}")
        if not capacities:
            return Reason("no_workers", f"{needs}, and the cluster has no worker yet")
        return Reason("never", f"{needs}, but {_lack(wanted, capacities)}")
    able = [capacity for capacity in capacities if capacity.suits(request) and capacity.capacity(wanted, 1)]
    ready = [capacity for capacity in able if not capacity.closed]
    if not ready:
        return Reason("closed", f"{needs}, and the worker on {able[0].spec.hostname} {able[0].closed}")
    if shut := next((capacity for capacity in able if capacity.closed and capacity.offer(wanted)), None):
        needs += f", the worker on {shut.spec.hostname} {shut.closed}"
    holders = tuple(job for capacity in ready for job in _blocking_jobs(request, capacity))
    if low:
        return Reason("busy", f"{needs}, and {_shortage_for_low(wanted, count, ready)}", holders)
    if count > 1:
        return Reason("busy", f"{needs}, and there is not room for all of them", holders)
    if roomy := next((capacity for capacity in ready if capacity.offer(wanted)), None):
        text = f"{needs}, and the room on {roomy.spec.hostname} is kept for a request that is ahead of it"
        return Reason("reserved", text)
    return Reason("busy", f"{needs}, and {_shortage(wanted, ready)}", holders)


def _blocking_jobs(request: ResourceRequest, capacity: WorkerCapacity) -> list[str]:
    wanted = request.resources
    low = wanted.priority == "low"
    count = capacity.capacity(wanted, request.per_worker or len(request.jobs), outsiders=True)
    if not count:
        return []
    free = capacity.idle if low else capacity.cpus
    lacks_cpu, lacks_memory = free.cpu < wanted.cpu * count, free.memory < wanted.memory * count
    gpus = _blocking_gpus(wanted, count, capacity)
    return [
        job
        for job, holding in capacity.holdings.items()
        if low or job not in capacity.lows
        if free.slots < count
        or (lacks_cpu and holding.grant.cpu)
        or (lacks_memory and holding.grant.memory)
        or (gpus and any(share.uuid in gpus for share in holding.grant.gpus))
    ]


def _blocking_gpus(wanted: Resources, count: int, capacity: WorkerCapacity) -> set[str]:
    """If the worker's GPUs lack room for `count` such jobs, those that would do if they were empty."""
    if not wanted.wants_gpu:
        return set()
    if count == 1:
        has_room = capacity.gpus.pick(wanted) is not None
    else:
        only_gpus = replace(wanted, cpu=0, memory=0)
        has_room = capacity.capacity(only_gpus, count, outsiders=True, beside=capacity.holdings) == count
    return set() if has_room else {uuid for uuid, gpu in capacity.gpus.capacities.items() if _would_do(wanted, gpu)}


def _would_do(wanted: Resources, gpu: GpuCapacity) -> bool:
    empty = GpuCapacity(gpu.spec)
    empty.load = gpu.load
    return empty.share_for(wanted) is not None


def running(job: str, capacity: WorkerCapacity, has_begun: bool) -> str:
    """What holds up a job that has its grant, if anything."""
    grant = capacity.holdings[job].grant
    if job in capacity.evicted:
        return "is making room for a job of higher priority"
    if not has_begun:
        return "waits for a low job to make room" if capacity.preempted_by(grant) else "is starting"
    gpus = [capacity.gpus.capacities[share.uuid] for share in grant.gpus] if job in capacity.lows else []
    return next((gpu.load.throttle.note for gpu in gpus if gpu.shares and gpu.load.throttle), "")


def who_holds(holders: list[Job], program: str) -> str:
    """To follow a reason. The program's own actors come first, since it may be waiting on itself."""
    own = [f"this program's own actor {job.title}" for job in holders if program and job.program == program]
    others = (f"{job.user}'s {job.kind} {job.title}" for job in holders if not program or job.program != program)
    named = list(islice(chain(own, others), 4))
    rest = f" and {len(holders) - 4} more" if len(holders) > 4 else ""
    return f"; in use by {', '.join(named)}{rest}" if named else ""


def _lack(wanted: Resources, capacities: Collection[WorkerCapacity]) -> str:
    named = [capacity for capacity in capacities if capacity.is_on(wanted.host)]
    if not named:
        return f"no worker is on that host (there are: {_some({capacity.spec.hostname for capacity in capacities})})"
    who = "no worker there" if wanted.host else "no worker"
    if wanted.container and not any(capacity.spec.engine for capacity in named):
        return f"{who} has one (Podman or Docker must work for the worker's user when it starts)"
    if wanted.wants_gpu:
        models = {gpu.model for capacity in named for gpu in capacity.spec.gpus}
        gpus = [[gpu.spec for gpu in capacity.gpus.capacities.values() if gpu.matches(wanted)] for capacity in named]
        if not models:
            return f"{who} offers a GPU (workers offer them with --gpu_num or --gpu)"
        if not any(gpus):
            return f"{who} has that model (there are: {_some(models)})"
        if wanted.gpu > (most := max(map(len, gpus)) * UNIT):
            return f"{who} has more than {format_count(most, 'GPU')}"
        if wanted.gpu_memory > (most := max(gpu.memory for some in gpus for gpu in some)):
            return f"no GPU has more than {format_size(most)}"
    if wanted.cpu > (most := max(capacity.spec.cpu for capacity in named)):
        return f"{who} has more than {format_count(most, 'CPU')}"
    if wanted.memory > (most := max(capacity.spec.memory for capacity in named)):
        return f"{who} has more than {format_size(most)} of memory"
    if any(capacity.capacity(wanted, 1) for capacity in named):
        return "the whole cluster has room for fewer"
    return "no single worker has all of that"


def _gpu_trouble(wanted: Resources, capacities: list[WorkerCapacity]) -> str:
    for capacity in capacities:
        for gpu in capacity.gpus.capacities.values():
            if not gpu.matches(wanted) or gpu.spec.memory < wanted.gpu_memory:
                continue
            which = f"GPU {gpu.spec.index} on {capacity.spec.hostname}"
            if gpu.load.silent:
                return f"{which} does not answer"
            if gpu.has_outsider or (gpu.load.outside and wanted.gpu_memory and not (gpu.shares or gpu.lows)):
                return f"a process outside the cluster holds {format_size(gpu.load.outside)} of {which}"
    return ""


def _shortage_for_low(wanted: Resources, count: int, capacities: list[WorkerCapacity]) -> str:
    if count > 1:
        return "too little is idle for all of them"
    if not wanted.wants_gpu:
        return "too little is idle"
    if any(capacity.gpus.pick(wanted) for capacity in capacities):
        return "where there is a GPU for it, too few CPUs or too little memory is idle"
    lack = "too few GPUs are idle" if wanted.gpu > UNIT else "no GPU is idle"
    return _gpu_trouble(wanted, capacities) or lack + " or has room beside a high job" * gpu_memory.can_be_throttled(
        wanted
    )


def _shortage(wanted: Resources, capacities: list[WorkerCapacity]) -> str:
    if wanted.wants_gpu and not any(capacity.gpus.pick(wanted) for capacity in capacities):
        if trouble := _gpu_trouble(wanted, capacities):
            return trouble
        gpus = [gpu for capacity in capacities for gpu in capacity.gpus.capacities.values() if gpu.matches(wanted)]
        free = sum(UNIT - gpu.gpu_booked for gpu in gpus)
        free_memory = sum(gpu.spec.memory - gpu.memory_booked for gpu in gpus)
        if free and free >= wanted.gpu and free_memory >= wanted.gpu_memory:
            return f"the free room ({format_count(free, 'GPU')} in all) is split over several GPUs or workers"
        return f"{format_count(free, 'GPU')} of {len(gpus)} free"
    capacities = [capacity for capacity in capacities if capacity.gpus.pick(wanted) is not None]
    if wanted.cpu > max(capacity.cpus.cpu for capacity in capacities):
        free, total = (
            sum(capacity.cpus.cpu for capacity in capacities),
            sum(capacity.spec.cpu for capacity in capacities),
        )
        split = ", split over several workers" if free >= wanted.cpu else ""
        return f"{format_count(free, 'CPU')} of {total / UNIT:g} free{split}"
    if wanted.memory > (most := max(capacity.cpus.memory for capacity in capacities)):
        return f"no worker has more than {format_size(most)} of memory unbooked"
    if not any(capacity.cpus.slots for capacity in capacities):
        return "every job slot is in use (see --max_jobs)"
    return "no single worker has all of that free"


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:8]) + (", ..." if len(names) > 8 else "")
