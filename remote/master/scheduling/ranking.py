"""The open workers with a vacant slot, kept in order so that a grant's cost does not grow with the cluster.

CPU work spreads: it goes to the worker with the most room. GPU work packs: it goes to the worker with the least room
that is enough, which keeps whole machines for big requests. What counts as room depends on the job's priority.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator

from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.resources import UNIT, Resources

_Entry = tuple[int, int, str]
_Measure = Callable[[WorkerCapacity], int]


def _free_cpu(book: WorkerCapacity) -> int:
    return book.cpus.cpu


def _spare_cpu(book: WorkerCapacity) -> int:
    return book.spare.cpu


def _idle_cpu(book: WorkerCapacity) -> int:
    return book.idle.cpu


def _free_gpu(book: WorkerCapacity) -> int:
    return book.gpus.free


def _free_gpu_apart(book: WorkerCapacity) -> int:
    return sum(UNIT - page.gpu_booked for page in book.gpus.books.values() if page.lows.keys() <= book.evicted)


def _low_gpu(book: WorkerCapacity) -> int:
    return sum(UNIT - page.low_gpu for page in book.gpus.books.values() if page.admits_low)


def _low_gpu_apart(book: WorkerCapacity) -> int:
    return sum(UNIT - page.low_gpu for page in book.gpus.books.values() if not page.shares)


def _measure_for(wanted: Resources, apart: bool) -> _Measure:
    if wanted.priority == "low":
        return (_low_gpu_apart if apart else _low_gpu) if wanted.wants_gpu else _idle_cpu
    if wanted.wants_gpu:
        return _free_gpu_apart if apart else _free_gpu
    return _spare_cpu if apart else _free_cpu


class _Order:
    def __init__(self, measure: _Measure, packs: bool, books: Iterable[WorkerCapacity]) -> None:
        self.measure, self.packs = measure, packs
        self._entry_of = {book.spec.id: self._entry(book) for book in books}
        self.entries = sorted(self._entry_of.values())

    def _entry(self, book: WorkerCapacity) -> _Entry:
        room = self.measure(book)
        return (room, -book.cpus.cpu, book.spec.id) if self.packs else (-room, len(book.holdings), book.spec.id)

    def add(self, book: WorkerCapacity) -> None:
        self._entry_of[book.spec.id] = entry = self._entry(book)
        insort(self.entries, entry)

    def remove(self, worker: str) -> None:
        del self.entries[bisect_left(self.entries, self._entry_of.pop(worker))]


class Ranking:
    def __init__(self) -> None:
        self._books: dict[str, WorkerCapacity] = {}
        self._orders: dict[_Measure, _Order] = {}
        """Each is made when first needed, so a cluster pays only for the kinds of job that it runs."""

    def update(self, book: WorkerCapacity) -> None:
        self.remove(book.spec.id)
        if _is_open(book):
            self._books[book.spec.id] = book
            for order in self._orders.values():
                order.add(book)

    def remove(self, worker: str) -> None:
        if self._books.pop(worker, None):
            for order in self._orders.values():
                order.remove(worker)

    def candidates(self, wanted: Resources, apart: bool = False) -> Iterator[WorkerCapacity]:
        """Workers that may have room, best first. Stop iterating before any update.

        With `apart`, only room in which low jobs would not meet others counts.
        """
        measure = _measure_for(wanted, apart)
        if measure not in self._orders:
            self._orders[measure] = _Order(measure, wanted.wants_gpu, self._books.values())
        entries = self._orders[measure].entries
        if wanted.wants_gpu:
            positions = range(bisect_left(entries, (max(wanted.gpu, 1),)), len(entries))
        else:
            positions = range(bisect_left(entries, (1 - wanted.cpu,)))
        return (self._books[entries[position][2]] for position in positions)

    def matches(self, books: Iterable[WorkerCapacity]) -> bool:
        fresh = {book.spec.id: book for book in books if _is_open(book)}
        return fresh == self._books and all(
            order.entries == _Order(order.measure, order.packs, fresh.values()).entries
            for order in self._orders.values()
        )


def _is_open(book: WorkerCapacity) -> bool:
    return not book.closed and book.cpus.slots > 0
