"""Whether a process may run: when it pauses so that its CPUs can be lent, and how it claims them back."""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import replace

from remote.client.cluster.attachment import Attachment
from remote.protocol import messages as m

ABSENT_S = 10.0
"""Calls must go on without a master, so once it has been absent this long, jobs that share CPUs run side by side."""


class Observation(NamedTuple):
    """What the process does at one moment."""

    awaits: tuple[str, ...] = ()
    """The jobs that some thread waits for, or whose results have callbacks."""
    awaits_queued: bool = False
    has_waits: bool = False
    """Some thread is in a wait that it leaves only with the process's CPUs."""
    is_idle: bool = False
    """The process is an actor with no call, or is disconnecting."""
    has_just_stopped: bool = False
    """The latest thing that happened was that the last running call ended, or began to wait."""
    is_quiet: bool = False
    """The process has lately used next to no CPU time."""
    is_stuck: bool = False


class LendingState:
    """A process outside any job has no CPUs to lend. It reports its waits all the same, but never has to claim."""

    def __init__(self, master: Attachment, in_job: bool, is_actor: bool) -> None:
        self._master, self.in_job = master, in_job
        self.level: m.ReportingLevel = "off"
        self.report = m.ProcessActivity(0, "running", is_actor=is_actor)
        self._absent_s = 0.0

    @property
    def may_run(self) -> bool:
        return self.report.state in ("running", "asleep")

    @property
    def is_claiming(self) -> bool:
        return self.report.state == "claiming"

    @property
    def is_reporting(self) -> bool:
        return self.level != "off" or self.report.state != "running"

    def observe(self, seen: Observation) -> bool:
        """Returns whether there is news for the master."""
        before = self.report
        if self.is_claiming:
            return False
        is_wanted = self.level != "off" or seen.awaits_queued
        if self.may_run:
            has_stopped = seen.is_quiet or (seen.has_just_stopped and (self.level == "shared" or seen.awaits_queued))
            pauses = has_stopped and (seen.is_idle or bool(seen.awaits)) and self._master.is_present
        else:
            pauses = seen.is_idle or seen.has_waits or (seen.is_quiet and bool(seen.awaits))
        if is_wanted and pauses:
            self._tell("paused", list(seen.awaits), seen.is_stuck)
        elif not self.may_run:
            self.claim()
        else:
            self._tell("asleep" if self.level != "off" and seen.is_quiet else "running")
        return self.report is not before

    def claim(self, gives_way: bool = False) -> None:
        """A thread wants to run. With `gives_way`, a process that may run lets earlier claims go first."""
        if not self.may_run or (gives_way and self.level == "shared" and self._master.is_present):
            self._tell("claiming" if self.in_job else "running")

    def handle(self, message: m.ReportActivity | m.Resume) -> None:
        if isinstance(message, m.ReportActivity):
            self.level = message.level
            if not self.report.number:  # The master must learn whether this process is the actor itself.
                self.attached()
        elif self.is_claiming and message.number == self.report.number:
            self.report = replace(self.report, state="running")

    def attached(self) -> None:
        if self.is_reporting or self.report.number:
            self.report = replace(self.report, number=self.report.number + 1)
            self._master.tell(self.report)

    def tick(self, elapsed_s: float) -> None:
        self._absent_s = 0.0 if self._master.is_present else self._absent_s + elapsed_s
        if self.is_claiming and self._absent_s > (ABSENT_S if self.level == "shared" else 0.0):
            self._tell("running")

    def give_up(self) -> None:
        self.level, self.report = "off", m.ProcessActivity(self.report.number, "running")

    def _tell(self, state: m.ActivityState, awaits: list[str] | None = None, is_stuck: bool = False) -> None:
        report = replace(self.report, state=state, awaits=awaits or [], is_stuck=is_stuck)
        if report != self.report:
            self.report = replace(report, number=report.number + 1)
            self._master.tell(self.report)
