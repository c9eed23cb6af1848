"""Decides when low jobs may run beside one high job. `advance` is a pure function of a state and a reading.

The high job earns credit as it works, and the time that it loses to low jobs is taken from that. Each cycle is:

    running    the low jobs run, for as long as the credit should last, and no longer than it does last
    settling   they are stopped, and the kernels that they had queued finish
    measuring  the high job runs alone, until its speed is known and the credit is back

So every run is judged against the speed just before and just after it. A run costs a good part of its length, which
is easy to measure; the few percent that a steady duty cycle costs would drown in noise and drift.

Runs are timed on the high job's own clock, which for an actor stands still between calls.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

ALLOWANCE = 0.043
"""The part of its time that the high job may lose. The promise is 5%, and the rest is for errors of measurement."""

_PORTION_S = 0.08
"""Credit is spent in portions of about this size."""
_MOST_CREDIT_S = 0.25
_SHORTEST_RUN_S, _LONGEST_RUN_S = 0.01, 10.0
_GROWTH = 4
_SHORTEST_SETTLING_S, _LONGEST_SETTLING_S = 0.2, 2.0
_SHORTEST_MEASURING_S, _LONGEST_MEASURING_S = 0.4, 3.2
_LEAST_STEPS = 3
_SAME_SPEED = 0.15
_OWN_PAUSE_S = 0.4
"""A job that takes no step for this long after the low ones were stopped has paused by itself."""
_RETRY_S = 60.0

Mode = Literal["always", "between_calls"]


class StepReading(NamedTuple):
    now: float
    worked_s: float
    """The high job's own clock."""
    steps: float
    stepped_at: float
    """When the latest step was completed, on that clock."""


class Pace(NamedTuple):
    steps: float
    seconds: float

    @property
    def step_s(self) -> float:
        return self.seconds / self.steps


class Cost(NamedTuple):
    """What one way of sharing has lately cost: `lost_s` in `ran_s`."""

    lost_s: float
    ran_s: float
    next_run_s: float
    """The most that is risked on it."""
    tried_at: float = -_RETRY_S

    @property
    def rate(self) -> float:
        return max(self.lost_s / self.ran_s, 0.0)


_UNKNOWN: dict[Mode, Cost] = {"always": Cost(1e-3, 1e-3, 0.1), "between_calls": Cost(0.0, 1e-3, 2.0)}


class ControllerState(NamedTuple):
    last: StepReading
    began: StepReading
    """At the start of the latest run."""
    phase: Literal["running", "settling", "measuring"] = "settling"
    until: float = 0.0
    """The end of a run on the job's clock, and the earliest end of the other phases on the wall clock."""
    mode: Mode = "always"
    stopped: StepReading | None = None
    settled: StepReading | None = None
    window: StepReading | None = None
    """Where the measurement starts. It is later than `settled` if the first try was in doubt."""
    alone: Pace | None = None
    credit_s: float = 0.0
    """As it stood when the latest run began."""
    slack_s: float = 0.0
    """What the present run may still cost."""
    gained_s: float = 0.0
    costs: dict[Mode, Cost] = _UNKNOWN
    measuring_s: float = _SHORTEST_MEASURING_S
    paused_s: float = 0.0
    """For how long the job stood still by itself, as between epochs, before the latest run had settled."""
    pauses: int = 0
    """How many runs in a row ended so."""
    speed: float | None = None
    """Of late, as a part of the speed alone."""


def begin(reading: StepReading) -> ControllerState:
    return ControllerState(reading, reading, until=reading.now + _SHORTEST_SETTLING_S)


def advance(state: ControllerState, reading: StepReading) -> ControllerState:
    if state.phase == "running":
        state = _run(state, reading)
    elif reading.steps > state.last.steps:
        state = _settle(state, reading) if state.phase == "settling" else _measure(state, reading)
    return state._replace(last=reading)


def _lost_s(since: StepReading, until: StepReading, pace: Pace) -> float:
    return until.stepped_at - since.stepped_at - (until.steps - since.steps) * pace.step_s


def _run(state: ControllerState, reading: StepReading) -> ControllerState:
    assert state.alone
    step_s, last = state.alone.step_s, state.last
    worked_s, lost_s = reading.worked_s - last.worked_s, _lost_s(last, reading, state.alone)
    slack_s = min(state.slack_s + ALLOWANCE * worked_s - lost_s, _most_credit_s(state.alone))
    overdue_s = max(reading.worked_s - reading.stepped_at - step_s, 0.0)
    # A job that has become faster is in a new phase, and its old speed would hide what the low jobs now cost it.
    gained_s = max(state.gained_s - ALLOWANCE * worked_s - lost_s, 0.0)
    noise_s = _PORTION_S * state.measuring_s / _SHORTEST_MEASURING_S + step_s / 2
    if reading.worked_s < state.until and overdue_s < slack_s + noise_s and gained_s < _MOST_CREDIT_S + noise_s:
        return state._replace(slack_s=slack_s, gained_s=gained_s)
    ran_s = reading.worked_s - state.began.worked_s
    pause_s = min(state.costs[state.mode].rate * ran_s, _PORTION_S * 2) / ALLOWANCE - ran_s
    settling_s = min(max(pause_s / 2, _SHORTEST_SETTLING_S), _LONGEST_SETTLING_S)
    return state._replace(phase="settling", stopped=reading, until=reading.now + settling_s)


def _settle(state: ControllerState, reading: StepReading) -> ControllerState:
    if state.stopped and state.alone:
        since = max(state.last.stepped_at, state.stopped.worked_s)
        if reading.stepped_at - since > _OWN_PAUSE_S + 3 * state.alone.step_s:
            state = state._replace(paused_s=state.paused_s + _lost_s(state.last, reading, state.alone))
    if reading.now < state.until:
        return state
    return state._replace(phase="measuring", settled=reading, window=reading, until=reading.now + state.measuring_s)


def _measure(state: ControllerState, reading: StepReading) -> ControllerState:
    assert state.window
    pace = Pace(reading.steps - state.window.steps, reading.stepped_at - state.window.stepped_at)
    if reading.now < state.until or pace.steps < _LEAST_STEPS or pace.seconds <= 0:
        return state
    if state.alone and abs(state.alone.step_s / pace.step_s - 1) <= _SAME_SPEED:
        judged = _judge(state, reading, pace)
    elif state.alone and state.window is state.settled:  # perhaps only a hiccup
        return state._replace(window=reading, until=reading.now + state.measuring_s)
    else:
        judged = _start_over(state, pace)
    # Looking again at every step would end the measurement just when chance made the run look cheap.
    shortfall_s = _PORTION_S - judged.credit_s
    return _plan(judged, reading) or state._replace(until=reading.now + min(shortfall_s / ALLOWANCE, 2.0))


def _judge(state: ControllerState, reading: StepReading, after: Pace) -> ControllerState:
    """Charge the latest run."""
    assert state.alone and state.stopped and state.settled
    alone = Pace(state.alone.steps / 2 + after.steps, state.alone.seconds / 2 + after.seconds)
    ran_s, cost = max(state.stopped.worked_s - state.began.worked_s, 1e-3), state.costs[state.mode]
    cycle_s = reading.stepped_at - state.began.stepped_at
    # A pause soon after each run begins, though, is the low jobs' doing.
    pauses = state.pauses + 1 if state.paused_s and ran_s < 1 else 0
    lost_s = _lost_s(state.began, state.settled, alone) - (state.paused_s if pauses < 3 else 0.0)
    cut_short = lost_s > _most_credit_s(alone) + ALLOWANCE * ran_s and lost_s > 2 * cost.rate * ran_s
    memory = 0.0 if cut_short else 0.5
    next_run_s = _PORTION_S if cut_short else _GROWTH * ran_s
    cost = Cost(cost.lost_s * memory + lost_s, cost.ran_s * memory + ran_s, next_run_s, reading.now)
    speed = min(1 - lost_s / cycle_s, 1.0)
    return state._replace(
        alone=alone,
        credit_s=min(state.credit_s + ALLOWANCE * cycle_s - lost_s, _most_credit_s(alone)),
        costs=state.costs | {state.mode: cost},
        measuring_s=max(state.measuring_s * 0.9, _SHORTEST_MEASURING_S),
        pauses=pauses,
        speed=speed if state.speed is None else (state.speed + speed) / 2,
    )


def _start_over(state: ControllerState, pace: Pace) -> ControllerState:
    """The job has just begun, is in a new phase, or is too uneven for so short a measurement."""
    return state._replace(
        alone=pace,
        credit_s=min(ALLOWANCE * pace.seconds, _most_credit_s(pace)),
        costs=state.costs | {"always": _UNKNOWN["always"]._replace(tried_at=state.costs["always"].tried_at)},
        measuring_s=min(state.measuring_s * 2, _LONGEST_MEASURING_S) if state.alone else state.measuring_s,
    )


def _plan(state: ControllerState, reading: StepReading) -> ControllerState | None:
    """Begin the next run, unless there is not yet enough credit."""
    assert state.alone and state.window
    mode = _best_mode(state, reading)
    cost = state.costs[mode]
    run_s = min(cost.next_run_s, max(_LONGEST_RUN_S, 60 * state.alone.step_s))
    net_rate = cost.rate - ALLOWANCE
    portion_s = _PORTION_S / 2 if state.stopped else 0.0
    if state.credit_s < min(portion_s, max(net_rate, 0.0) * run_s):
        return None
    if net_rate > 0:
        run_s = max(min(run_s, state.credit_s / net_rate), _SHORTEST_RUN_S)
    return state._replace(
        phase="running",
        mode=mode,
        began=reading,
        until=reading.worked_s + run_s,
        slack_s=state.credit_s,
        gained_s=0.0,
        paused_s=0.0,
    )


def _best_mode(state: ControllerState, reading: StepReading) -> Mode:
    """Whichever gives the low jobs more time. Running during calls is tried now and then, since it may be free."""
    assert state.window
    idle = 1 - (reading.worked_s - state.window.worked_s) / (reading.now - state.window.now)
    always, between = state.costs["always"], state.costs["between_calls"]
    if idle * _affordable(between) <= _affordable(always):
        return "always"
    return "always" if state.mode != "always" and reading.now - always.tried_at >= _RETRY_S else "between_calls"


def _affordable(cost: Cost) -> float:
    return ALLOWANCE / max(cost.rate, ALLOWANCE)


def _most_credit_s(alone: Pace) -> float:
    return max(_MOST_CREDIT_S, alone.step_s / 2)
