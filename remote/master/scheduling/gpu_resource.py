"""One worker's GPUs, and the shares of them that jobs hold. To normal and high jobs, low jobs' shares are free."""

from __future__ import annotations

from collections.abc import Container
from functools import lru_cache

from remote.protocol import gpu_memory
from remote.protocol.records import Gpu, GpuLoad, GpuShare, Grant
from remote.resources import UNIT, Resources


class GpuCapacity:
    """One GPU. `shares` and the booked amounts are those of normal and high jobs; `lows` are those of low jobs."""

    __slots__ = ("gpu_booked", "load", "lows", "memory_booked", "shares", "spec")

    def __init__(self, gpu: Gpu) -> None:
        self.spec = gpu
        self.load = GpuLoad(gpu.uuid)
        self.shares: dict[str, GpuShare] = {}
        self.lows: dict[str, GpuShare] = {}
        self.gpu_booked = 0
        self.memory_booked = 0

    @property
    def has_outsider(self) -> bool:
        """Whether outside processes hold over a tenth of the memory. Less may be a desktop, and blocks no job."""
        return self.load.outside * 10 > self.spec.memory

    @property
    def admits_low(self) -> bool:
        """Whether every job in `shares` is a high job that can share the GPU with low ones."""
        return all(share.expected for share in self.shares.values())

    @property
    def low_gpu(self) -> int:
        return sum(share.gpu for share in self.lows.values())

    def matches(self, wanted: Resources) -> bool:
        """Whether the GPU is of the wanted model. A GPU that is yet to be launched may have none, and matches."""
        return not self.spec.model or wanted.gpu_model.casefold() in self.spec.model.casefold()

    def share_for(self, wanted: Resources) -> GpuShare | None:
        """Return the share that the request would book here, or None if there is no room."""
        if self.load.silent or not self.matches(wanted):
            return None
        size, outside = self.spec.memory, self.load.outside
        if self.spec.exclusive:
            return self._sole_share(wanted)
        gpu = min(max(wanted.gpu, wanted.gpu_memory * UNIT // size, 1), UNIT)
        if wanted.priority == "low":
            return self._low_share(wanted, gpu)
        if wanted.gpu_memory > size - outside - self.memory_booked:
            return None
        expected = gpu_memory.booking(wanted, size) if wanted.priority == "high" and not wanted.container else 0
        if wanted.gpu >= UNIT:
            return None if self.shares or self.has_outsider else GpuShare(self.spec.uuid, UNIT, size, expected)
        memory = max(wanted.gpu_memory, wanted.gpu * size // UNIT)
        room = size - self.memory_booked - (outside if self.has_outsider else 0)
        fits = memory <= room and gpu <= UNIT - self.gpu_booked
        return GpuShare(self.spec.uuid, gpu, memory, expected) if fits else None

    def _sole_share(self, wanted: Resources) -> GpuShare | None:
        """Book all of a GPU in exclusive mode, even for a small request: the driver refuses a second process."""
        taken = self.shares or self.has_outsider or (self.lows and wanted.priority == "low")
        fits = wanted.gpu_memory <= self.spec.memory - self.load.outside
        return GpuShare(self.spec.uuid, UNIT, self.spec.memory) if fits and not taken else None

    def _low_share(self, wanted: Resources, gpu: int) -> GpuShare | None:
        throttled = gpu_memory.can_be_throttled(wanted)
        if not self.admits_low or (self.shares and not throttled) or (wanted.gpu >= UNIT and self.has_outsider):
            return None
        if gpu + self.low_gpu > UNIT:
            return None
        memory = gpu_memory.booking(wanted, self.spec.memory)
        room = self.room_beside(self.lows) - (0 if self.has_outsider or not wanted.gpu_memory else self.load.outside)
        return GpuShare(self.spec.uuid, gpu, memory, memory if throttled else 0) if memory <= room else None

    def room_beside(self, lows: dict[str, GpuShare]) -> int:
        """Return the bytes that would be free with only these low jobs here. The result is negative if too many."""
        held, size = dict(self.load.held), self.spec.memory
        taken = sum(gpu_memory.claim(share, held.get(job, 0), size) for job, share in self.shares.items())
        taken += sum(max(share.memory, held.get(job, 0)) for job, share in lows.items())
        if not held and self.shares and lows == self.lows:  # The driver gives only the total, not each job's bytes.
            taken = max(taken, (self.load.used or 0) - self.load.outside)
        return size - taken - (self.load.outside if self.has_outsider else 0)

    def blocking_jobs(self, staying: dict[str, GpuShare]) -> list[str]:
        """Return the low jobs among `staying` that the GPU's other jobs have no room for. The latest go first."""
        if not self.shares:
            return []
        kept = {job: share for job, share in staying.items() if share.expected and self.admits_low}
        while kept and self.room_beside(kept) < 0:
            kept.popitem()
        return [job for job in staying if job not in kept]

    def next_booking(self, job: str) -> int:
        """Return the bytes that a preempted low job must book from now on, or 0 if it kept to its booking."""
        held = dict(self.load.held).get(job, 0)
        outgrown = self.admits_low and held > self.lows[job].memory
        return gpu_memory.next_booking(held, self.spec.memory) if outgrown else 0


class GpuResource:
    __slots__ = ("by_uuid", "free")

    def __init__(self, gpus: tuple[Gpu, ...]) -> None:
        self.by_uuid = {gpu.uuid: GpuCapacity(gpu) for gpu in gpus}
        self.free = len(self.by_uuid) * UNIT

    def copy_from(self, other: GpuResource) -> None:
        self.free = other.free
        for gpu, source in zip(self.by_uuid.values(), other.by_uuid.values(), strict=True):
            gpu.load, gpu.shares, gpu.lows = source.load, dict(source.shares), dict(source.lows)
            gpu.gpu_booked, gpu.memory_booked = source.gpu_booked, source.memory_booked

    def pick(self, wanted: Resources, avoid: Container[str] = ()) -> tuple[GpuShare, ...] | None:
        """Choose GPUs: the fullest that has room and then the smallest, so that whole and big ones stay free.

        A GPU on which a low job would meet a normal or high one comes last.
        """
        if not wanted.wants_gpu:
            return ()
        count = max(wanted.gpu // UNIT, 1)
        gpus = sorted(self.by_uuid.values(), key=_order_for_low if wanted.priority == "low" else _order)
        offers = [gpu.share_for(wanted) for gpu in gpus if gpu.spec.uuid not in avoid]
        shares = [share for share in offers if share]
        return tuple(shares[:count]) if len(shares) >= count else None

    def room_when_idle(self, wanted: Resources, limit: int, outsiders: bool) -> int:
        """Return how many such jobs, up to `limit`, would find GPUs if no job held any."""
        kinds = [
            (gpu.spec.model, gpu.spec.memory, gpu.spec.exclusive, gpu.load.outside if outsiders else 0)
            for gpu in self.by_uuid.values()
            if not (outsiders and gpu.load.silent)
        ]
        return _room_on(tuple(kinds), wanted, limit) if kinds else 0

    def take(self, job: str, grant: Grant) -> None:
        for share in grant.gpus:
            gpu = self.by_uuid[share.uuid]
            if grant.priority == "low":
                gpu.lows[job] = share
            else:
                gpu.shares[job] = share
                self._count(gpu, share, 1)

    def give_back(self, job: str, grant: Grant) -> None:
        for share in grant.gpus:
            gpu = self.by_uuid[share.uuid]
            if grant.priority == "low":
                del gpu.lows[job]
            else:
                self._count(gpu, gpu.shares.pop(job), -1)

    def _count(self, gpu: GpuCapacity, share: GpuShare, sign: int) -> None:
        gpu.gpu_booked += sign * share.gpu
        gpu.memory_booked += sign * share.memory
        self.free -= sign * share.gpu


@lru_cache(maxsize=1024)
def _room_on(kinds: tuple[tuple[str, int, bool, int], ...], wanted: Resources, limit: int) -> int:
    """Book jobs on idle GPUs until they are full. Workers that have like GPUs share the result."""
    trial = GpuResource(tuple(Gpu(index, str(index), *kind[:3]) for index, kind in enumerate(kinds)))
    for gpu, (*_, outside) in zip(trial.by_uuid.values(), kinds, strict=True):
        gpu.load = GpuLoad(gpu.spec.uuid, outside)
    count, used = 0, set[str]()
    while count < limit and (shares := trial.pick(wanted, used if wanted.has_peers else ())):
        used.update(share.uuid for share in shares)
        trial.take(f"#{count}", Grant("", gpus=shares, priority=wanted.priority))
        count += 1
    return count


def _order(gpu: GpuCapacity) -> tuple[int, ...]:
    return bool(gpu.lows) and not gpu.shares, -gpu.gpu_booked, gpu.spec.memory, gpu.spec.index


def _order_for_low(gpu: GpuCapacity) -> tuple[int, ...]:
    return bool(gpu.shares), -gpu.low_gpu, gpu.spec.memory, gpu.spec.index
