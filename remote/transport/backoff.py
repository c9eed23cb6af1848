"""The one policy for connecting again: wait a little at first, and longer after each attempt that fails."""

from __future__ import annotations

import random

FIRST_DELAY_S = 0.1
LONGEST_DELAY_S = 1.0
_STEPS = 16
"""The delay grows in this many equal steps. Doubling it would leave peers waiting after a master's quick restart."""

# Drawing from the `random` module's own generator would change the numbers of a user's seeded program.
_system_random = random.SystemRandom()


class Backoff:
    """The delays between attempts to reach one peer. It reads no clock, so the state machines can use it.

    Each delay is drawn from the upper half of a limit that grows with every attempt. Without that spread, all the
    workers and clients of a master that has restarted would connect again in the same instant.
    """

    def __init__(self, longest_s: float = LONGEST_DELAY_S, generator: random.Random = _system_random) -> None:
        self._longest_s, self._generator = longest_s, generator
        self._limit_s = min(FIRST_DELAY_S, longest_s)

    def next_delay_s(self) -> float:
        delay_s = self._generator.uniform(self._limit_s / 2, self._limit_s)
        self._limit_s = min(self._limit_s + self._longest_s / _STEPS, self._longest_s)
        return delay_s

    def reset(self) -> None:
        """Call this once the peer has answered."""
        self._limit_s = min(FIRST_DELAY_S, self._longest_s)
