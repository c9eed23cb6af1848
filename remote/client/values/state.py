"""The owner's state machine: where each value's copies are, and what a loss means. It does no I/O and reads no clock.

A value's *key* never changes, while its *id* names one computation of it. A lost value may be computed again only
until somebody has read it, since the second result may differ from the first.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from remote.protocol.records import WorkerSpec


class ClaimCopy(NamedTuple):
    worker: WorkerSpec
    id: str


class ReleaseCopy(NamedTuple):
    worker: WorkerSpec
    id: str


class Recompute(NamedTuple):
    key: str


ValueAction = ClaimCopy | ReleaseCopy | Recompute


@dataclass(slots=True, eq=False)
class OwnedValue:
    key: str
    title: str
    id: str = ""
    """Empty while the value is being computed again."""
    size: int = 0
    holders: dict[str, WorkerSpec] = field(default_factory=dict)
    is_here: bool = False
    """The owner has a copy of its own."""
    last_fetcher: WorkerSpec | None = None
    """The worker that began to fetch the value last, and so the one that nobody reads it from yet."""
    may_recompute: bool = False
    loss: str = ""
    """What happened to the last copy, while there is none."""
    error: str = ""


class ValueState:
    def __init__(self) -> None:
        self.values: dict[str, OwnedValue] = {}
        self.on_worker: dict[str, dict[str, OwnedValue]] = {}
        """For each worker that has copies, their values by id."""
        self.leaving: set[str] = set()
        """The workers that have asked for their copies to be moved."""
        self._actions: list[ValueAction] = []

    def take(self) -> list[ValueAction]:
        actions, self._actions = self._actions, []
        return actions

    def add(self, key: str, title: str) -> None:
        """`computed` must follow."""
        self.values[key] = OwnedValue(key, title)

    def computed(self, key: str, value_id: str, size: int, worker: WorkerSpec | None, may_recompute: bool) -> bool:
        """The value is on `worker`, or else here. Say whether it is still wanted."""
        value = self.values.get(key)
        if value:
            value.id, value.size, value.is_here, value.may_recompute = value_id, size, worker is None, may_recompute
        if worker:
            self.copied(key, value_id, worker)
        return value is not None

    def not_computed(self, key: str, why: str) -> None:
        if value := self.values.get(key):
            value.error = f"{value.title} was lost with {value.loss}, and computing it again failed: {why}"

    def copied(self, key: str, value_id: str, worker: WorkerSpec) -> None:
        value = self.current(key, value_id)
        if value is None:
            self._actions.append(ReleaseCopy(worker, value_id))
            return
        value.holders[worker.id], value.error = worker, ""  # A copy can be reported after the original's loss.
        self.on_worker.setdefault(worker.id, {})[value_id] = value
        self._actions.append(ClaimCopy(worker, value_id))

    def begin_fetch(self, key: str, value_id: str, worker: WorkerSpec) -> WorkerSpec | None:
        """Return the worker that this one should read from. Fetchers form a chain, so each sends one copy."""
        value = self.current(key, value_id)
        if value is None:
            return None
        source, value.last_fetcher = value.last_fetcher, worker
        return None if source and source.id == worker.id else source

    def copied_here(self, key: str, value_id: str) -> bool:
        if value := self.current(key, value_id):
            value.is_here, value.error = True, ""
        return value is not None

    def read(self, key: str, value_id: str) -> bool:
        """Somebody has a copy in hand. Say whether they may use it, which makes it the value for good."""
        if value := self.current(key, value_id):
            value.may_recompute = False
        return value is not None

    def free(self, key: str) -> None:
        value = self.values.pop(key)
        for worker in list(value.holders):
            self._actions.append(ReleaseCopy(self._drop_copy(value, worker), value.id))

    def vacate(self, key: str, worker: str) -> bool:
        """Give up the copy on a leaving worker if the value is safe elsewhere. Say whether the copy is gone."""
        value = self.values.get(key)
        if value is None or worker not in value.holders:
            return True
        if not (value.is_here or value.holders.keys() - self.leaving - {worker}):
            return False
        self._actions.append(ReleaseCopy(self._drop_copy(value, worker), value.id))
        return True

    def lose(self, worker: str, value_ids: Iterable[str] | None = None) -> None:
        """These copies are gone or, without `value_ids`, all those on the worker.

        They are released all the same, since a worker that was only cut off returns with them.
        """
        there = self.on_worker.get(worker, {})
        for value in filter(None, map(there.get, list(there if value_ids is None else value_ids))):
            spec = self._drop_copy(value, worker)
            self._actions.append(ReleaseCopy(spec, value.id))
            if value.holders or value.is_here:
                continue
            value.loss = f"worker {spec.id} on {spec.hostname}"
            if value.may_recompute:
                value.id, value.may_recompute = "", False
                self._actions.append(Recompute(value.key))
            else:
                value.error = (
                    f"{value.title} was lost with {value.loss}. "
                    "Only a function's result is computed again, if it has retries left and nobody has read it"
                )

    def current(self, key: str, value_id: str) -> OwnedValue | None:
        value = self.values.get(key)
        return value if value and value.id == value_id else None

    def _drop_copy(self, value: OwnedValue, worker: str) -> WorkerSpec:
        del self.on_worker[worker][value.id]
        if not self.on_worker[worker]:
            del self.on_worker[worker]
        if value.last_fetcher and value.last_fetcher.id == worker:
            value.last_fetcher = None
        return value.holders.pop(worker)
