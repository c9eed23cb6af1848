"""The deadline of the jobs that were granted and do not run yet.

Time is counted in heartbeats, so a pause of the worker's own is not held against a job.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from remote.protocol.records import Cause, Ending, printable
from remote.resources import format_duration
from remote.worker.jobs.process import JobProcess

STEP_S = 600.0
"""For each step of a start. It allows for large imports from a cold network disk."""
PREEMPTION_S = 20.0
"""After this long, a low job that was told to make room is overdue. It is killed after 8 s."""


@dataclass
class _StartStep:
    what: str
    excused: Callable[[], bool]
    blocking_jobs: list[JobProcess]
    waited_s: float = 0.0


class StartDeadlines:
    def __init__(self, hostname: str, tell_user: Callable[[JobProcess, str], None]) -> None:
        self._hostname, self._tell_user = hostname, tell_user
        self._steps: dict[JobProcess, _StartStep] = {}
        self._overdue: list[JobProcess] = []

    @property
    def trouble(self) -> str:
        """The master counts an overdue job's room as free, and would send one job after another to wait for it."""
        return printable(f"cannot end {_named(self._overdue)}") if self._overdue else ""

    def begin(self, process: JobProcess, what: str, excused: Callable[[], bool] = lambda: False) -> None:
        """`what` completes "It waited for ...". The wait starts anew at each tick at which it is `excused`."""
        self._steps[process] = _StartStep(what, excused, [])

    def await_preemption(self, process: JobProcess, blocking_jobs: list[JobProcess]) -> None:
        self._steps[process] = _StartStep("", lambda: False, blocking_jobs)

    def forget(self, process: JobProcess) -> None:
        """It runs, or is gone."""
        self._steps.pop(process, None)
        if process.gone and process in self._overdue:
            self._overdue.remove(process)

    def tick(self, elapsed_s: float) -> None:
        for process, step in list(self._steps.items()):
            if self._steps.get(process) is not step:  # the end of another job has let it go on
                continue
            before_s, step.waited_s = step.waited_s, 0.0 if step.excused() else step.waited_s + elapsed_s
            lows = [low for low in step.blocking_jobs if not low.gone]
            what = f"the end of {_named(lows)}" if lows else step.what
            if lows and before_s < PREEMPTION_S <= step.waited_s:
                self._overdue += [low for low in lows if low not in self._overdue]
                self._tell_user(process, f"this job waits on {self._hostname} for {what}, which is overdue")
            if step.waited_s >= STEP_S:
                del self._steps[process]
                cause: Cause = "lost" if lows else "not_started"  # a lost job may be tried on another worker
                text = f"could not be started: it waited {format_duration(STEP_S)} on {self._hostname} for {what}"
                process.give_up(Ending(cause, printable(text)))


def _named(lows: list[JobProcess]) -> str:
    return f"low job{'s' * (len(lows) > 1)} {', '.join(low.id[0] for low in lows)}"
