"""Which worker a request should go to, and which it may not take from a request that has waited longer."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator

from remote.master.queue import Request, Reservation
from remote.master.worker_book import WorkerBook
from remote.resources import Resources

_Entry = tuple[int, int, str]


class Ranking:
    """The open workers with a vacant slot, kept in order so that a grant's cost does not grow with the cluster.

    CPU work spreads: it goes to the worker with the most free CPUs. GPU work packs: it goes to the worker with the
    least free GPU that is enough, which keeps whole machines for big requests.
    """

    def __init__(self) -> None:
        self._by_cpu: list[_Entry] = []
        self._by_gpu: list[_Entry] = []
        self._entries: dict[str, tuple[_Entry, _Entry]] = {}

    def update(self, book: WorkerBook) -> None:
        worker = book.spec.id
        self.remove(worker)
        if not book.closed and book.cpus.slots > 0:
            by_cpu, by_gpu = (-book.cpus.cpu, len(book.holdings), worker), (book.gpus.free, -book.cpus.cpu, worker)
            self._entries[worker] = by_cpu, by_gpu
            insort(self._by_cpu, by_cpu)
            insort(self._by_gpu, by_gpu)

    def remove(self, worker: str) -> None:
        if entries := self._entries.pop(worker, None):
            for ranking, entry in zip((self._by_cpu, self._by_gpu), entries, strict=True):
                del ranking[bisect_left(ranking, entry)]

    def candidates(self, wanted: Resources) -> Iterator[str]:
        """Workers that may have room, best first. Stop iterating before any update."""
        if wanted.wants_gpu:
            for position in range(bisect_left(self._by_gpu, (max(wanted.gpu, 1),)), len(self._by_gpu)):
                yield self._by_gpu[position][2]
            return
        for negated_cpu, _, worker in self._by_cpu:
            if -negated_cpu < wanted.cpu:
                return
            yield worker

    def matches(self, books: Iterable[WorkerBook]) -> bool:
        fresh = Ranking()
        for book in books:
            fresh.update(book)
        return vars(fresh) == vars(self)


def workers_to_reserve(request: Request, books: Iterable[WorkerBook]) -> list[str]:
    """The workers that would fit the request with the fewest jobs out of the way; none if that would not help."""
    wanted, missing, chosen = request.resources, len(request.jobs), []

    def distance(book: WorkerBook) -> tuple[int, int, int]:
        return max(wanted.gpu - book.gpus.free, 0), max(wanted.cpu - book.cpus.cpu, 0), len(book.holdings)

    for book in sorted((book for book in books if not book.closed), key=distance):
        limit = min(request.per_worker or missing, missing)
        capacity = book.capacity(wanted, limit, outsiders=True)
        if capacity == limit or (capacity and not request.per_worker):
            chosen.append(book.spec.id)
            missing -= capacity
            if not missing:
                return chosen
    return []


def is_held_back(request: Request, book: WorkerBook, earlier: Request, reservation: Reservation) -> bool:
    """Whether granting `request` on this reserved worker would delay the `earlier` one that reserved it."""
    if request.program and any(
        holding.program == request.program and holding.order <= reservation.after_order
        for holding in book.holdings.values()
    ):
        return False  # that program may need this job before it can end the ones that `earlier` waits on
    wanted, needed, free = request.resources, earlier.resources, book.cpus
    count = min(earlier.per_worker or len(earlier.jobs), len(earlier.jobs))
    if needed.wants_gpu:
        if wanted.wants_gpu:
            return True
        if book.gpus.pick(needed) is None:
            return False  # it waits for cards, and CPUs need not stand idle meanwhile
    return bool(
        free.slots <= count
        or (wanted.cpu and free.cpu - wanted.cpu < needed.cpu * count)
        or (wanted.memory and free.memory - wanted.memory < needed.memory * count)
    )
