"""Submitting each job of a trace at its time, and following all of them until they end."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from remote.access.master_client import MasterClient
from remote.batch import following, submission
from remote.batch.command_spec import CommandItem, CommandSpec
from remote.batch.items import Warn, as_written
from remote.batch.replay.command import ReplayCommand
from remote.batch.replay.trace import TraceJob
from remote.exceptions import ClusterError
from remote.options import actor_options
from remote.protocol import messages as m
from remote.protocol.status import JobView

_PERIOD_S = 0.2
"""How often ended jobs are passed on and a stop is noticed."""
_STOPPED_TIMEOUT_S = 5.0
_CANCEL_S = 15.0


@dataclass
class ReplayedJob:
    """One job of the trace, and what the master last said of it."""

    job: TraceJob
    command_spec: CommandSpec
    task: m.Task
    view: JobView | None = None

    @classmethod
    def of(cls, job: TraceJob, command: ReplayCommand, name: str) -> ReplayedJob:
        argv = command.fill(job.row)
        try:
            checked = actor_options.check({"n_gpu": job.n_gpu, "priority": job.priority, "env": job.env})
            command_spec = CommandSpec(argv, actor_options.resources(checked), name, checked["env"])
            return cls(job, command_spec, command_spec.task(CommandItem(as_written(job.title)), fill=False))
        except ValueError as error:
            raise ValueError(f"{job.row.source}, line {job.row.line}: {error}") from None


class Replayer:
    def __init__(self, master: MasterClient, runs: list[ReplayedJob], warn: Warn) -> None:
        self._master, self._warn = master, warn
        self._coming = deque(runs)
        self._live: dict[str, ReplayedJob] = {}
        self._changed: set[str] = set()
        self._unfit: set[str] = set()
        self._stopping = False

    def stop(self) -> None:
        """A signal handler may call this. A submission under way goes on, or it could overtake its cancellation."""
        self._stopping, self._master.timeout_s = True, _STOPPED_TIMEOUT_S

    def play(self) -> Iterator[list[ReplayedJob]]:
        """Yield the jobs as they end, until all have or until `stop`."""
        began = look_at = time.monotonic()
        while (self._coming or self._live) and not self._stopping:
            now = time.monotonic()
            due_at = began + self._coming[0].job.submit_s if self._coming else look_at
            if self._coming and now >= due_at:
                self._submit(self._coming.popleft())
            elif now >= look_at:
                if ended := self._update_views():
                    yield ended
                look_at = time.monotonic() + _PERIOD_S
            else:
                unchanged = self._live.keys() - self._changed
                self._changed.update(self._master.wait_for_changes(unchanged, min(due_at, look_at) - now))

    def cancel_the_rest(self) -> None:
        self.stop()
        ids = list(self._live)
        try:
            following.cancel(self._master, ids)
        except ClusterError as error:
            name = self._live[ids[0]].command_spec.label
            raise ClusterError(
                f"{len(ids)} job(s) could not be cancelled: {error}. `xparl cancel --name {name}` ends them"
            ) from None
        known = [view.id for view in self._master.views(ids)]
        for view in following.endings(self._master, known, _CANCEL_S):
            self._live.pop(view.id).view = view

    def _submit(self, run: ReplayedJob) -> None:
        self._live[run.task.id] = run  # first, since the master may store the job and then fail to answer
        self._changed.add(run.task.id)
        for stored in submission.submit(self._master, run.command_spec.template(), [run.task]):
            if stored.unfit and stored.unfit not in self._unfit:
                self._unfit.add(stored.unfit)
                self._warn(
                    f"no present worker could run line {run.job.row.line}, so the replay waits for one that can. "
                    f"It {stored.unfit}."
                )

    def _update_views(self) -> list[ReplayedJob]:
        changed, self._changed = self._changed & self._live.keys(), set()
        views = sorted(self._master.views(list(changed)), key=lambda view: view.submitted_at)
        for view in views:
            self._live[view.id].view = view
        if unknown := changed - {view.id for view in views}:
            raise ClusterError(f"the master no longer remembers job {min(unknown)}")
        return [self._live.pop(view.id) for view in views if not view.is_live]
