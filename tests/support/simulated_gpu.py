"""A GPU on which a high and a low job take turns, in simulated time, to try the throttle's controller on."""

import random
from dataclasses import dataclass, field

from remote.worker.gpu_sharing import controller

TICK_S = 0.002
_TICKS_PER_READING = 10


@dataclass(frozen=True)
class Job:
    """Each step is `host_s` off the GPU and then `gpu_s` on it. An actor rests for `idle_s` between steps."""

    gpu_s: float
    host_s: float = 0.0
    idle_s: float = 0.0
    noise: float = 0.03
    drift: float = 0.0
    """The size of slow swings in speed, as from heat."""
    jolt: float = 0.0
    """By how much a neighbour slows it, which comes and goes every two seconds or so."""
    pause: tuple = (0, 0.0)
    """Every so many steps it stops for so long, as at the end of an epoch."""
    slowdown: float = 2.0
    """Of its time on the GPU while the low job is there too."""


@dataclass
class Outcome:
    ticks: list = field(default_factory=list)
    """For each tick: the part of it that the high job lost, whether it was at work, and the low job's progress."""

    def _part(self, since_s, until_s):
        return self.ticks[int(since_s / TICK_S) : until_s and int(until_s / TICK_S)]

    def high(self, since_s=0.0, until_s=None):
        """Its speed while at work, as a part of its speed alone."""
        ticks = self._part(since_s, until_s)
        return 1 - sum(lost for lost, _, _ in ticks) / sum(busy for _, busy, _ in ticks)

    def low(self, since_s=0.0, until_s=None):
        ticks = self._part(since_s, until_s)
        return sum(progress for _, _, progress in ticks) / len(ticks)


def simulate(phases, seed=0, queued_s=0.0, duty=None):
    """`phases` are pairs of seconds and a `Job`. A stopped low job's kernels go on for `queued_s`.

    With `duty`, the low job runs for that part of every second, in place of the controller's choice.
    """
    chance, outcome = random.Random(seed), Outcome()
    now = worked_s = stepped_at = host_s = gpu_s = idle_s = queue_s = swing = 0.0
    steps, neighbour = 0, False
    state = controller.begin(controller.StepReading(0.0, 0.0, 0, 0.0))
    for duration_s, job in phases:
        for tick in range(round(duration_s / TICK_S)):
            if host_s <= 0 and gpu_s <= 0:
                swing = 0.99 * swing + chance.gauss(0, 0.14 * job.drift)
                neighbour ^= bool(job.jolt) and chance.random() < (job.gpu_s + job.host_s) / 2
                scale = chance.lognormvariate(swing, job.noise) * (1 + job.jolt * neighbour)
                host_s, gpu_s = job.host_s * scale, job.gpu_s * scale + gpu_s + host_s
                host_s += job.pause[1] if job.pause[0] and steps % job.pause[0] == job.pause[0] - 1 else 0
            busy = idle_s <= 0
            if duty is None:
                if tick % _TICKS_PER_READING == 0 or (state.phase == "running" and worked_s >= state.until):
                    state = controller.advance(state, controller.StepReading(now, worked_s, steps, stepped_at))
                allowed = state.phase == "running" and (state.mode == "always" or not busy)
            else:
                allowed = now % 1.0 < duty
            low_is_there = allowed or queue_s > 0
            queue_s = queued_s if allowed else queue_s - TICK_S
            lost, progress = 0.0, float(low_is_there)
            now += TICK_S
            worked_s += busy * TICK_S
            if not busy:
                idle_s -= TICK_S
            elif host_s > 0:
                host_s -= TICK_S
            else:
                lost = low_is_there * (1 - 1 / job.slowdown)
                progress *= 0.5 if job.slowdown > 1 else 1
                gpu_s -= TICK_S * (1 - lost)
            if busy and host_s <= 0 and gpu_s <= 0:
                steps, stepped_at = steps + 1, worked_s
                idle_s = job.idle_s and chance.expovariate(1 / job.idle_s)
            outcome.ticks.append((lost, busy, progress))
    return outcome


def best_fixed_duty(job, queued_s=0.0):
    """The low job's speed under the largest fixed duty cycle that leaves the high job 95% of its own."""
    least, most, best = 0.0, 2.0, 0.0
    for _ in range(9):
        duty = (least + most) / 2
        outcome = simulate([(20, job)], queued_s=queued_s, duty=duty)
        if outcome.high() < 0.95:
            most = duty
        elif duty >= 1:
            return outcome.low()
        else:
            least, best = duty, outcome.low()
    return best
