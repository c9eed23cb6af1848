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

    def books(self) -> list[WorkerCapacity]:
        return [book for books, _ in self._offers.values() for book in books]

    def offer(self, shape: WorkerSpec, count: int, left_s: float, now: float) -> None:
        self._offers.pop(shape, None)
        self._offers[shape] = _empty_books(shape, count, left_s), now + _VALID_S
        if len(self._offers) > _MOST_SHAPES:
            del self._offers[next(iter(self._offers))]

    def expire(self, now: float) -> None:
        for shape in [shape for shape, (_, until) in self._offers.items() if until <= now]:
            del self._offers[shape]


def demand(lanes: Iterable[Bucket], shape: WorkerSpec, count: int, left_s: float) -> int:
    """How many such workers, up to `count`, the waiting requests would use."""
    books, budget = _empty_books(shape, count, left_s), _MOST_JOBS
    for lane in lanes:
        request = lane.head
        if not (books and books[0].suits(request) and books[0].capacity(request.resources, 1)):
            continue
        missing = min(len(request.jobs) * len(lane.requests), budget)
        for book in books:
            taken = book.fill(request.resources, min(request.per_worker or missing, missing))
            missing, budget = missing - taken, budget - taken - 1
            if not missing:
                break
        if budget <= 0:
            break
    return sum(bool(book.holdings) for book in books)


def _empty_books(shape: WorkerSpec, count: int, left_s: float) -> list[WorkerCapacity]:
    books = [WorkerCapacity(replace(shape, id=f"launchable-{number}")) for number in range(min(count, _MOST_WORKERS))]
    for book in books:
        book.left_s = left_s
    return books
