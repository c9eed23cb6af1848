"""Memory that several workers draw on: that of their machine, or of a cgroup that they are all in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from remote.protocol.records import MemoryLimit

if TYPE_CHECKING:
    from remote.master.scheduling.worker_capacity import WorkerCapacity


class MemoryPool:
    __slots__ = ("booked", "capacities", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self.capacities: dict[str, WorkerCapacity] = {}
        self.booked = 0
        """By the jobs of all its workers, low ones included."""

    def admits(self, memory: int, capacity: WorkerCapacity) -> bool:
        """While no other worker holds any, the worker's own book decides, and may count on low jobs to make room."""
        return self.booked == capacity.memory_booked or self.booked + memory <= self.size


def totals(capacities: Iterable[WorkerCapacity], depth: int = 0) -> tuple[int, int]:
    """The workers' memory and how much of it is free, with what they share counted once."""
    total = free = 0
    sharing: defaultdict[MemoryLimit, list[WorkerCapacity]] = defaultdict(list)
    for capacity in capacities:
        if depth < len(capacity.spec.memory_limits):
            sharing[capacity.spec.memory_limits[depth]].append(capacity)
        else:
            total, free = total + capacity.spec.memory, free + capacity.cpus.memory
    for limit, members in sharing.items():
        their_total, their_free = totals(members, depth + 1)
        booked = sum(capacity.spec.memory - capacity.cpus.memory for capacity in members)
        total += min(their_total, limit.size)
        free += max(min(their_free, limit.size - booked), 0)
    return total, free
