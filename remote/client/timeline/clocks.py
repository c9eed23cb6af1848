"""Convert a worker's monotonic clock to this program's, without relying on the machines' time of day.

A reply says when it was made, and it cannot arrive before that. Each reply therefore gives an upper bound on the
difference between the clocks, which is too high by the reply's time in transit. The least bound is the best, but a
bound loosens with age, since clocks drift. So a call appears late by about the quickest transit near that time, and
never appears to end after its result had arrived.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterable
from itertools import pairwise

_DRIFT = 2e-4
"""The most by which two clocks are taken to differ in speed. Ordinary quartz clocks stay within half of this."""


class WorkerClock:
    """Each of the `replies` is when one was made by the worker's clock, and when it arrived by this program's."""

    def __init__(self, replies: Iterable[tuple[float, float]]) -> None:
        in_order = sorted(replies)
        self._times = times = [made_at for made_at, _ in in_order]
        self._offsets = offsets = [arrived_at - made_at for made_at, arrived_at in in_order]
        positions = range(len(times))
        for before, at in (*pairwise(positions), *pairwise(reversed(positions))):
            offsets[at] = min(offsets[at], self._bound(before, times[at]))

    def to_own(self, time: float) -> float:
        """The conversion never reverses the order of two times, so calls that did not overlap still do not."""
        after = bisect(self._times, time)
        return time + min(self._bound(max(after - 1, 0), time), self._bound(min(after, len(self._times) - 1), time))

    def _bound(self, reply: int, time: float) -> float:
        return self._offsets[reply] + _DRIFT * abs(time - self._times[reply])
