"""The open workers with a vacant slot, kept in order so that a grant's cost does not grow with the cluster.

CPU work spreads: it goes to the worker with the most room. GPU work packs: it goes to the worker with the least room
that is enough, which keeps whole machines for big requests. What counts as room depends on the job's priority.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.resources import UNIT, Resources

_Entry = tuple[int, int, str]
_Measure = Callable[[WorkerCapacity], int]

# A measure gives a worker's room. Those for `apart` count only room in which low jobs would not meet other jobs.
_free_cpu: _Measure = attrgetter("cpus.cpu")
_free_cpu_apart: _Measure = attrgetter("spare.cpu")
_low_cpu: _Measure = attrgetter("idle.cpu")
_free_gpu: _Measure = attrgetter("gpus.free")


def _free_gpu_apart(worker: WorkerCapacity) -> int:
    return sum(UNIT - gpu.gpu_booked for gpu in worker.gpus.by_uuid.values() if gpu.lows.keys() <= worker.preempted)


def _low_gpu(worker: WorkerCapacity) -> int:
    return sum(UNIT - gpu.low_gpu for gpu in worker.gpus.by_uuid.values() if gpu.admits_low)


def _low_gpu_apart(worker: WorkerCapacity) -> int:
    return sum(UNIT - gpu.low_gpu for gpu in worker.gpus.by_uuid.values() if not gpu.shares)


def _measure_for(wanted: Resources, apart: bool) -> _Measure:
    if wanted.priority == "low":
        return (_low_gpu_apart if apart else _low_gpu) if wanted.wants_gpu else _low_cpu
    if wanted.wants_gpu:
        return _free_gpu_apart if apart else _free_gpu
    return _free_cpu_apart if apart else _free_cpu


class _Order:
    def __init__(self, measure: _Measure, packs: bool, workers: Iterable[WorkerCapacity]) -> None:
        self.measure, self.packs = measure, packs
        self._entry_of = {worker.spec.id: self._entry(worker) for worker in workers}
        self.entries = sorted(self._entry_of.values())

    def _entry(self, worker: WorkerCapacity) -> _Entry:
        room = self.measure(worker)
        if self.packs:
            return room, -worker.cpus.cpu, worker.spec.id
        return -room, len(worker.holdings), worker.spec.id

    def add(self, worker: WorkerCapacity) -> None:
        self._entry_of[worker.spec.id] = entry = self._entry(worker)
        insort(self.entries, entry)

    def remove(self, worker_id: str) -> None:
        del self.entries[bisect_left(self.entries, self._entry_of.pop(worker_id))]


class Ranking:
    def __init__(self) -> None:
        self._workers: dict[str, WorkerCapacity] = {}
        self._orders: dict[_Measure, _Order] = {}
        """Each order is built when first needed, so a cluster pays only for the kinds of job that it runs."""

    def update(self, worker: WorkerCapacity) -> None:
        self.remove(worker.spec.id)
        if _is_open(worker):
            self._workers[worker.spec.id] = worker
            for order in self._orders.values():
                order.add(worker)

    def remove(self, worker_id: str) -> None:
        if self._workers.pop(worker_id, None):
            for order in self._orders.values():
                order.remove(worker_id)

    def candidates(self, wanted: Resources, apart: bool = False) -> Iterator[WorkerCapacity]:
        """Yield the workers that may have room, best first. The caller must stop iterating before any update."""
        measure = _measure_for(wanted, apart)
        if measure not in self._orders:
            self._orders[measure] = _Order(measure, wanted.wants_gpu, self._workers.values())
        entries = self._orders[measure].entries
        if wanted.wants_gpu:
            positions = range(bisect_left(entries, (max(wanted.gpu, 1),)), len(entries))
        else:
            positions = range(bisect_left(entries, (1 - wanted.cpu,)))
        return (self._workers[entries[position][2]] for position in positions)

    def matches(self, workers: Iterable[WorkerCapacity]) -> bool:
        """Whether the ranking equals one that is built afresh from these workers."""
        fresh = {worker.spec.id: worker for worker in workers if _is_open(worker)}
        orders = self._orders.values()
        in_order = all(order.entries == _Order(order.measure, order.packs, fresh.values()).entries for order in orders)
        return fresh == self._workers and in_order


def _is_open(worker: WorkerCapacity) -> bool:
    return not worker.closed and worker.cpus.slots > 0
