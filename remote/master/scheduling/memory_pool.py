"""Memory that several workers draw on: that of their machine, or of a cgroup that they are all in."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from remote.protocol.records import MemoryLimit, WorkerSpec


@dataclass(slots=True)
class MemoryPool:
    size: int
    workers: set[str] = field(default_factory=set)
    booked: int = 0
    """The bytes that the jobs of all these workers have booked, low jobs included."""

    def admits(self, memory: int, booked_by_worker: int) -> bool:
        """Whether a worker may book more. The only worker with bookings always may, since it can preempt low jobs."""
        return self.booked == booked_by_worker or self.booked + memory <= self.size


def totals_alone(spec: WorkerSpec, own_free: int) -> tuple[int, int]:
    """Return what `totals` would for just this worker."""
    total = spec.memory
    for limit in spec.memory_limits:
        total = min(total, limit.size)
    return total, max(own_free - (spec.memory - total), 0)


def totals(workers: Iterable[tuple[WorkerSpec, int]], depth: int = 0) -> tuple[int, int]:
    """Given each worker with its free bytes, return the total and the free memory, counting shared memory once."""
    total = free = 0
    sharing: defaultdict[MemoryLimit, list[tuple[WorkerSpec, int]]] = defaultdict(list)
    for spec, own_free in workers:
        if depth < len(spec.memory_limits):
            sharing[spec.memory_limits[depth]].append((spec, own_free))
        else:
            total, free = total + spec.memory, free + own_free
    for limit, members in sharing.items():
        their_total, their_free = totals(members, depth + 1)
        booked = sum(spec.memory - own_free for spec, own_free in members)
        total += min(their_total, limit.size)
        free += max(min(their_free, limit.size - booked), 0)
    return total, free
