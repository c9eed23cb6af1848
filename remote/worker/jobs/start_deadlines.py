"""Ends a job whose start is stuck at one step for too long.

Time is counted in heartbeats, so a pause of the worker itself does not count against a job.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from remote.protocol.records import Cause, Ending, printable
from remote.resources import format_duration
from remote.worker.jobs.process import JobProcess

STEP_S = 600.0
"""The timeout of each step of a start. It allows for large imports from a cold network disk."""
BUILD_S = 3600.0
"""How long the installation of packages may print nothing, as it does while it downloads or compiles one."""
PREEMPTION_S = 20.0
"""A preempted job is killed after 8 s, and counts as overdue if it is still there after this long."""

_Excuse = Callable[[], bool] | None


@dataclass
class _StartStep:
    what: str
    excused: _Excuse
    preempted: Sequence[JobProcess]
    timeout_s: float
    waited_s: float = 0.0


class StartDeadlines:
    def __init__(self, hostname: str, tell_user: Callable[[JobProcess, str], None]) -> None:
        self._hostname, self._tell_user = hostname, tell_user
        self._steps: dict[JobProcess, _StartStep] = {}
        self._overdue: list[JobProcess] = []

    @property
    def trouble(self) -> str:
        """Why to send no job here. The master counts an overdue job's resources as free, and would grant them."""
        return printable(f"cannot end {_named(self._overdue)}") if self._overdue else ""

    def begin(
        self,
        process: JobProcess,
        what: str,
        excused: _Excuse = None,
        preempted: Sequence[JobProcess] = (),
        timeout_s: float = STEP_S,
    ) -> None:
        """Time a new step. `what` completes "It waited for ...". A tick at which `excused()` holds resets the time."""
        self._steps[process] = _StartStep(what, excused, preempted, timeout_s)

    def forget(self, process: JobProcess) -> None:
        """Stop timing a job that now runs or is gone."""
        self._steps.pop(process, None)
        if process.gone and process in self._overdue:
            self._overdue.remove(process)

    def tick(self, elapsed_s: float) -> None:
        for process, step in list(self._steps.items()):
            if self._steps.get(process) is not step:  # Ending an earlier job has moved this one to its next step.
                continue
            before_s = step.waited_s
            step.waited_s = 0.0 if step.excused and step.excused() else before_s + elapsed_s
            lows = [low for low in step.preempted if not low.gone]
            what = f"the end of {_named(lows)}" if lows else step.what
            if lows and before_s < PREEMPTION_S <= step.waited_s:
                self._overdue += [low for low in lows if low not in self._overdue]
                self._tell_user(process, f"this job waits on {self._hostname} for {what}, which is overdue")
            if step.waited_s >= step.timeout_s:
                del self._steps[process]
                cause: Cause = "lost" if lows else "not_started"  # A lost job may be tried on another worker.
                waited = format_duration(step.timeout_s)
                text = f"could not be started: it waited {waited} on {self._hostname} for {what}"
                process.give_up(Ending(cause, printable(text)))


def _named(lows: list[JobProcess]) -> str:
    return f"low job{'s' * (len(lows) > 1)} {', '.join(low.id[0] for low in lows)}"
