"""The ledger's page for one worker."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from remote.master.cpu_resource import CpuResource
from remote.master.gpu_resource import GpuResource
from remote.master.queue import Request
from remote.resources import Resources
from remote.wire.records import Grant, WorkerSpec


class Holding(NamedTuple):
    grant: Grant
    program: str
    order: int
    """Rises with each grant in the cluster."""
    ends_by: float = math.inf


class WorkerBook:
    __slots__ = ("closed", "cpus", "evicted", "gpus", "holdings", "left_s", "lows", "spec")

    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self.cpus = CpuResource(spec)
        self.gpus = GpuResource(spec)
        """Both count what low jobs hold as free."""
        self.holdings: dict[str, Holding] = {}
        self.lows: dict[str, Grant] = {}
        self.evicted: set[str] = set()
        """Low jobs that have been told to make room, and are not yet gone."""
        self.closed = ""
        """Why the worker takes no jobs now, completing "The worker ..."."""
        self.left_s = math.inf
        """Until its allocation ends."""

    def is_on(self, host: str) -> bool:
        name = self.spec.hostname.casefold()
        return host.casefold() in ("", name, name.partition(".")[0])

    def suits(self, request: Request) -> bool:
        """Whether the request may come here, however much room there is."""
        return request.worker in ("", self.spec.id) and not self.left_s < request.time_limit_s < math.inf

    def offer(self, wanted: Resources) -> Grant | None:
        """The grant that the request would get here, whether or not the worker is open."""
        cpus = self.idle(self.lows.values()) if wanted.priority == "low" else self.cpus
        if not cpus.fits(wanted) or (wanted.host and not self.is_on(wanted.host)):
            return None
        if wanted.container and not self.spec.engine:
            return None
        cards = self.gpus.pick(wanted)
        return None if cards is None else Grant(self.spec.id, wanted.cpu, wanted.memory, cards, wanted.priority)

    def take(self, job: str, holding: Holding) -> None:
        self.holdings[job] = holding
        if holding.grant.priority == "low":
            self.lows[job] = holding.grant
        else:
            self.cpus.take(holding.grant)
        self.gpus.take(job, holding.grant)

    def give_back(self, job: str) -> None:
        grant = self.holdings.pop(job).grant
        if self.lows.pop(job, None):
            self.evicted.discard(job)
        else:
            self.cpus.give_back(grant)
        self.gpus.give_back(job, grant)

    def capacity(
        self, wanted: Resources, limit: int, outsiders: bool = False, beside: dict[str, Holding] | None = None
    ) -> int:
        """How many such jobs, up to `limit`, the worker would hold if all its jobs had ended but those `beside`."""
        trial = WorkerBook(self.spec)
        if outsiders:
            for uuid, book in self.gpus.books.items():
                trial.gpus.books[uuid].load = book.load
        for job, holding in (beside or {}).items():
            trial.take(job, holding)
        return trial.fill(wanted, limit)

    def fill(self, wanted: Resources, limit: int) -> int:
        """On a trial copy: take up to `limit` such jobs, and say how many fitted."""
        count = 0
        while count < limit and (grant := self.offer(wanted)):
            self.take(f"#{len(self.holdings)}", Holding(grant, "", 0))
            count += 1
        return count

    # The two layers

    def idle(self, lows: Iterable[Grant]) -> CpuResource:
        """What is left beside these low jobs. It is below zero while some have yet to make room."""
        left = self.cpus.copy()
        for grant in lows:
            left.take(grant)
        return left

    def crowds(self, grant: Grant) -> bool:
        """Whether making the grant would put jobs of both layers on one card, or cost a low job its place."""
        pages = [self.gpus.books[share.uuid] for share in grant.cards]
        if grant.priority == "low":
            return any(page.shares for page in pages)
        staying = [low for job, low in self.lows.items() if job not in self.evicted]
        return self.idle([*staying, grant]).is_short or any(page.lows.keys() - self.evicted for page in pages)

    def evict(self) -> list[str]:
        """Choose the low jobs that must make room for the grants that have been made. The latest go first."""
        before = set(self.evicted)
        for page in self.gpus.books.values():
            self.evicted.update(
                page.in_the_way({job: low for job, low in page.lows.items() if job not in self.evicted})
            )
        staying = {job: grant for job, grant in self.lows.items() if job not in self.evicted}
        left = self.idle(staying.values())
        for job, grant in reversed(staying.items()):
            if left.slots < 0 or (left.cpu < 0 < grant.cpu) or (left.memory < 0 < grant.memory):
                left.give_back(grant)
                self.evicted.add(job)
        return sorted(self.evicted - before)

    def displaced_by(self, grant: Grant) -> list[str]:
        """The evicted jobs that still hold some of what the grant gives."""
        if grant.priority == "low" or not self.evicted:
            return []
        if self.idle(self.lows.values()).is_short:
            return sorted(self.evicted)
        return sorted({job for share in grant.cards for job in self.gpus.books[share.uuid].lows} & self.evicted)
