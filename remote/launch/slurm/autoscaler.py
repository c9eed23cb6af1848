"""Decides when a launch polls Slurm, submits allocations and cancels them. It does no I/O and reads no clock."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from remote.launch.slurm.allocation import origin
from remote.launch.slurm.commands import SlurmJobState
from remote.protocol.records import Gpu, WorkerSpec
from remote.resources import UNIT, Custom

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
START_TIMEOUT_S = 600.0
"""How long a running allocation may take to become a worker."""
TRIES = 3
"""After this many rounds in a row in which workers failed to start, no more are added."""
_FIRST_POLL_S, _LONGEST_POLL_S = 1.0, 60.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 10.0, 600.0
_SUBMITS_AT_ONCE = 10
_AMPLE_BYTES = 1 << 44
ANY_SHAPE = WorkerSpec(
    "launchable",
    hostname="",
    cpu=4096 * UNIT,
    memory=_AMPLE_BYTES,
    slots=4096,
    gpus=tuple(Gpu(index, f"launchable-{index}", "", _AMPLE_BYTES) for index in range(16)),
    engine="any",
)
"""Stands for a worker that fits any request. What sbatch's arguments amount to is known only once a worker joins."""


@dataclass
class TrackedAllocation:
    job: str
    added: bool
    """Whether it was submitted for waiting requests, rather than at the launch's start."""
    status: SlurmJobState = SlurmJobState("PENDING")  # noqa: RUF009 - immutable
    running_since: float = math.inf
    joined: bool = False
    present: bool = False
    """Whether its worker is in the cluster now. `joined` stays true after the worker has left."""
    dismissed: bool = False
    """Whether the launcher cancelled it while it was pending."""


class ScalingPlan(NamedTuple):
    submit: int
    unwanted: list[str]
    """Pending jobs to cancel, unless they have started by now."""
    stuck: list[str]
    """Running jobs to cancel, because no worker has joined from them in time."""


class Autoscaler:
    """With `max_workers` 0 nothing is added. Pending allocations are kept for `idle_s` after the demand has gone."""

    def __init__(self, max_workers: int, idle_s: float, custom: Custom = ()) -> None:
        self.allocations: dict[str, TrackedAllocation] = {}
        self._max_workers, self._idle_s = max_workers, idle_s
        self._custom = custom
        """The custom resources of each worker. They come from a flag, so they are known before any worker joins."""
        self._shape, self._lifetime_s = ANY_SHAPE, math.inf
        self._poll_at, self._poll_gap_s = 0.0, _FIRST_POLL_S
        self._failed_rounds = self._rejections = 0
        self._paused_until = self._wanted_at = 0.0

    @property
    def grows(self) -> bool:
        return bool(self._max_workers) and self._failed_rounds < TRIES

    @property
    def coming(self) -> list[TrackedAllocation]:
        return [tracked for tracked in self.allocations.values() if not (tracked.joined or tracked.dismissed)]

    def submitted(self, job: str, added: bool, now: float) -> None:
        self.allocations[job] = TrackedAllocation(job, added)
        self._poll_soon(now)

    def rejected(self, now: float) -> None:
        """Pause the submissions. A site's limit or an outage of slurmctld may pass, so the launch does not give up."""
        self._paused_until = now + min(_FIRST_PAUSE_S * 2 ** min(self._rejections, 10), _LONGEST_PAUSE_S)
        self._rejections += 1

    def failed_to_start(self, now: float) -> None:
        if now >= self._paused_until:  # Allocations that were submitted together count as one round.
            self._failed_rounds += 1
            self.rejected(now)

    def saw_workers(self, workers: Iterable[WorkerSpec], now: float, wall: float) -> dict[str, WorkerSpec]:
        """Return the workers that have just joined, by Slurm job. `wall` is the Unix time at the monotonic `now`."""
        by_origin, joined = {worker.origin: worker for worker in workers}, {}
        for tracked in self.allocations.values():
            worker = by_origin.get(origin(tracked.job))
            if worker and not tracked.joined:
                joined[tracked.job] = worker
                self._shape, self._lifetime_s = worker, worker.ends_at - wall if worker.ends_at else math.inf
                self._failed_rounds = self._rejections = 0
                self._paused_until = now
            elif tracked.present and not worker:
                self._poll_soon(now)
            tracked.joined, tracked.present = tracked.joined or bool(worker), bool(worker)
        return joined

    def should_poll(self, now: float) -> bool:
        """Slurm is polled only while some allocation has no worker in the cluster, and at growing intervals."""
        if now < self._poll_at or all(tracked.present for tracked in self.allocations.values()):
            return False
        self._poll_gap_s = min(1.5 * self._poll_gap_s, _LONGEST_POLL_S)
        self._poll_at = now + self._poll_gap_s
        return True

    def saw_queue(self, states: Mapping[str, SlurmJobState], now: float) -> list[TrackedAllocation]:
        """Return the allocations that have ended, and forget them."""
        for tracked in self.allocations.values():
            tracked.status = states.get(tracked.job, FORGOTTEN)
            if tracked.status.state == "RUNNING":
                tracked.running_since, tracked.dismissed = min(tracked.running_since, now), False
            else:
                tracked.running_since = math.inf
        ended = [one for one in self.allocations.values() if one.status.state in ENDINGS]
        return [self.allocations.pop(tracked.job) for tracked in ended]

    def launchable(self, wall: float) -> tuple[WorkerSpec, int]:
        """Return the shape of the workers that may yet come, and their number."""
        count = self._addable + len(self.coming)
        if self._shape is ANY_SHAPE:
            return replace(ANY_SHAPE, custom=self._custom), min(count, 1)
        # Without a margin, a job that barely fits would start one allocation after another, each a moment too short.
        ends_at = wall + self._lifetime_s - min(self._lifetime_s / 10, 60) if self._lifetime_s < math.inf else None
        return replace(self._shape, id=ANY_SHAPE.id, hostname="", ends_at=ends_at), count

    def plan(self, demand: int, now: float) -> ScalingPlan:
        """`demand` is how many of the `launchable` workers the waiting requests would use."""
        coming = self.coming
        spare = [one for one in coming[demand:] if one.added and one.status.state == "PENDING"]
        if not spare:
            self._wanted_at = now
        unwanted = spare if now - self._wanted_at >= self._idle_s else []
        for tracked in unwanted:
            tracked.dismissed = True
        stuck = [tracked for tracked in coming if now - tracked.running_since >= START_TIMEOUT_S]
        for tracked in stuck:
            tracked.running_since = math.inf
        if unwanted or stuck:
            self._poll_soon(now)
        # After workers have failed to start, only one allocation at a time is tried.
        allowed = 1 - len(coming) if self._failed_rounds else _SUBMITS_AT_ONCE
        if now < self._paused_until:
            allowed = 0
        submit = max(min(demand - len(coming), self._addable, allowed), 0)
        return ScalingPlan(submit, [tracked.job for tracked in unwanted], [tracked.job for tracked in stuck])

    @property
    def _addable(self) -> int:
        return max(self._max_workers - len(self.allocations), 0) if self.grows else 0

    def _poll_soon(self, now: float) -> None:
        soon = now + _FIRST_POLL_S
        self._poll_at = min(self._poll_at, soon) if self._poll_at > now else soon
        self._poll_gap_s = _FIRST_POLL_S
