"""Decides which values a worker keeps, and which of them go to its disk. It does no I/O and reads no clock.

A value is *unclaimed* from the moment when a job stores it until its owner has heard of it. The reply that tells the
owner can be lost, so an unclaimed value outlives that job only by a timeout.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Container, Iterable
from dataclasses import dataclass

from remote.protocol.records import HeldValues


@dataclass(slots=True, eq=False)
class ValueEntry:
    id: str
    user: str
    client: str
    size: int
    job: str
    """The job that stored the value, for as long as the value is unclaimed."""
    on_disk: bool = False
    orphaned_s: float = 0.0


class ValueLedger:
    def __init__(self, budget: int = 0) -> None:
        self.budget = budget
        self.entries: dict[str, ValueEntry] = {}
        self.memory = 0
        self._in_memory: OrderedDict[str, ValueEntry] = OrderedDict()
        """The least recently used value comes first."""

    def add(self, entry: ValueEntry) -> None:
        self.entries[entry.id] = self._in_memory[entry.id] = entry
        self.memory += entry.size

    def remove(self, value_id: str) -> None:
        self._leave_memory(self.entries.pop(value_id))

    def note_used(self, value_id: str) -> None:
        if value_id in self._in_memory:
            self._in_memory.move_to_end(value_id)

    def next_to_spill(self) -> ValueEntry | None:
        return next(iter(self._in_memory.values())) if self.memory > self.budget else None

    def note_spilled(self, entry: ValueEntry) -> None:
        entry.on_disk = True
        self._leave_memory(entry)

    def _leave_memory(self, entry: ValueEntry) -> None:
        if self._in_memory.pop(entry.id, None):
            self.memory -= entry.size

    def owned_by(self, clients: Iterable[str]) -> list[str]:
        owners = set(clients)
        return [entry.id for entry in self.entries.values() if entry.client in owners]

    def orphans(self, elapsed_s: float, running_jobs: Container[str], timeout_s: float) -> list[str]:
        """Let time pass, and return the unclaimed values that no owner can hear of any more."""
        unclaimed = [entry for entry in self.entries.values() if entry.job and entry.job not in running_jobs]
        for entry in unclaimed:
            entry.orphaned_s += elapsed_s
        return [entry.id for entry in unclaimed if entry.orphaned_s > timeout_s]

    def totals(self) -> tuple[HeldValues, ...]:
        by_client: dict[str, list[ValueEntry]] = {}
        for entry in self.entries.values():
            by_client.setdefault(entry.client, []).append(entry)
        return tuple(_total(client, entries) for client, entries in by_client.items())


def _total(client: str, entries: list[ValueEntry]) -> HeldValues:
    disk = sum(entry.size for entry in entries if entry.on_disk)
    return HeldValues(client, len(entries), sum(entry.size for entry in entries) - disk, disk)
