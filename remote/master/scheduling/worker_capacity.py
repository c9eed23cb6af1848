"""The ledger's page for one worker."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from typing import NamedTuple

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
    """Rises with each grant in the cluster."""
    ends_by: float = math.inf


class WorkerCapacity:
    __slots__ = ("closed", "cpus", "evicted", "gpus", "holdings", "idle", "left_s", "lows", "pools", "spare", "spec")

    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self.cpus = CpuResource(spec)
        self.gpus = GpuResource(spec)
        """Both count what low jobs hold as free."""
        self.idle = CpuResource(spec)
        """What is left beside the low jobs too. It is below zero while some have yet to make room."""
        self.spare = CpuResource(spec)
        """What will be left once they have."""
        self.holdings: dict[str, Holding] = {}
        self.lows: dict[str, Grant] = {}
        self.evicted: set[str] = set()
        """Low jobs that have been told to make room, and are not yet gone."""
        self.closed = ""
        """Why the worker takes no jobs now, completing "The worker ..."."""
        self.left_s = math.inf
        """Until its allocation ends."""
        self.pools: list[MemoryPool] = []
        """What it may share with other workers. A copy has none."""

    def copy(self) -> WorkerCapacity:
        capacity = WorkerCapacity(self.spec)
        capacity.cpus.copy_from(self.cpus)
        capacity.idle.copy_from(self.idle)
        capacity.spare.copy_from(self.spare)
        capacity.gpus.copy_from(self.gpus)
        capacity.holdings, capacity.lows, capacity.evicted = dict(self.holdings), dict(self.lows), set(self.evicted)
        capacity.closed, capacity.left_s = self.closed, self.left_s
        return capacity

    @property
    def memory_booked(self) -> int:
        return self.spec.memory - self.idle.memory

    def neighbours(self) -> dict[str, WorkerCapacity]:
        """The other workers that draw on the same memory."""
        return {
            worker: capacity
            for pool in self.pools
            for worker, capacity in pool.capacities.items()
            if capacity is not self
        }

    def is_on(self, host: str) -> bool:
        name = self.spec.hostname.casefold()
        return host.casefold() in ("", name, name.partition(".")[0])

    def suits(self, request: ResourceRequest) -> bool:
        """Whether the request may come here, however much room there is."""
        return request.worker in ("", self.spec.id) and not self.left_s < request.time_limit_s < math.inf

    def offer(self, wanted: Resources, peers_gpus: Container[str] = ()) -> Grant | None:
        """The grant that the request would get here, whether or not the worker is open.

        A rank gets none of the GPUs that its peers have, since NCCL refuses two ranks on one GPU.
        """
        cpus = self.idle if wanted.priority == "low" else self.cpus
        if not cpus.fits(wanted) or (wanted.host and not self.is_on(wanted.host)):
            return None
        if wanted.container and not self.spec.engine:
            return None
        if wanted.memory and not all(pool.admits(wanted.memory, self) for pool in self.pools):
            return None
        gpus = self.gpus.pick(wanted, peers_gpus if wanted.has_peers else ())
        return None if gpus is None else Grant(self.spec.id, wanted.cpu, wanted.memory, gpus, wanted.priority)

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
        if job in self.evicted:
            self.evicted.remove(job)
        else:
            self.spare.give_back(grant)
        self.idle.give_back(grant)
        self.gpus.give_back(job, grant)
        for pool in self.pools:
            pool.booked -= grant.memory

    def capacity(
        self, wanted: Resources, limit: int, outsiders: bool = False, beside: dict[str, Holding] | None = None
    ) -> int:
        """How many such jobs, up to `limit`, the worker would hold if all its jobs had ended but those `beside`."""
        trial = WorkerCapacity(self.spec)
        if outsiders:
            for uuid, capacity in self.gpus.capacities.items():
                trial.gpus.capacities[uuid].load = capacity.load
        for job, holding in (beside or {}).items():
            trial.take(job, holding)
        return trial.fill(wanted, limit)

    def fill(self, wanted: Resources, limit: int) -> int:
        """On a trial copy: take up to `limit` such jobs, and say how many fitted."""
        count, gpus = 0, set[str]()
        while count < limit and (grant := self.offer(wanted, gpus)):
            gpus.update(share.uuid for share in grant.gpus)
            self.take(f"#{len(self.holdings)}", Holding(grant, "", 0))
            count += 1
        return count

    # The two layers

    def crowds(self, grant: Grant) -> bool:
        """Whether making the grant would put jobs of both layers on one GPU, or cost a low job its place."""
        gpus = [self.gpus.capacities[share.uuid] for share in grant.gpus]
        if grant.priority == "low":
            return any(gpu.shares for gpu in gpus)
        return not self.spare.fits(grant) or any(gpu.lows.keys() - self.evicted for gpu in gpus)

    def evict(self, grants: Iterable[Grant]) -> dict[str, int]:
        """Choose the low jobs that must make room for these new grants. The latest go first.

        Each comes with the GPU memory that it is to book from now on, if that has changed. Other GPUs are left to
        the worker, which knows better whether their jobs are short of memory.
        """
        chosen: dict[str, int] = {}
        for gpu in [self.gpus.capacities[share.uuid] for grant in grants for share in grant.gpus]:
            for job in gpu.blocking_jobs({job: low for job, low in gpu.lows.items() if job not in self.evicted}):
                chosen[job] = gpu.next_booking(job)
                self._evict(job)
        left = self.spare
        for job, grant in reversed(self.lows.items()) if left.is_short else ():
            helps = left.slots < 0 or (left.cpu < 0 < grant.cpu) or (left.memory < 0 < grant.memory)
            if helps and job not in self.evicted:
                chosen[job] = 0
                self._evict(job)
        return dict(sorted(chosen.items()))

    def _evict(self, job: str) -> None:
        self.evicted.add(job)
        self.spare.give_back(self.lows[job])

    def preempted_by(self, grant: Grant) -> list[str]:
        """The evicted jobs that still hold some of what the grant gives."""
        if grant.priority == "low" or not self.evicted:
            return []
        if self.idle.is_short:
            return sorted(self.evicted)
        return sorted({job for share in grant.gpus for job in self.gpus.capacities[share.uuid].lows} & self.evicted)

    def validate(self, settled: bool) -> None:
        """Recompute everything from the grants. `settled` says that `evict` has seen them all."""
        grants = {job: holding.grant for job, holding in self.holdings.items()}
        assert all(grant.worker == self.spec.id for grant in grants.values())
        assert self.lows == {job: grant for job, grant in grants.items() if grant.priority == "low"}
        assert self.evicted <= self.lows.keys()
        for left, ignored in ((self.cpus, self.lows), (self.spare, self.evicted), (self.idle, ())):
            counted = [grant for job, grant in grants.items() if job not in ignored]
            assert left.slots == self.spec.slots - len(counted)
            assert left.cpu == self.spec.cpu - sum(grant.cpu for grant in counted)
            assert left.memory == self.spec.memory - sum(grant.memory for grant in counted)
        assert not (self.spare if settled else self.cpus).is_short
        for uuid, gpu in self.gpus.capacities.items():
            shares = {job: share for job, grant in grants.items() for share in grant.gpus if share.uuid == uuid}
            assert gpu.lows == {job: shares.pop(job) for job in self.lows if job in shares}
            assert gpu.shares == shares and gpu.low_gpu <= UNIT
            assert gpu.admits_low or not settled or gpu.lows.keys() <= self.evicted
            assert gpu.gpu_booked == sum(share.gpu for share in shares.values()) <= UNIT
            assert gpu.memory_booked == sum(share.memory for share in shares.values()) <= gpu.spec.memory
        assert self.gpus.free == sum(UNIT - gpu.gpu_booked for gpu in self.gpus.capacities.values())
