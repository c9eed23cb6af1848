"""Memory that several workers draw on: that of their machine, or of a cgroup that they are all in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from remote.protocol.records import MemoryLimit

if TYPE_CHECKING:
    from remote.master.scheduling.worker_capacity import WorkerCapacity


class MemoryPool:
    __slots__ = ("booked", "books", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self.books: dict[str, WorkerCapacity] = {}
        self.booked = 0
        """By the jobs of all its workers, low ones included."""

    def admits(self, memory: int, book: WorkerCapacity) -> bool:
        """While no other worker holds any, the worker's own book decides, and may count on low jobs to make room."""
        return self.booked == book.memory_booked or self.booked + memory <= self.size


def totals(books: Iterable[WorkerCapacity], depth: int = 0) -> tuple[int, int]:
    """The workers' memory and how much of it is free, with what they share counted once."""
    total = free = 0
    sharing: defaultdict[MemoryLimit, list[WorkerCapacity]] = defaultdict(list)
    for book in books:
        if depth < len(book.spec.memory_limits):
            sharing[book.spec.memory_limits[depth]].append(book)
        else:
            total, free = total + book.spec.memory, free + book.cpus.memory
    for limit, members in sharing.items():
        their_total, their_free = totals(members, depth + 1)
        booked = sum(book.spec.memory - book.cpus.memory for book in members)
        total += min(their_total, limit.size)
        free += max(min(their_free, limit.size - booked), 0)
    return total, free
