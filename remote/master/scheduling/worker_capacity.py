"""What one worker has, which jobs hold it, and which low jobs a new grant preempts."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from remote.master.scheduling.cpu_resource import CpuResource
from remote.master.scheduling.gpu_resource import GpuResource
from remote.master.scheduling.memory_pool import MemoryPool
from remote.master.scheduling.queue import ResourceRequest
from remote.protocol.records import Grant, WorkerSpec
from remote.resources import UNIT, Resources


class Holding(NamedTuple):
    grant: Grant
    program: str
    order: int
    """Numbers the cluster's grants in the order in which they were made."""
    ends_by: float = math.inf


def is_on(worker: WorkerSpec, host: str) -> bool:
    name = worker.hostname.casefold()
    return host.casefold() in ("", name, name.partition(".")[0])


class WorkerCapacity:
    __slots__ = ("closed", "cpus", "gpus", "holdings", "idle", "left_s", "lows", "pools", "preempted", "spare", "spec")

    def __init__(self, spec: WorkerSpec, left_s: float = math.inf) -> None:
        self.spec = spec
        self.cpus = CpuResource(spec)
        self.gpus = GpuResource(spec.gpus)
        """`cpus` and `gpus` are what a normal or high job can get, so both count what low jobs hold as free."""
        self.idle = CpuResource(spec)
        """What no job holds, and so what a low job can get. It can be negative until preempted jobs are gone."""
        self.spare = CpuResource(spec)
        """What `idle` will be once the preempted jobs are gone."""
        self.holdings: dict[str, Holding] = {}
        self.lows: dict[str, Grant] = {}
        self.preempted: set[str] = set()
        """The low jobs that have been preempted, and are not yet gone."""
        self.closed = ""
        """Why the worker takes no jobs now, completing "The worker ..."."""
        self.left_s = left_s
        """The time until the worker's allocation ends."""
        self.pools: list[MemoryPool] = []
        """The memory that the worker may share with other workers. A copy has no pools."""

    def copy(self) -> WorkerCapacity:
        capacity = WorkerCapacity(self.spec, self.left_s)
        capacity.cpus.copy_from(self.cpus)
        capacity.idle.copy_from(self.idle)
        capacity.spare.copy_from(self.spare)
        capacity.gpus.copy_from(self.gpus)
        capacity.holdings, capacity.lows, capacity.preempted = dict(self.holdings), dict(self.lows), set(self.preempted)
        capacity.closed = self.closed
        return capacity

    @property
    def memory_booked(self) -> int:
        return self.spec.memory - self.idle.memory

    def neighbours(self) -> set[str]:
        """Return the ids of the other workers that draw on the same memory."""
        return {worker_id for pool in self.pools for worker_id in pool.workers} - {self.spec.id}

    def is_on(self, host: str) -> bool:
        return is_on(self.spec, host)

    def suits(self, request: ResourceRequest) -> bool:
        """Whether the request may use this worker and would end before the worker does, leaving room aside."""
        return request.worker in ("", self.spec.id) and not self.left_s < request.time_limit_s < math.inf

    def offer(self, wanted: Resources, peers_gpus: Container[str] = ()) -> Grant | None:
        """Return the grant that the request would get here, whether or not the worker is open.

        A rank gets none of the GPUs that its peers have, since NCCL refuses two ranks on one GPU.
        """
        cpus = self.idle if wanted.priority == "low" else self.cpus
        if not cpus.fits(wanted) or (wanted.host and not self.is_on(wanted.host)):
            return None
        if wanted.container and not self.spec.engine:
            return None
        if wanted.memory and not all(pool.admits(wanted.memory, self.memory_booked) for pool in self.pools):
            return None
        gpus = self.gpus.pick(wanted, peers_gpus if wanted.has_peers else ())
        if gpus is None:
            return None
        return Grant(self.spec.id, wanted.cpu, wanted.memory, gpus, wanted.priority, wanted.custom)

    def take(self, job: str, holding: Holding) -> None:
        self.holdings[job] = holding
        if holding.grant.priority == "low":
            self.lows[job] = holding.grant
        else:
            self.cpus.take(holding.grant)
        self.idle.take(holding.grant)
        self.spare.take(holding.grant)
        self.gpus.take(job, holding.grant)
        for pool in self.pools:
            pool.booked += holding.grant.memory

    def give_back(self, job: str) -> None:
        grant = self.holdings.pop(job).grant
        if not self.lows.pop(job, None):
            self.cpus.give_back(grant)
        if job in self.preempted:
            self.preempted.remove(job)
        else:
            self.spare.give_back(grant)
        self.idle.give_back(grant)
        self.gpus.give_back(job, grant)
        for pool in self.pools:
            pool.booked -= grant.memory

    def rebook(self, job: str, grant: Grant) -> None:
        """Replace the grant of a job that is not preempted by one that differs only in its CPUs."""
        holding = self.holdings[job]
        self.holdings[job] = holding._replace(grant=grant)
        if job in self.lows:
            self.lows[job] = grant
        for layer in (self.idle, self.spare) if job in self.lows else (self.idle, self.spare, self.cpus):
            layer.cpu += holding.grant.cpu - grant.cpu

    def with_only(self, staying: Mapping[str, bool]) -> WorkerCapacity:
        """Return a trial copy that holds only these jobs. Those that are marked True book no CPUs in it."""
        trial = WorkerCapacity(self.spec, self.left_s)
        for job, holding in self.holdings.items():
            if job in staying:
                trial.take(job, holding._replace(grant=replace(holding.grant, cpu=0)) if staying[job] else holding)
        return trial

    def room_for(
        self, wanted: Resources, limit: int, outsiders: bool = False, beside: dict[str, Holding] | None = None
    ) -> int:
        """Return how many such jobs, up to `limit`, would fit if all the worker's jobs but those `beside` had ended."""
        if not beside:
            return self._room_when_idle(wanted, limit, outsiders)
        trial = WorkerCapacity(self.spec)
        if outsiders:  # Count what processes outside the cluster hold of the GPUs.
            for uuid, gpu in self.gpus.by_uuid.items():
                trial.gpus.by_uuid[uuid].load = gpu.load
        for job, holding in beside.items():
            trial.take(job, holding)
        return trial.fill(wanted, limit)

    def _room_when_idle(self, wanted: Resources, limit: int, outsiders: bool) -> int:
        """Every worker may be asked this for one request, so it is calculated instead of tried."""
        spec = self.spec
        if wanted.cpu > spec.cpu or wanted.memory > spec.memory or (wanted.container and not spec.engine):
            return 0
        if wanted.host and not is_on(spec, wanted.host):
            return 0
        room = min(limit, spec.slots, spec.cpu // wanted.cpu if wanted.cpu else limit)
        if wanted.memory:
            room = min(room, spec.memory // wanted.memory)
        for name, amount in wanted.custom:
            room = min(room, dict(spec.custom).get(name, 0) // amount if amount else limit)
        return self.gpus.room_when_idle(wanted, room, outsiders) if room and wanted.wants_gpu else room

    def fill(self, wanted: Resources, limit: int) -> int:
        """Book up to `limit` such jobs, and return how many fitted. This is only for a trial copy."""
        count, gpus = 0, set[str]()
        while count < limit and (grant := self.offer(wanted, gpus)):
            gpus.update(share.uuid for share in grant.gpus)
            self.take(f"#{len(self.holdings)}", Holding(grant, "", 0))
            count += 1
        return count

    # Preemption

    def crowds(self, grant: Grant) -> bool:
        """Whether making the grant would put a low job and another job on one GPU, or preempt a low job."""
        gpus = [self.gpus.by_uuid[share.uuid] for share in grant.gpus]
        if grant.priority == "low":
            return any(gpu.shares for gpu in gpus)
        return not self.spare.fits(grant) or any(gpu.lows.keys() - self.preempted for gpu in gpus)

    def preempt(self, grants: Iterable[Grant]) -> dict[str, int]:
        """Choose the low jobs that these new grants preempt, latest first.

        Each job comes with the GPU memory that it is to book from now on, or 0 for no change. Only the grants' GPUs are
        looked at, because the worker knows better whether the jobs on other GPUs are short of memory.
        """
        chosen: dict[str, int] = {}
        for share in chain.from_iterable(grant.gpus for grant in grants):
            gpu = self.gpus.by_uuid[share.uuid]
            for job in gpu.blocking_jobs({job: low for job, low in gpu.lows.items() if job not in self.preempted}):
                chosen[job] = gpu.next_booking(job)
                self.mark_preempted(job)
        left = self.spare
        # Custom resources come first, since only their holders will do, and those may free enough CPUs as well.
        for job, grant in reversed(self.lows.items()) if left.custom else ():
            if job not in self.preempted and any(left.custom[name] < 0 for name, _ in grant.custom):
                chosen[job] = 0
                self.mark_preempted(job)
        for job, grant in reversed(self.lows.items()) if left.is_short else ():
            helps = left.slots < 0 or (left.cpu < 0 < grant.cpu) or (left.memory < 0 < grant.memory)
            if helps and job not in self.preempted:
                chosen[job] = 0
                self.mark_preempted(job)
        return dict(sorted(chosen.items()))

    def mark_preempted(self, job: str) -> None:
        self.preempted.add(job)
        self.spare.give_back(self.lows[job])

    def preempted_by(self, grant: Grant) -> list[str]:
        """Return the preempted jobs that still hold some of what the grant gives."""
        if grant.priority == "low" or not self.preempted:
            return []
        if self.idle.is_short:
            return sorted(self.preempted)
        return sorted({job for share in grant.gpus for job in self.gpus.by_uuid[share.uuid].lows} & self.preempted)

    def validate(self, settled: bool) -> None:
        """Check every amount against the grants. `settled` says that `preempt` has seen all the grants."""
        grants = {job: holding.grant for job, holding in self.holdings.items()}
        assert all(grant.worker == self.spec.id for grant in grants.values())
        assert self.lows == {job: grant for job, grant in grants.items() if grant.priority == "low"}
        assert self.preempted <= self.lows.keys()
        for left, ignored in ((self.cpus, self.lows), (self.spare, self.preempted), (self.idle, ())):
            counted = [grant for job, grant in grants.items() if job not in ignored]
            assert left.slots == self.spec.slots - len(counted)
            assert left.cpu == self.spec.cpu - sum(grant.cpu for grant in counted)
            assert left.memory == self.spec.memory - sum(grant.memory for grant in counted)
            for name, offered in dict(self.spec.custom).items():
                assert left.custom[name] == offered - sum(dict(grant.custom).get(name, 0) for grant in counted)
        assert not (self.spare if settled else self.cpus).is_short
        for uuid, gpu in self.gpus.by_uuid.items():
            shares = {job: share for job, grant in grants.items() for share in grant.gpus if share.uuid == uuid}
            assert gpu.lows == {job: shares.pop(job) for job in self.lows if job in shares}
            assert gpu.shares == shares and gpu.low_gpu <= UNIT
            assert gpu.admits_low or not settled or gpu.lows.keys() <= self.preempted
            assert gpu.gpu_booked == sum(share.gpu for share in shares.values()) <= UNIT
            assert gpu.memory_booked == sum(share.memory for share in shares.values()) <= gpu.spec.memory
        assert self.gpus.free == sum(UNIT - gpu.gpu_booked for gpu in self.gpus.by_uuid.values())
