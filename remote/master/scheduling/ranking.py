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


def _free_cpu(capacity: WorkerCapacity) -> int:
    return capacity.cpus.cpu


def _spare_cpu(capacity: WorkerCapacity) -> int:
    return capacity.spare.cpu


def _idle_cpu(capacity: WorkerCapacity) -> int:
    return capacity.idle.cpu


def _free_gpu(capacity: WorkerCapacity) -> int:
    return capacity.gpus.free


def _free_gpu_apart(capacity: WorkerCapacity) -> int:
    return sum(
        UNIT - gpu.gpu_booked for gpu in capacity.gpus.capacities.values() if gpu.lows.keys() <= capacity.evicted
    )


def _low_gpu(capacity: WorkerCapacity) -> int:
    return sum(UNIT - gpu.low_gpu for gpu in capacity.gpus.capacities.values() if gpu.admits_low)


def _low_gpu_apart(capacity: WorkerCapacity) -> int:
    return sum(UNIT - gpu.low_gpu for gpu in capacity.gpus.capacities.values() if not gpu.shares)


def _measure_for(wanted: Resources, apart: bool) -> _Measure:
    if wanted.priority == "low":
        return (_low_gpu_apart if apart else _low_gpu) if wanted.wants_gpu else _idle_cpu
    if wanted.wants_gpu:
        return _free_gpu_apart if apart else _free_gpu
    return _spare_cpu if apart else _free_cpu


class _Order:
    def __init__(self, measure: _Measure, packs: bool, capacities: Iterable[WorkerCapacity]) -> None:
        self.measure, self.packs = measure, packs
        self._entry_of = {capacity.spec.id: self._entry(capacity) for capacity in capacities}
        self.entries = sorted(self._entry_of.values())

    def _entry(self, capacity: WorkerCapacity) -> _Entry:
        room = self.measure(capacity)
        return (
            (room, -capacity.cpus.cpu, capacity.spec.id)
            if self.packs
            else (-room, len(capacity.holdings), capacity.spec.id)
        )

    def add(self, capacity: WorkerCapacity) -> None:
        self._entry_of[capacity.spec.id] = entry = self._entry(capacity)
        insort(self.entries, entry)

    def remove(self, worker: str) -> None:
        del self.entries[bisect_left(self.entries, self._entry_of.pop(worker))]


class Ranking:
    def __init__(self) -> None:
        self._capacities: dict[str, WorkerCapacity] = {}
        self._orders: dict[_Measure, _Order] = {}
        """Each is made when first needed, so a cluster pays only for the kinds of job that it runs."""

    def update(self, capacity: WorkerCapacity) -> None:
        self.remove(capacity.spec.id)
        if _is_open(capacity):
            self._capacities[capacity.spec.id] = capacity
            for order in self._orders.values():
                order.add(capacity)

    def remove(self, worker: str) -> None:
        if self._capacities.pop(worker, None):
            for order in self._orders.values():
                order.remove(worker)

    def candidates(self, wanted: Resources, apart: bool = False) -> Iterator[WorkerCapacity]:
        """Workers that may have room, best first. Stop iterating before any update.

        With `apart`, only room in which low jobs would not meet others counts.
        """
        measure = _measure_for(wanted, apart)
        if measure not in self._orders:
            self._orders[measure] = _Order(measure, wanted.wants_gpu, self._capacities.values())
        entries = self._orders[measure].entries
        if wanted.wants_gpu:
            positions = range(bisect_left(entries, (max(wanted.gpu, 1),)), len(entries))
        else:
            positions = range(bisect_left(entries, (1 - wanted.cpu,)))
        return (self._capacities[entries[position][2]] for position in positions)

    def matches(self, capacities: Iterable[WorkerCapacity]) -> bool:
        fresh = {capacity.spec.id: capacity for capacity in capacities if _is_open(capacity)}
        return fresh == self._capacities and all(
            order.entries == _Order(order.measure, order.packs, fresh.values()).entries
            for order in self._orders.values()
        )


def _is_open(capacity: WorkerCapacity) -> bool:
    return not capacity.closed and capacity.cpus.slots > 0
