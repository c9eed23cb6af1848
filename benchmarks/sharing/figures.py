"""From the start, end and work of each step to speeds, the best fixed duty cycle and the time to settle."""

import itertools
import math
import statistics

PROMISE = 0.95
WINDOW_S = 10


def pace(steps, since=-math.inf, until=math.inf):
    """Work for each second spent on it, so not between requests. A step that is cut counts by its part."""
    work = seconds = 0.0
    for start, end, whole in steps:
        inside_s = max(min(end, until) - max(start, since), 0)
        work, seconds = work + whole * inside_s / (end - start), seconds + inside_s
    return work / seconds if seconds else 0.0


def step_s(steps):
    return statistics.mean(end - start for start, end, _ in steps)


def busy_share(steps):
    return step_s(steps) * len(steps) / (steps[-1][1] - steps[0][0])


def best_fixed(points):
    """The low job's speed where the high job's crosses the promise. `points` are both speeds, by rising duty cycle."""
    for (high, low), (next_high, next_low) in itertools.pairwise([(1.0, 0.0), *points]):
        if next_high < PROMISE:
            return low + (next_low - low) * (high - PROMISE) / (high - next_high)
    return points[-1][1]


def settling_s(high_steps, high_alone, low_steps, since, until):
    """The first second from which the next ten keep the promise and give the low job 80% of its later speed."""
    later = pace(low_steps, since + WINDOW_S, until)
    for second in range(int(until - since - WINDOW_S) + 1):
        window = since + second, since + second + WINDOW_S
        if pace(high_steps, *window) >= PROMISE * high_alone and pace(low_steps, *window) >= 0.8 * later:
            return second
    return math.inf
