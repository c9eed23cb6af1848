"""From the start and end of each step to speeds, the best fixed duty cycle and the time to settle."""

import itertools
import math

PROMISE = 0.95
WINDOW_S = 10


def _within(steps, since, until):
    """The steps done between two moments, counting one that is cut by its part, and the time spent in them."""
    parts = [
        (min(end, until) - max(start, since), end - start) for start, end in steps if end > since and start < until
    ]
    return sum(inside / whole for inside, whole in parts), sum(inside for inside, _ in parts)


def pace(steps, since=-math.inf, until=math.inf):
    """Steps for each second spent in them. For requests, that is one over their mean latency."""
    count, seconds = _within(steps, since, until)
    return count / seconds if seconds else 0.0


def busy_share(steps):
    return _within(steps, -math.inf, math.inf)[1] / (steps[-1][1] - steps[0][0])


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
