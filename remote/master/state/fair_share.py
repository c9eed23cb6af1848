"""Each user's recent use: resources times time, counted while jobs run, and halved with each day that passes."""

import math
from collections import Counter
from collections.abc import Iterable

import msgspec

from remote.master.scheduling.queue_order import weight
from remote.master.state.journal import Journal
from remote.protocol.records import Grant
from remote.resources import UNIT

HALF_LIFE_S = 86_400.0
_MEAN_LIFE_S = HALF_LIFE_S / math.log(2)
_SWEEP_PERIOD_S = 600.0
_NEGLIGIBLE_CPU_S = 1e-3


class UserUsage(msgspec.Struct):
    """The stored record of one user. `cpu_s` is the use as it stood at the Unix time `at`."""

    user: str
    cpu_s: float
    at: float


class FairShare:
    def __init__(self, journal: Journal, stored: Iterable[UserUsage]) -> None:
        self._journal = journal
        self._usage = {usage.user: usage for usage in stored}
        self._weights: Counter[str] = Counter()
        """For each user, the total weight of the jobs that are running."""
        self._next_sweep = 0.0

    def users(self) -> list[str]:
        return list(self._usage)

    def running_users(self) -> list[str]:
        return list(self._weights)

    def use_of(self, user: str) -> float:
        """Return the user's recent use, in CPU seconds."""
        usage = self._usage.get(user)
        if usage is None:
            return 0.0
        faded = -math.expm1(-max(self._journal.wall - usage.at, 0) / _MEAN_LIFE_S)
        return usage.cpu_s * (1 - faded) + self._weights.get(user, 0) / UNIT * _MEAN_LIFE_S * faded

    def begin(self, user: str, grant: Grant) -> None:
        self._bring_up_to_date(user)
        self.resume(user, grant)

    def resume(self, user: str, grant: Grant) -> None:
        """Charge for a job from the stored record's time on, which includes any time that the master was down."""
        self._usage.setdefault(user, UserUsage(user, 0.0, self._journal.wall))
        self._weights[user] += weight(grant)

    def end(self, user: str, grant: Grant) -> None:
        self._bring_up_to_date(user)
        self._weights[user] -= weight(grant)
        if not self._weights[user]:
            del self._weights[user]

    def forget_idle_users(self) -> None:
        if self._journal.now >= self._next_sweep:
            self._next_sweep = self._journal.now + _SWEEP_PERIOD_S
            for user in self.users():
                if user not in self._weights and self.use_of(user) < _NEGLIGIBLE_CPU_S:
                    del self._usage[user]
                    self._journal.save("usage", user, None)

    def _bring_up_to_date(self, user: str) -> None:
        if user in self._usage and self._usage[user].at == self._journal.wall:
            return
        self._usage[user] = usage = UserUsage(user, self.use_of(user), self._journal.wall)
        self._journal.save("usage", user, usage)
