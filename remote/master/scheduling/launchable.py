"""Workers that are not there yet, but that a launcher would start if requests waited for them."""

from collections.abc import Iterable

from msgspec.structs import replace

from remote.master.scheduling.queue import Bucket
from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.protocol.records import WorkerSpec

_VALID_S = 30.0
_MOST_WORKERS = 256
_MOST_SHAPES = 32
_MOST_JOBS = 10_000
"""These limits bound the work of answering one launcher. The launcher asks again if it needs more."""


class LaunchableWorkers:
    def __init__(self) -> None:
        self._offers: dict[WorkerSpec, tuple[list[WorkerCapacity], float]] = {}
        """For each shape of worker: the workers that could be launched, and when that offer expires."""

    def capacities(self) -> list[WorkerCapacity]:
        return [worker for workers, _ in self._offers.values() for worker in workers]

    def offer(self, shape: WorkerSpec, count: int, left_s: float, now: float) -> None:
        self._offers.pop(shape, None)
        self._offers[shape] = _empty_workers(shape, count, left_s), now + _VALID_S
        if len(self._offers) > _MOST_SHAPES:
            del self._offers[next(iter(self._offers))]

    def expire(self, now: float) -> None:
        for shape in [shape for shape, (_, until) in self._offers.items() if until <= now]:
            del self._offers[shape]


def demand(buckets: Iterable[Bucket], shape: WorkerSpec, count: int, left_s: float) -> int:
    """Return how many workers of this shape, up to `count`, the waiting requests would use."""
    workers, budget = _empty_workers(shape, count, left_s), _MOST_JOBS
    for bucket in buckets:
        request = bucket.head
        if not (workers and workers[0].suits(request) and workers[0].room_for(request.resources, 1)):
            continue
        missing = min(len(request.jobs) * len(bucket.requests), budget)
        for worker in workers:
            taken = worker.fill(request.resources, min(request.per_worker or missing, missing))
            missing, budget = missing - taken, budget - taken - 1
            if not missing:
                break
        if budget <= 0:
            break
    return sum(bool(worker.holdings) for worker in workers)


def _empty_workers(shape: WorkerSpec, count: int, left_s: float) -> list[WorkerCapacity]:
    specs = (replace(shape, id=f"launchable-{number}") for number in range(min(count, _MOST_WORKERS)))
    return [WorkerCapacity(spec, left_s) for spec in specs]
