"""One worker's job slots, CPUs and memory."""

from __future__ import annotations

from remote.protocol.records import Grant, WorkerSpec
from remote.resources import Resources


class CpuResource:
    """The amounts that are free. The totals are in the worker's spec."""

    __slots__ = ("cpu", "memory", "slots")

    def __init__(self, spec: WorkerSpec) -> None:
        self.slots, self.cpu, self.memory = spec.slots, spec.cpu, spec.memory

    @property
    def is_short(self) -> bool:
        return min(self.slots, self.cpu, self.memory) < 0

    def copy_from(self, other: CpuResource) -> None:
        self.slots, self.cpu, self.memory = other.slots, other.cpu, other.memory

    def fits(self, wanted: Resources | Grant) -> bool:
        return self.slots > 0 and wanted.cpu <= self.cpu and wanted.memory <= self.memory

    def take(self, grant: Grant) -> None:
        self.slots -= 1
        self.cpu -= grant.cpu
        self.memory -= grant.memory

    def give_back(self, grant: Grant) -> None:
        self.slots += 1
        self.cpu += grant.cpu
        self.memory += grant.memory
