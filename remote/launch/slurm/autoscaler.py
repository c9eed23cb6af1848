"""The decisions about one launch's Slurm allocations: when to look, to submit and to cancel. No I/O and no clock."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from remote.launch.slurm.allocation import origin
from remote.launch.slurm.commands import SlurmJobState
from remote.protocol.records import Gpu, WorkerSpec
from remote.resources import UNIT

FORGOTTEN = SlurmJobState("FORGOTTEN")
ENDINGS = {
    "BOOT_FAIL": "got a node that did not boot",
    "CANCELLED": "was cancelled",
    "COMPLETED": "has ended",
    "DEADLINE": "missed its deadline",
    "FAILED": "failed",
    "NODE_FAIL": "lost its node",
    "OUT_OF_MEMORY": "ran out of memory",
    "PREEMPTED": "was preempted",
    "TIMEOUT": "reached its time limit",
    FORGOTTEN.state: "has ended",
}
"""Slurm's final states, each completing "The job ..."."""
START_S = 600.0
"""How long a running allocation may take to become a worker."""
TRIES = 3
"""After this many rounds in a row in which workers failed to start, no more are added."""
_FIRST_LOOK_S, _RAREST_LOOK_S = 1.0, 60.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 10.0, 600.0
_AT_ONCE = 10
_PLENTY = 1 << 44
ANY_SHAPE = WorkerSpec(
    "launchable",
    hostname="",
    cpu=4096 * UNIT,
    memory=_PLENTY,
    slots=4096,
    gpus=tuple(Gpu(index, f"launchable-{index}", "", _PLENTY) for index in range(16)),
    engine="any",
)
"""Only Slurm knows what its arguments come to, so until a first worker has joined, it might fit any request."""


@dataclass
class TrackedAllocation:
    """One allocation."""

    job: str
    added: bool
    """It was submitted for waiting requests, not at the start."""
    standing: SlurmJobState = SlurmJobState("PENDING")  # noqa: RUF009 - immutable
    running_since: float = math.inf
    joined: bool = False
    present: bool = False
    dismissed: bool = False
    """We cancelled it while it was pending."""


class ScalingPlan(NamedTuple):
    submit: int
    unwanted: list[str]
    """To cancel, unless they have started by now."""
    stuck: list[str]


class Autoscaler:
    """`most` is 0 for a fleet that does not grow. Pending allocations are kept for `idle_s` after demand has gone."""

    def __init__(self, most: int, idle_s: float) -> None:
        self.members: dict[str, TrackedAllocation] = {}
        self._most, self._idle_s = most, idle_s
        self._shape, self._lasts_s = ANY_SHAPE, math.inf
        self._look_at, self._look_gap_s = 0.0, _FIRST_LOOK_S
        self._failed_rounds = self._setbacks = 0
        self._paused_until = self._wanted_at = 0.0

    @property
    def grows(self) -> bool:
        return bool(self._most) and self._failed_rounds < TRIES

    @property
    def coming(self) -> list[TrackedAllocation]:
        return [member for member in self.members.values() if not (member.joined or member.dismissed)]

    def submitted(self, job: str, added: bool, now: float) -> None:
        self.members[job] = TrackedAllocation(job, added)
        self._look_soon(now)

    def rejected(self, now: float) -> None:
        """A limit or an absent slurmctld may pass, so this only makes us wait."""
        self._paused_until = now + min(_FIRST_PAUSE_S * 2 ** min(self._setbacks, 10), _LONGEST_PAUSE_S)
        self._setbacks += 1

    def failed_to_start(self, now: float) -> None:
        if now >= self._paused_until:  # those that were submitted together fail together
            self._failed_rounds += 1
            self.rejected(now)

    def saw_workers(self, workers: Iterable[WorkerSpec], now: float, wall: float) -> dict[str, WorkerSpec]:
        """Gives those that have just joined, by job."""
        by_origin, joined = {worker.origin: worker for worker in workers}, {}
        for member in self.members.values():
            worker = by_origin.get(origin(member.job))
            if worker and not member.joined:
                joined[member.job] = worker
                self._shape, self._lasts_s = worker, worker.ends_at - wall if worker.ends_at else math.inf
                self._failed_rounds = self._setbacks = 0
                self._paused_until = now
            elif member.present and not worker:
                self._look_soon(now)
            member.joined, member.present = member.joined or bool(worker), bool(worker)
        return joined

    def take_look(self, now: float) -> bool:
        """Whether to ask Slurm now. It is never asked about what the master can tell, and ever less while we wait."""
        if now < self._look_at or all(member.present for member in self.members.values()):
            return False
        self._look_gap_s = min(1.5 * self._look_gap_s, _RAREST_LOOK_S)
        self._look_at = now + self._look_gap_s
        return True

    def saw_queue(self, standings: Mapping[str, SlurmJobState], now: float) -> list[TrackedAllocation]:
        """Gives those that have ended, and forgets them."""
        for member in self.members.values():
            member.standing = standings.get(member.job, FORGOTTEN)
            if member.standing.state == "RUNNING":
                member.running_since, member.dismissed = min(member.running_since, now), False
            else:
                member.running_since = math.inf
        ended = [one for one in self.members.values() if one.standing.state in ENDINGS]
        return [self.members.pop(member.job) for member in ended]

    def launchable(self, wall: float) -> tuple[WorkerSpec, int]:
        """The shape of the workers that may yet come, and how many."""
        count = self._room + len(self.coming)
        if self._shape is ANY_SHAPE:
            return ANY_SHAPE, min(count, 1)
        # A job that only just fits a new allocation would have us start one after another, each a moment too short.
        ends_at = wall + self._lasts_s - min(self._lasts_s / 10, 60) if self._lasts_s < math.inf else None
        return replace(self._shape, id=ANY_SHAPE.id, hostname="", ends_at=ends_at), count

    def plan(self, demand: int, now: float) -> ScalingPlan:
        """`demand` is how many of the `launchable` workers the waiting requests would use."""
        coming = self.coming
        spare = [one for one in coming[demand:] if one.added and one.standing.state == "PENDING"]
        if not spare:
            self._wanted_at = now
        unwanted = spare if now - self._wanted_at >= self._idle_s else []
        for member in unwanted:
            member.dismissed = True
        stuck = [member for member in coming if now - member.running_since >= START_S]
        for member in stuck:
            member.running_since = math.inf
        if unwanted or stuck:
            self._look_soon(now)
        pace = 0 if now < self._paused_until else _AT_ONCE if not self._failed_rounds else 1 - len(coming)
        submit = max(min(demand - len(coming), self._room, pace), 0)
        return ScalingPlan(submit, [member.job for member in unwanted], [member.job for member in stuck])

    @property
    def _room(self) -> int:
        return max(self._most - len(self.members), 0) if self.grows else 0

    def _look_soon(self, now: float) -> None:
        soon = now + _FIRST_LOOK_S
        self._look_at, self._look_gap_s = min(self._look_at, soon) if self._look_at > now else soon, _FIRST_LOOK_S
