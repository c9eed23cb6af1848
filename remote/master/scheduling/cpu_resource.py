"""One worker's job slots, CPUs, memory and custom resources."""

from __future__ import annotations

from remote.protocol.records import Grant, WorkerSpec
from remote.resources import Custom, Resources


class CpuResource:
    """The amounts that are free. The totals are in the worker's spec."""

    __slots__ = ("cpu", "custom", "memory", "slots")

    def __init__(self, spec: WorkerSpec) -> None:
        self.slots, self.cpu, self.memory = spec.slots, spec.cpu, spec.memory
        self.custom = dict(spec.custom) if spec.custom else {}

    @property
    def is_short(self) -> bool:
        return min(self.slots, self.cpu, self.memory, *self.custom.values()) < 0

    def copy_from(self, other: CpuResource) -> None:
        self.slots, self.cpu, self.memory = other.slots, other.cpu, other.memory
        self.custom = other.custom.copy()

    def fits(self, wanted: Resources | Grant) -> bool:
        if wanted.custom and self.lacking(wanted.custom):
            return False
        return self.slots > 0 and wanted.cpu <= self.cpu and wanted.memory <= self.memory

    def lacking(self, wanted: Custom, count: int = 1) -> list[str]:
        """Return the custom resources of which too little is free for `count` such jobs."""
        return [name for name, amount in wanted if self.custom.get(name, 0) < amount * count]

    def take(self, grant: Grant) -> None:
        self.slots -= 1
        self.cpu -= grant.cpu
        self.memory -= grant.memory
        if grant.custom:
            self._add_custom(grant.custom, -1)

    def give_back(self, grant: Grant) -> None:
        self.slots += 1
        self.cpu += grant.cpu
        self.memory += grant.memory
        if grant.custom:
            self._add_custom(grant.custom, 1)

    def _add_custom(self, amounts: Custom, sign: int) -> None:
        for name, amount in amounts:
            self.custom[name] += sign * amount
