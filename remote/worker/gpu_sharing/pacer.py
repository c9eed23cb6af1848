"""Decides for one high job whether low jobs may run now: in its controller's runs, and while an actor is idle."""

from __future__ import annotations

from typing import NamedTuple

from remote.job_protocol.steps import Progress
from remote.protocol.records import Throttle
from remote.worker.gpu_sharing import controller

READING_PERIOD_S = 0.02
_SHORTEST_GAP_S = 0.0005
"""Calls that are closer together than this leave no time for low jobs."""
_LONG_GAP_S = 0.25
"""An actor that has been idle for this long needs no protection, even while its speed alone is being measured."""
_SILENCE_S = 5.0


class RunDecision(NamedTuple):
    may_run: bool
    valid_s: float
    """How long until the pacer must be asked again."""
    until_woken: bool = False
    """Whether to also ask again as soon as the actor becomes busy or idle."""


class Pacer:
    def __init__(self, progress: Progress) -> None:
        self._start(progress)

    def _start(self, progress: Progress) -> None:
        self._latest, self._since = progress, progress.worked_s
        self._step_work = progress.step_work
        self._state = controller.begin(self._reading(progress))

    def _reading(self, progress: Progress) -> controller.StepReading:
        """Convert the job's own unit of work, such as samples or epochs, to the steps that the controller needs."""
        steps = progress.work / self._step_work
        return controller.StepReading(progress.now, progress.worked_s, steps, progress.stepped_at)

    def decide(self, progress: Progress) -> RunDecision:
        # The speeds that were measured no longer apply if the kind or the size of the steps changes.
        if progress.source != self._latest.source or not 0.5 <= progress.step_work / self._step_work <= 2:
            self._start(progress)
        self._latest = progress
        self._state = state = controller.advance(self._state, self._reading(progress))
        idle_s, running = progress.idle_s, state.phase == "running"
        if running and state.mode == "always":
            left_s = state.until - progress.worked_s if idle_s is None else READING_PERIOD_S
            return RunDecision(True, min(left_s, READING_PERIOD_S))
        if idle_s is None:
            return RunDecision(False, READING_PERIOD_S, until_woken=running)
        wait_s = (_SHORTEST_GAP_S if running else _LONG_GAP_S) - idle_s
        if wait_s <= 0:
            return RunDecision(True, READING_PERIOD_S, until_woken=True)
        return RunDecision(False, min(max(wait_s, _SHORTEST_GAP_S), READING_PERIOD_S))

    def describe(self, share: float) -> Throttle:
        """Describe the throttle for users. `share` is the part of recent time in which the low jobs ran."""
        progress, state = self._latest, self._state
        share, speed = round(share, 3), None if state.speed is None else round(state.speed, 3)
        if (progress.idle_s or 0) > 1:
            return Throttle("idle", share, speed, "runs freely, since the high job is idle")
        silent_s = progress.worked_s - max(progress.stepped_at, self._since)
        if silent_s > _SILENCE_S + (3 * state.alone.step_s if state.alone else 0):
            advice = "unless that job is still starting, have it call remote.report_progress()"
            note = f"is held back while the high job gives no sign of its speed; {advice}"
            return Throttle("no_signal", share, None, note)
        if speed is None:
            return Throttle("learning", share, None, "is held back while the high job's speed alone is measured")
        note = f"runs {share:.0%} of the time, and the high job has {speed:.0%} of its speed"
        return Throttle("sharing", share, speed, note)
