"""Workers as listings show them, and the sums of what they have."""

from collections.abc import Iterator, Sequence

from remote.master.scheduling import memory_pool
from remote.master.scheduling.gpu_resource import GpuCapacity
from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.master.state.members import WorkerEntry
from remote.protocol.records import HeldValues, MemoryLimit, WorkerSpec
from remote.protocol.status import GpuView, Total, ValuesView, WorkerView
from remote.resources import UNIT, as_number

_NO_VALUES = ValuesView()
_LARGEST_SUM = 1 << 62
"""Whatever the workers report, the sum must fit in a message."""


class Sum:
    """The total, free and booked amounts of one resource."""

    __slots__ = ("booked", "free", "total")

    def __init__(self) -> None:
        self.total = self.free = self.booked = 0

    def add(self, total: int, free: int, booked: int) -> None:
        self.total += total
        self.free += free
        self.booked += booked

    def in_units(self) -> Total:
        return _in_units(self.total, self.free, self.booked)


class WorkerViewMaker:
    """Makes workers' views, and sums up the figures that it has shown in them, so that the two always agree."""

    def __init__(self) -> None:
        self.cpu, self.gpu, self.memory = Sum(), Sum(), Sum()
        self.custom: dict[str, Sum] = {}
        self._by_memory: dict[MemoryLimit | str, list[tuple[WorkerSpec, int, bool]]] = {}
        """Workers that may share memory, each with its unbooked bytes and whether it takes jobs."""

    def view(self, worker: WorkerEntry, capacity: WorkerCapacity) -> WorkerView:
        spec, load, unbooked, is_open = worker.spec, worker.load, capacity.cpus, not capacity.closed
        cpu = spec.cpu, unbooked.cpu if is_open else 0, spec.cpu - unbooked.cpu
        self.cpu.add(*cpu)
        memory, free_memory = memory_pool.totals_alone(spec, unbooked.memory)
        outermost = spec.memory_limits[0] if spec.memory_limits else spec.id
        self._by_memory.setdefault(outermost, []).append((spec, unbooked.memory, is_open))
        state = "draining" if worker.draining else "ready" if is_open else "unavailable"
        free_slots = max(capacity.idle.slots, 0)
        return WorkerView(
            id=spec.id,
            hostname=spec.hostname,
            pid=spec.pid,
            state=state if worker.peer else "away",
            reason=capacity.closed,
            ip=spec.ip,
            port=spec.port,
            version=spec.version,
            python=spec.python,
            cpu=_in_units(*cpu),
            gpu=self._add_gpus(capacity) if spec.gpus else Total(0, 0),
            memory=Total(memory, free_memory if is_open else 0, spec.memory - unbooked.memory),
            slots=Total(spec.slots, free_slots if is_open else 0, spec.slots - free_slots),
            cpu_percent=load.cpu_percent,
            memory_used=load.memory_used,
            gpus=[_gpu_view(gpu, capacity) for gpu in capacity.gpus.by_uuid.values()],
            origin=spec.origin,
            ends_at=spec.ends_at,
            unfetched_jobs=load.unfetched_jobs,
            unfetched_bytes=load.unfetched_bytes,
            machine_cpus=load.machine_cpus,
            machine_memory=load.machine_memory,
            resources=self._add_custom(capacity) if spec.custom else {},
            values=values_view(load.values),
        )

    def sum_up_memory(self) -> Iterator[int]:
        """Fill in `memory`, once all the views are made. Yields the number of workers that each part has covered."""
        for sharing in self._by_memory.values():
            if len(sharing) == 1:
                ((spec, unbooked, is_open),) = sharing
                total, free = memory_pool.totals_alone(spec, unbooked)
                self.memory.add(total, free if is_open else 0, spec.memory - unbooked)
            else:
                total = memory_pool.totals((spec, unbooked) for spec, unbooked, _ in sharing)[0]
                free = memory_pool.totals((spec, unbooked) for spec, unbooked, is_open in sharing if is_open)[1]
                self.memory.add(total, free, sum(spec.memory - unbooked for spec, unbooked, _ in sharing))
            yield len(sharing)

    def _add_gpus(self, capacity: WorkerCapacity) -> Total:
        gpus = capacity.gpus.by_uuid.values()
        free = 0 if capacity.closed else sum(UNIT - gpu.gpu_booked for gpu in gpus if not gpu.load.silent)
        amounts = len(gpus) * UNIT, free, len(gpus) * UNIT - capacity.gpus.free
        self.gpu.add(*amounts)
        return _in_units(*amounts)

    def _add_custom(self, capacity: WorkerCapacity) -> dict[str, Total]:
        totals = {}
        for name, offered in sorted(dict(capacity.spec.custom).items()):
            unbooked = capacity.cpus.custom[name]
            amounts = offered, 0 if capacity.closed else unbooked, offered - unbooked
            self.custom.setdefault(name, Sum()).add(*amounts)
            totals[name] = _in_units(*amounts)
        return totals


def values_view(held: Sequence[HeldValues]) -> ValuesView:
    if not held:
        return _NO_VALUES
    sums = sum(each.count for each in held), sum(each.memory for each in held), sum(each.disk for each in held)
    return ValuesView(*(min(amount, _LARGEST_SUM) for amount in sums))


def _in_units(total: int, free: int, booked: int) -> Total:
    return Total(as_number(total), as_number(free), as_number(booked))


def _gpu_view(gpu: GpuCapacity, capacity: WorkerCapacity) -> GpuView:
    return GpuView(
        index=gpu.spec.index,
        uuid=gpu.spec.uuid,
        model=gpu.spec.model,
        memory=gpu.spec.memory,
        booked=as_number(gpu.gpu_booked),
        memory_booked=gpu.memory_booked,
        memory_outside=gpu.load.outside,
        memory_used=gpu.load.used,
        utilisation=gpu.load.utilisation,
        temperature=gpu.load.temperature,
        jobs=[*gpu.shares, *gpu.lows],
        high=[job for job in gpu.shares if capacity.holdings[job].grant.priority == "high"],
        low=list(gpu.lows),
        throttle=gpu.load.throttle if gpu.shares and gpu.lows else None,
        lost=gpu.load.silent,
    )
