"""One high job's say on whether low jobs may run right now: its controller's, with the actor's idle spans added."""

from __future__ import annotations

from typing import NamedTuple

from remote.job_protocol.steps import Progress
from remote.protocol.records import Throttle
from remote.worker.gpu_sharing import controller

READING_PERIOD_S = 0.02
_SHORTEST_GAP_S = 0.0005
"""Calls that are closer than this are back to back."""
_LONG_GAP_S = 0.25
"""An actor that has been idle for so long needs no protection, even while it is being measured."""
_SILENCE_S = 5.0


class Verdict(NamedTuple):
    may_run: bool
    holds_s: float
    """When to ask again."""
    until_woken: bool = False
    """Or as soon as the actor begins or ends being busy."""


class Pacer:
    def __init__(self, progress: Progress) -> None:
        self._start(progress)

    def _start(self, progress: Progress) -> None:
        self._latest, self._since = progress, progress.worked_s
        self._step_work = progress.step_work
        self._state = controller.begin(self._reading(progress))

    def _reading(self, progress: Progress) -> controller.StepReading:
        """The controller must know how long a step takes, whether the job counts in samples or in epochs."""
        steps = progress.work / self._step_work
        return controller.StepReading(progress.now, progress.worked_s, steps, progress.stepped_at)

    def judge(self, progress: Progress) -> Verdict:
        if progress.source != self._latest.source or not 0.5 <= progress.step_work / self._step_work <= 2:
            self._start(progress)
        self._latest = progress
        self._state = state = controller.advance(self._state, self._reading(progress))
        idle_s, running = progress.idle_s, state.phase == "running"
        if running and state.mode == "always":
            left_s = state.until - progress.worked_s if idle_s is None else READING_PERIOD_S
            return Verdict(True, min(left_s, READING_PERIOD_S))
        if idle_s is None:
            return Verdict(False, READING_PERIOD_S, until_woken=running)
        wait_s = (_SHORTEST_GAP_S if running else _LONG_GAP_S) - idle_s
        if wait_s <= 0:
            return Verdict(True, READING_PERIOD_S, until_woken=True)
        return Verdict(False, min(max(wait_s, _SHORTEST_GAP_S), READING_PERIOD_S))

    def describe(self, share: float) -> Throttle:
        """`share` is the part of recent time in which the low jobs ran."""
        progress, state = self._latest, self._state
        share, speed = round(share, 3), None if state.speed is None else round(state.speed, 3)
        if (progress.idle_s or 0) > 1:
            return Throttle("idle", share, speed, "runs freely, since the high job is idle")
        silent_s = progress.worked_s - max(progress.stepped_at, self._since)
        if silent_s > _SILENCE_S + (3 * state.alone.step_s if state.alone else 0):
            advice = "unless that job is still starting, have it call remote.report_progress()"
            return Throttle(
                "no_signal", share, None, f"is held back while the high job gives no sign of its speed; {advice}"
            )
        if speed is None:
            return Throttle("learning", share, None, "is held back while the high job's speed alone is measured")
        return Throttle(
            "sharing", share, speed, f"runs {share:.0%} of the time, and the high job has {speed:.0%} of its speed"
        )
