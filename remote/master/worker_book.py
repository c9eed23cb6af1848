"""The ledger's page for one worker."""

from __future__ import annotations

import math
from typing import NamedTuple

from remote.master.cpu_resource import CpuResource
from remote.master.gpu_resource import GpuResource
from remote.resources import Resources
from remote.wire.records import Grant, WorkerSpec


class Holding(NamedTuple):
    grant: Grant
    program: str
    order: int
    """Rises with each grant in the cluster."""
    ends_by: float = math.inf


class WorkerBook:
    __slots__ = ("closed", "cpus", "gpus", "holdings", "spec")

    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self.cpus = CpuResource(spec)
        self.gpus = GpuResource(spec)
        self.holdings: dict[str, Holding] = {}
        self.closed = ""
        """Why the worker takes no jobs now, completing "The worker ..."."""

    def is_on(self, host: str) -> bool:
        name = self.spec.hostname.casefold()
        return host.casefold() in ("", name, name.partition(".")[0])

    def offer(self, wanted: Resources) -> Grant | None:
        """The grant that the request would get here, whether or not the worker is open."""
        if not self.cpus.fits(wanted) or (wanted.host and not self.is_on(wanted.host)):
            return None
        if wanted.container and not self.spec.engine:
            return None
        cards = self.gpus.pick(wanted)
        return None if cards is None else Grant(self.spec.id, wanted.cpu, wanted.memory, cards)

    def take(self, job: str, holding: Holding) -> None:
        self.holdings[job] = holding
        self.cpus.take(holding.grant)
        self.gpus.take(job, holding.grant)

    def give_back(self, job: str) -> None:
        grant = self.holdings.pop(job).grant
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
        count = 0
        while count < limit and (grant := trial.offer(wanted)):
            trial.take(f"#{count}", Holding(grant, "", 0))
            count += 1
        return count
