"""Which worker a request should go to, and which it may not take from a request that has waited longer."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping

from remote.master.queue import Request, Reservation
from remote.master.worker_book import WorkerBook
from remote.resources import Resources
from remote.wire.records import Grant

_UNKNOWN_WAIT_S = 600.0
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
            least = 0 if wanted.priority == "low" else max(wanted.gpu, 1)
            for position in range(bisect_left(self._by_gpu, (least,)), len(self._by_gpu)):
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


def spread(request: Request, books: Iterable[WorkerBook], outsiders: bool = False) -> dict[str, int]:
    """How many of the request's jobs each worker would take if all were idle, earlier ones first. Empty if too few."""
    missing, shares = len(request.jobs), {}
    step = min(request.per_worker, missing)
    remainder = missing % step if step else 0
    for book in books:
        share = book.suits(request) and book.capacity(request.resources, step or missing, outsiders)
        if step and (share < step or missing < step):
            share, remainder = (remainder, 0) if share >= remainder else (0, remainder)
        if share:
            shares[book.spec.id] = share
            missing -= share
            if not missing:
                return shares
    return {}


def workers_to_reserve(request: Request, books: Iterable[WorkerBook]) -> dict[str, int]:
    """The workers that would fit the request with the fewest jobs out of the way; none if that would not help."""
    wanted = request.resources

    def distance(book: WorkerBook) -> tuple[int, int, int]:
        return max(wanted.gpu - book.gpus.free, 0), max(wanted.cpu - book.cpus.cpu, 0), len(book.holdings)

    return spread(request, sorted((book for book in books if not book.closed), key=distance), outsiders=True)


def would_delay(grant: Grant, book: WorkerBook, needed: Resources, count: int) -> bool:
    """Whether making the grant would delay `count` jobs for which the worker is reserved."""
    if needed.wants_gpu:
        pages = [book.gpus.books[share.uuid] for share in grant.cards]
        if any(page.matches(needed) and page.card.memory >= needed.gpu_memory for page in pages):
            return True
        if book.gpus.pick(needed) is None:
            return False  # they wait for cards, and CPUs need not stand idle meanwhile
    free = book.cpus
    return bool(
        free.slots <= count
        or (grant.cpu and free.cpu - grant.cpu < needed.cpu * count)
        or (grant.memory and free.memory - grant.memory < needed.memory * count)
    )


def programs_awaited(needed: Resources, reservation: Reservation, books: Mapping[str, WorkerBook]) -> set[str]:
    """The programs that were there first, on each reserved worker where their jobs alone leave too little room."""
    programs: set[str] = set()
    for worker, count in reservation.workers.items():
        book = books[worker]
        first = {
            job: holding
            for job, holding in book.holdings.items()
            if holding.order <= reservation.after_order and job not in book.lows
        }
        if first and book.capacity(needed, count, outsiders=True, beside=first) < count:
            programs.update(holding.program for holding in first.values())
    return programs - {""}


def ends_in_time(ends_by: float, now: float, book: WorkerBook, needed: Resources, count: int) -> bool:
    """Whether a job fills a gap: by the time limits of those in the way, the reserved jobs cannot count on less.

    A job in the way that has no limit is taken to need ten more minutes, so that is the most that filling can cost.
    """
    if ends_by == math.inf:
        return False
    staying = {
        job: holding
        for job, holding in book.holdings.items()
        if (holding.ends_by if holding.ends_by < math.inf else now + _UNKNOWN_WAIT_S) >= ends_by
    }
    return bool(staying) and book.capacity(needed, count, outsiders=True, beside=staying) < count
