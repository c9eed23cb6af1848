"""Decides when low jobs may run on a GPU beside one high job. `advance` is a pure function of a state and a reading.

The high job may lose `ALLOWANCE` of its time. A steady loss of a few percent cannot be measured, since a job's speed
drifts by as much. So the low jobs get short runs, each of which slows the high job visibly, and the controller keeps an
account: the high job earns credit as it works, and the time that each run costs it is deducted. One cycle is:

    running    The low jobs run, until the planned time is over or the credit is spent.
    settling   The low jobs are stopped, and the kernels that they had queued finish.
    measuring  The high job runs alone, until its speed is known and it has earned enough credit for another run.

A run's cost is the time that the high job took, less the time that the same steps take at its speed alone. For example,
20 steps of 50 ms that took 1.08 s cost 80 ms, which about 2 s of work earn back. The speed alone is measured just
before and just after each run, so drift does not pass for a cost.

Runs are timed on the high job's own clock, which for an actor stands still between calls. The low jobs can run in one
of two modes: "always", or only "between_calls" of an actor. Each mode has its own estimate of cost.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

ALLOWANCE = 0.043
"""The part of its time that the high job may lose. The promise is 5%, and the rest is for errors of measurement."""

_PORTION_S = 0.08
"""Each run should spend about this much credit, which is enough to stand out from the noise."""
_MOST_CREDIT_S = 0.25
"""Credit is capped, so that a long cheap stretch cannot pay for a long slowdown later."""
_SHORTEST_RUN_S, _LONGEST_RUN_S = 0.01, 10.0
_RUN_GROWTH = 4
_SHORTEST_SETTLING_S, _LONGEST_SETTLING_S = 0.2, 2.0
_SHORTEST_MEASURING_S, _LONGEST_MEASURING_S = 0.4, 3.2
_LEAST_STEPS = 3
_SPEED_TOLERANCE = 0.15
_OWN_PAUSE_S = 0.4
"""A high job that takes no step for this long after the low jobs were stopped has paused by itself."""
_RETRY_S = 60.0

Mode = Literal["always", "between_calls"]


class StepReading(NamedTuple):
    now: float
    worked_s: float
    """The high job's own clock."""
    steps: float
    stepped_at: float
    """When the latest step was completed, on the high job's clock."""


class Pace(NamedTuple):
    steps: float
    seconds: float

    @property
    def step_s(self) -> float:
        return self.seconds / self.steps


class Cost(NamedTuple):
    """What a mode has lately cost: the high job lost `lost_s` while the low jobs ran for `ran_s`."""

    lost_s: float
    ran_s: float
    longest_next_run_s: float
    tried_at: float = -_RETRY_S

    @property
    def rate(self) -> float:
        return max(self.lost_s / self.ran_s, 0.0)


_ASSUMED: dict[Mode, Cost] = {"always": Cost(1e-3, 1e-3, 0.1), "between_calls": Cost(0.0, 1e-3, 2.0)}
"""Until they are measured, "always" is taken to halt the high job, and "between_calls" to cost nothing."""


class ControllerState(NamedTuple):
    last: StepReading
    run_began: StepReading
    phase: Literal["running", "settling", "measuring"] = "settling"
    until: float = 0.0
    """The end of a run on the high job's clock, or the earliest end of another phase on the wall clock."""
    mode: Mode = "always"
    run_ended: StepReading | None = None
    settled: StepReading | None = None
    measured_from: StepReading | None = None
    """This is `settled`, unless the first measurement was doubtful and is being repeated."""
    alone: Pace | None = None
    """The high job's speed while the low jobs are stopped."""
    credit_s: float = 0.0
    """The credit when the latest run began."""
    credit_left_s: float = 0.0
    """A running estimate of the credit during a run. `_charge_run` later replaces it with a better one."""
    gained_s: float = 0.0
    """How far the high job has got ahead of its speed alone during this run."""
    costs: dict[Mode, Cost] = _ASSUMED
    measuring_s: float = _SHORTEST_MEASURING_S
    own_pause_s: float = 0.0
    """For how long the high job paused by itself, as between epochs, before the latest run had settled."""
    runs_with_pause: int = 0
    """How many short runs in a row ended with such a pause."""
    speed: float | None = None
    """The high job's recent speed as a part of its speed alone. It is only for display."""


def begin(reading: StepReading) -> ControllerState:
    return ControllerState(reading, reading, until=reading.now + _SHORTEST_SETTLING_S)


def advance(state: ControllerState, reading: StepReading) -> ControllerState:
    if state.phase == "running":
        state = _run(state, reading)
    elif reading.steps > state.last.steps:  # A speed can only be measured from the end of one step to that of another.
        state = _settle(state, reading) if state.phase == "settling" else _measure(state, reading)
    return state._replace(last=reading)


def _lost_s(since: StepReading, until: StepReading, pace: Pace) -> float:
    """Return how much longer the steps between two readings took than they would at `pace`."""
    return until.stepped_at - since.stepped_at - (until.steps - since.steps) * pace.step_s


def _run(state: ControllerState, reading: StepReading) -> ControllerState:
    """Let the run go on, unless its time is over, its credit is spent, or the speed alone is out of date."""
    assert state.alone
    step_s, last = state.alone.step_s, state.last
    earned_s, lost_s = ALLOWANCE * (reading.worked_s - last.worked_s), _lost_s(last, reading, state.alone)
    credit_left_s = min(state.credit_left_s + earned_s - lost_s, _most_credit_s(state.alone))
    # A step that is late but unfinished is a loss too, and `lost_s` does not show it yet.
    overdue_s = max(reading.worked_s - reading.stepped_at - step_s, 0.0)
    # If the high job's work has become quicker, its old speed alone would hide what the low jobs now cost it.
    gained_s = max(state.gained_s - earned_s - lost_s, 0.0)
    # A job that needs long measurements is uneven, so it gets a wider margin.
    noise_s = _PORTION_S * state.measuring_s / _SHORTEST_MEASURING_S + step_s / 2
    if reading.worked_s < state.until and overdue_s < credit_left_s + noise_s and gained_s < _MOST_CREDIT_S + noise_s:
        return state._replace(credit_left_s=credit_left_s, gained_s=gained_s)
    # The low jobs must stay stopped until the run's likely cost is earned back. Half of that time goes to settling.
    ran_s = reading.worked_s - state.run_began.worked_s
    stopped_s = min(state.costs[state.mode].rate * ran_s, _PORTION_S * 2) / ALLOWANCE - ran_s
    settling_s = min(max(stopped_s / 2, _SHORTEST_SETTLING_S), _LONGEST_SETTLING_S)
    return state._replace(phase="settling", run_ended=reading, until=reading.now + settling_s)


def _settle(state: ControllerState, reading: StepReading) -> ControllerState:
    """Note any pause that is the high job's own, and start measuring once the settling time is over."""
    if state.run_ended and state.alone:
        since = max(state.last.stepped_at, state.run_ended.worked_s)
        if reading.stepped_at - since > _OWN_PAUSE_S + 3 * state.alone.step_s:
            state = state._replace(own_pause_s=state.own_pause_s + _lost_s(state.last, reading, state.alone))
    if reading.now < state.until:
        return state
    until = reading.now + state.measuring_s
    return state._replace(phase="measuring", settled=reading, measured_from=reading, until=until)


def _measure(state: ControllerState, reading: StepReading) -> ControllerState:
    """Once the speed alone is known, charge the latest run, and begin the next if there is credit for it."""
    assert state.measured_from
    pace = Pace(reading.steps - state.measured_from.steps, reading.stepped_at - state.measured_from.stepped_at)
    if reading.now < state.until or pace.steps < _LEAST_STEPS or pace.seconds <= 0:
        return state
    if state.alone and abs(state.alone.step_s / pace.step_s - 1) <= _SPEED_TOLERANCE:
        charged = _charge_run(state, reading, pace)
    elif state.alone and state.measured_from is state.settled:  # The change may be brief, so measure once more.
        return state._replace(measured_from=reading, until=reading.now + state.measuring_s)
    else:
        charged = _start_over(state, pace)
    # Without enough credit, the charge is discarded and the measurement goes on until the shortfall is earned. Trying
    # again at every step would end the measurement just when chance made the run look cheap.
    shortfall_s = _PORTION_S - charged.credit_s
    return _begin_run(charged, reading) or state._replace(until=reading.now + min(shortfall_s / ALLOWANCE, 2.0))


def _charge_run(state: ControllerState, reading: StepReading, after: Pace) -> ControllerState:
    """Deduct the latest run's cost from the credit, and update the estimate for its mode."""
    assert state.alone and state.run_ended and state.settled
    # The speeds before and after the run are averaged. Older measurements lose half their weight in each cycle.
    alone = Pace(state.alone.steps / 2 + after.steps, state.alone.seconds / 2 + after.seconds)
    ran_s, cost = max(state.run_ended.worked_s - state.run_began.worked_s, 1e-3), state.costs[state.mode]
    cycle_s = reading.stepped_at - state.run_began.stepped_at
    # The high job's own pause is not charged. But if three short runs in a row end in one, the low jobs cause it.
    runs_with_pause = state.runs_with_pause + 1 if state.own_pause_s and ran_s < 1 else 0
    lost_s = _lost_s(state.run_began, state.settled, alone) - (state.own_pause_s if runs_with_pause < 3 else 0.0)
    # A run that cost far more than expected shows that the estimate is stale, so it is dropped and runs start short.
    is_stale = lost_s > _most_credit_s(alone) + ALLOWANCE * ran_s and lost_s > 2 * cost.rate * ran_s
    old_weight = 0.0 if is_stale else 0.5
    next_run_s = _PORTION_S if is_stale else _RUN_GROWTH * ran_s
    cost = Cost(cost.lost_s * old_weight + lost_s, cost.ran_s * old_weight + ran_s, next_run_s, reading.now)
    speed = min(1 - lost_s / cycle_s, 1.0)
    return state._replace(
        alone=alone,
        credit_s=min(state.credit_s + ALLOWANCE * cycle_s - lost_s, _most_credit_s(alone)),
        costs=state.costs | {state.mode: cost},
        measuring_s=max(state.measuring_s * 0.9, _SHORTEST_MEASURING_S),
        runs_with_pause=runs_with_pause,
        speed=speed if state.speed is None else (state.speed + speed) / 2,
    )


def _start_over(state: ControllerState, pace: Pace) -> ControllerState:
    """Start from a new speed alone: the job has just begun, has changed its work, or needs longer measurements."""
    return state._replace(
        alone=pace,
        credit_s=min(ALLOWANCE * pace.seconds, _most_credit_s(pace)),
        costs=state.costs | {"always": _ASSUMED["always"]._replace(tried_at=state.costs["always"].tried_at)},
        measuring_s=min(state.measuring_s * 2, _LONGEST_MEASURING_S) if state.alone else state.measuring_s,
    )


def _begin_run(state: ControllerState, reading: StepReading) -> ControllerState | None:
    """Begin a run that is as long as the credit should last. Return None if there is too little credit."""
    assert state.alone
    mode = _best_mode(state, reading)
    cost = state.costs[mode]
    run_s = min(cost.longest_next_run_s, max(_LONGEST_RUN_S, 60 * state.alone.step_s))
    spending_rate = cost.rate - ALLOWANCE  # The high job goes on earning during a run.
    least_credit_s = _PORTION_S / 2 if state.run_ended else 0.0  # The very first run does not wait.
    if state.credit_s < min(least_credit_s, max(spending_rate, 0.0) * run_s):
        return None
    if spending_rate > 0:
        run_s = max(min(run_s, state.credit_s / spending_rate), _SHORTEST_RUN_S)
    return state._replace(
        phase="running",
        mode=mode,
        run_began=reading,
        until=reading.worked_s + run_s,
        credit_left_s=state.credit_s,
        gained_s=0.0,
        own_pause_s=0.0,
    )


def _best_mode(state: ControllerState, reading: StepReading) -> Mode:
    """Return the mode that gives the low jobs more time. "always" is retried now and then, as it may now be free."""
    assert state.measured_from
    idle_part = 1 - (reading.worked_s - state.measured_from.worked_s) / (reading.now - state.measured_from.now)
    always, between = state.costs["always"], state.costs["between_calls"]
    if idle_part * _affordable_part(between) <= _affordable_part(always):
        return "always"
    return "always" if state.mode != "always" and reading.now - always.tried_at >= _RETRY_S else "between_calls"


def _affordable_part(cost: Cost) -> float:
    """Return the part of the time for which the allowance lets the low jobs run at this cost."""
    return ALLOWANCE / max(cost.rate, ALLOWANCE)


def _most_credit_s(alone: Pace) -> float:
    return max(_MOST_CREDIT_S, alone.step_s / 2)
