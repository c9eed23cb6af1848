"""Why a job is held up, as data and in words."""

import math
from collections.abc import Collection, Iterable
from itertools import chain, islice
from typing import Literal, NamedTuple

from msgspec.structs import replace

from remote.master.scheduling.gpu_resource import GpuCapacity
from remote.master.scheduling.queue import ResourceRequest
from remote.master.scheduling.reservations import spread
from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.protocol import gpu_memory
from remote.resources import UNIT, Resources, as_number, format_count, format_custom, format_duration, format_size

_HOW_TO_OFFER = "workers offer custom resources with --resources, and an embedded cluster with connect(resources=...)"
_WORKERS_EXAMINED = 100
"""In a larger cluster, a shortage is described for only this many workers, or the master would pause for long."""


class Reason(NamedTuple):
    kind: Literal["no_workers", "never", "launching", "closed", "reserved", "busy"]
    text: str
    holders: tuple[str, ...] = ()
    """The jobs that hold what the request lacks, on workers that could take the request once they end."""


def explain(
    request: ResourceRequest, workers: Collection[WorkerCapacity], launchable: Collection[WorkerCapacity] = ()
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
    if not spread(request, workers):
        if launchable and spread(request, chain(workers, launchable)):
            return Reason("launching", f"{needs}, and waits for a worker to be launched")
        unlimited = request._replace(time_limit_s=math.inf)
        if unlimited != request and spread(unlimited, chain(workers, launchable)):
            limit = format_duration(request.time_limit_s)
            return Reason("never", f"{needs}, but the workers that have that will end before its time limit of {limit}")
        if not workers:
            return Reason("no_workers", f"{needs}, and the cluster has no worker yet")
        return Reason("never", f"{needs}, but {_lack(wanted, workers)}")
    ready = _able(request, (worker for worker in workers if not worker.closed))
    closed = _able(request, (worker for worker in workers if worker.closed))
    if not ready:
        return Reason("closed", f"{needs}, and the worker on {closed[0].spec.hostname} {closed[0].closed}")
    for worker in closed:
        if worker.offer(wanted):
            needs += f", the worker on {worker.spec.hostname} {worker.closed}"
            break
    if len(ready) <= _WORKERS_EXAMINED:
        return _explain_shortage(request, ready, f"{needs}, and")
    among = f"among the first {_WORKERS_EXAMINED} workers that could take it"
    return _explain_shortage(request, ready[:_WORKERS_EXAMINED], f"{needs}, and, {among},")


def _able(request: ResourceRequest, workers: Iterable[WorkerCapacity]) -> list[WorkerCapacity]:
    """Return the workers that would fit a job of the request if idle, but only one more than can be examined."""
    able = (worker for worker in workers if worker.suits(request) and worker.room_for(request.resources, 1))
    return list(islice(able, _WORKERS_EXAMINED + 1))


def _explain_shortage(request: ResourceRequest, ready: list[WorkerCapacity], opening: str) -> Reason:
    wanted, count = request.resources, len(request.jobs)
    holders = holders_of(request, ready)
    if shortage := _custom_shortage(wanted, count, ready):
        return Reason("busy", f"{opening} {shortage}", holders)
    if wanted.priority == "low":
        return Reason("busy", f"{opening} {_shortage_for_low(wanted, count, ready)}", holders)
    if count > 1:
        return Reason("busy", f"{opening} there is not room for all of them", holders)
    for worker in ready:
        if worker.offer(wanted):
            kept = f"the room on {worker.spec.hostname} is kept for a request that is ahead of it"
            return Reason("reserved", f"{opening} {kept}")
    return Reason("busy", f"{opening} {_shortage(wanted, ready)}", holders)


def holders_of(request: ResourceRequest, workers: Iterable[WorkerCapacity]) -> tuple[str, ...]:
    """Return the jobs on these workers that hold what the request lacks."""
    return tuple(job for worker in workers if worker.suits(request) for job in _blocking_jobs(request, worker))


def _blocking_jobs(request: ResourceRequest, worker: WorkerCapacity) -> list[str]:
    wanted = request.resources
    low = wanted.priority == "low"
    count = worker.room_for(wanted, request.per_worker or len(request.jobs), outsiders=True)
    if not count:
        return []
    free = worker.idle if low else worker.cpus
    lacks_cpu, lacks_memory = free.cpu < wanted.cpu * count, free.memory < wanted.memory * count
    gpus, custom = _blocking_gpus(wanted, count, worker), free.lacking(wanted.custom, count)
    blocking = []
    for job, holding in worker.holdings.items():
        grant = holding.grant
        holds_what_lacks = free.slots < count or (lacks_cpu and grant.cpu) or (lacks_memory and grant.memory)
        holds_gpu = gpus and any(share.uuid in gpus for share in grant.gpus)
        holds_custom = custom and any(name in custom for name, _ in grant.custom)
        if (holds_what_lacks or holds_gpu or holds_custom) and (low or job not in worker.lows):
            blocking.append(job)
    return blocking


def _blocking_gpus(wanted: Resources, count: int, worker: WorkerCapacity) -> set[str]:
    """If the worker's GPUs lack room for `count` such jobs, return the GPUs that would fit one if they were empty."""
    if not wanted.wants_gpu:
        return set()
    if count == 1:
        has_room = worker.gpus.pick(wanted) is not None
    else:
        only_gpus = replace(wanted, cpu=0, memory=0, custom=())
        has_room = worker.room_for(only_gpus, count, outsiders=True, beside=worker.holdings) == count
    return set() if has_room else {uuid for uuid, gpu in worker.gpus.by_uuid.items() if _would_do(wanted, gpu)}


def _would_do(wanted: Resources, gpu: GpuCapacity) -> bool:
    empty = GpuCapacity(gpu.spec)
    empty.load = gpu.load
    return empty.share_for(wanted) is not None


def running(job: str, worker: WorkerCapacity, has_begun: bool) -> str:
    """Say what holds up a job that has its grant, if anything, completing "It ..."."""
    grant = worker.holdings[job].grant
    if job in worker.preempted:
        return "is being preempted by a job of higher priority"
    if not has_begun:
        return "waits for a low job to be preempted" if worker.preempted_by(grant) else "is starting"
    gpus = [worker.gpus.by_uuid[share.uuid] for share in grant.gpus] if job in worker.lows else []
    return next((gpu.load.throttle.note for gpu in gpus if gpu.shares and gpu.load.throttle), "")


def _lack(wanted: Resources, workers: Collection[WorkerCapacity]) -> str:
    """Say what no worker has, even when idle."""
    named = [worker for worker in workers if worker.is_on(wanted.host)] if wanted.host else workers
    if not named:
        return f"no worker is on that host (there are: {_some({worker.spec.hostname for worker in workers})})"
    who = "no worker there" if wanted.host else "no worker"
    if wanted.container and not any(worker.spec.engine for worker in named):
        return f"{who} has one (Podman or Docker must work for the worker's user when it starts)"
    for name, amount in wanted.custom:
        most = max(dict(worker.spec.custom).get(name, 0) for worker in named)
        if not most:
            others = {other for worker in named for other, _ in worker.spec.custom}
            advice = f"there are: {_some(others)}" if others else _HOW_TO_OFFER
            return f"{who} offers {name!r} ({advice})"
        if amount > most:
            return f"{who} has more than {format_custom(name, most)}"
    if wanted.wants_gpu:
        models = {gpu.model for worker in named for gpu in worker.spec.gpus}
        gpus = [[gpu.spec for gpu in worker.gpus.by_uuid.values() if gpu.matches(wanted)] for worker in named]
        if not models:
            return f"{who} offers a GPU (workers offer them with --gpu_num or --gpu)"
        if not any(gpus):
            return f"{who} has that model (there are: {_some(models)})"
        most_gpu = max(map(len, gpus)) * UNIT
        if wanted.gpu > most_gpu:
            return f"{who} has more than {format_count(most_gpu, 'GPU')}"
        largest = max(gpu.memory for gpu in chain.from_iterable(gpus))
        if wanted.gpu_memory > largest:
            return f"no GPU has more than {format_size(largest)}"
    most_cpu = max(worker.spec.cpu for worker in named)
    if wanted.cpu > most_cpu:
        return f"{who} has more than {format_count(most_cpu, 'CPU')}"
    most_memory = max(worker.spec.memory for worker in named)
    if wanted.memory > most_memory:
        return f"{who} has more than {format_size(most_memory)} of memory"
    if any(worker.room_for(wanted, 1) for worker in named):
        return "the whole cluster has room for fewer"
    return "no single worker has all of that"


def _custom_shortage(wanted: Resources, count: int, workers: list[WorkerCapacity]) -> str:
    """Name a custom resource of which too little is free for `count` such jobs, if there is one."""
    low = wanted.priority == "low"
    for name, amount in wanted.custom:
        free = [max((worker.idle if low else worker.cpus).custom[name], 0) for worker in workers]
        if sum(part // amount for part in free) < count:
            total = as_number(sum(dict(worker.spec.custom)[name] for worker in workers))
            split = ", split over several workers" if sum(free) >= amount * count else ""
            return f"{name!r} has {as_number(sum(free))} of {total} {'idle' if low else 'free'}{split}"
    return ""


def _gpu_trouble(wanted: Resources, workers: list[WorkerCapacity]) -> str:
    for worker in workers:
        for gpu in worker.gpus.by_uuid.values():
            if not gpu.matches(wanted) or gpu.spec.memory < wanted.gpu_memory:
                continue
            which = f"GPU {gpu.spec.index} on {worker.spec.hostname}"
            if gpu.load.silent:
                return f"{which} does not answer"
            if gpu.has_outsider or (gpu.load.outside and wanted.gpu_memory and not (gpu.shares or gpu.lows)):
                return f"a process outside the cluster holds {format_size(gpu.load.outside)} of {which}"
    return ""


def _shortage_for_low(wanted: Resources, count: int, workers: list[WorkerCapacity]) -> str:
    if count > 1:
        return "too little is idle for all of them"
    if not wanted.wants_gpu:
        return "too little is idle"
    if any(worker.gpus.pick(wanted) for worker in workers):
        return "where there is a GPU for it, too few CPUs or too little memory is idle"
    lack = "too few GPUs are idle" if wanted.gpu > UNIT else "no GPU is idle"
    if gpu_memory.can_be_throttled(wanted):
        lack += " or has room beside a high job"
    return _gpu_trouble(wanted, workers) or lack


def _shortage(wanted: Resources, workers: list[WorkerCapacity]) -> str:
    if wanted.wants_gpu and not any(worker.gpus.pick(wanted) for worker in workers):
        if trouble := _gpu_trouble(wanted, workers):
            return trouble
        gpus = [gpu for worker in workers for gpu in worker.gpus.by_uuid.values() if gpu.matches(wanted)]
        free = sum(UNIT - gpu.gpu_booked for gpu in gpus)
        free_memory = sum(gpu.spec.memory - gpu.memory_booked for gpu in gpus)
        if free and free >= wanted.gpu and free_memory >= wanted.gpu_memory:
            return f"the free room ({format_count(free, 'GPU')} in all) is split over several GPUs or workers"
        return f"{format_count(free, 'GPU')} of {len(gpus)} free"
    workers = [worker for worker in workers if worker.gpus.pick(wanted) is not None]
    workers = [worker for worker in workers if not worker.cpus.lacking(wanted.custom)]
    if not workers:
        return "no single worker has all of that free"
    if wanted.cpu > max(worker.cpus.cpu for worker in workers):
        free = sum(worker.cpus.cpu for worker in workers)
        total = sum(worker.spec.cpu for worker in workers)
        split = ", split over several workers" if free >= wanted.cpu else ""
        return f"{format_count(free, 'CPU')} of {total / UNIT:g} free{split}"
    most_memory = max(worker.cpus.memory for worker in workers)
    if wanted.memory > most_memory:
        return f"no worker has more than {format_size(most_memory)} of memory unbooked"
    if not any(worker.cpus.slots for worker in workers):
        return "every job slot is in use (see --max_jobs)"
    return "no single worker has all of that free"


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:8]) + (", ..." if len(names) > 8 else "")
