"""Workers that are not there yet, but that a launcher would start if requests waited for them."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from remote.master.scheduling.queue import Bucket
from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.protocol.records import WorkerSpec

_VALID_S = 30.0
_MOST_WORKERS = 256
_MOST_SHAPES = 32
_MOST_JOBS = 10_000
"""These bound the work of one question. A launcher asks again."""


class LaunchableWorkers:
    def __init__(self) -> None:
        self._offers: dict[WorkerSpec, tuple[list[WorkerCapacity], float]] = {}

    def capacities(self) -> list[WorkerCapacity]:
        return [capacity for capacities, _ in self._offers.values() for capacity in capacities]

    def offer(self, shape: WorkerSpec, count: int, left_s: float, now: float) -> None:
        self._offers.pop(shape, None)
        self._offers[shape] = _empty_capacities(shape, count, left_s), now + _VALID_S
        if len(self._offers) > _MOST_SHAPES:
            del self._offers[next(iter(self._offers))]

    def expire(self, now: float) -> None:
        for shape in [shape for shape, (_, until) in self._offers.items() if until <= now]:
            del self._offers[shape]


def demand(buckets: Iterable[Bucket], shape: WorkerSpec, count: int, left_s: float) -> int:
    """How many such workers, up to `count`, the waiting requests would use."""
    capacities, budget = _empty_capacities(shape, count, left_s), _MOST_JOBS
    for bucket in buckets:
        request = bucket.head
        if not (capacities and capacities[0].suits(request) and capacities[0].capacity(request.resources, 1)):
            continue
        missing = min(len(request.jobs) * len(bucket.requests), budget)
        for capacity in capacities:
            taken = capacity.fill(request.resources, min(request.per_worker or missing, missing))
            missing, budget = missing - taken, budget - taken - 1
            if not missing:
                break
        if budget <= 0:
            break
    return sum(bool(capacity.holdings) for capacity in capacities)


def _empty_capacities(shape: WorkerSpec, count: int, left_s: float) -> list[WorkerCapacity]:
    capacities = [
        WorkerCapacity(replace(shape, id=f"launchable-{number}")) for number in range(min(count, _MOST_WORKERS))
    ]
    for capacity in capacities:
        capacity.left_s = left_s
    return capacities
