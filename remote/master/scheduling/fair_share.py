"""How much each user has lately used: resources times time, counted while jobs run, and fading with a half-life."""

from __future__ import annotations

import math
from collections.abc import Iterable

import msgspec

from remote.master.state.journal import Journal
from remote.protocol.records import Grant
from remote.resources import GIB, UNIT

HALF_LIFE_S = 86_400.0
_MEAN_LIFE_S = HALF_LIFE_S / math.log(2)
_CPUS_PER_GPU = 10
_GIB_PER_CPU = 8
_LOW_DISCOUNT = 10
_LEAST_WEIGHT = UNIT // 100
_SWEEP_PERIOD_S = 600.0
_NEGLIGIBLE = 1e-3


def weight(grant: Grant) -> int:
    """What a grant counts as, in parts of a CPU. Even a job that books nothing holds a slot."""
    gpu = sum(share.gpu for share in grant.gpus)
    full = grant.cpu + _CPUS_PER_GPU * gpu + grant.memory * UNIT // (_GIB_PER_CPU * GIB)
    return max(full // _LOW_DISCOUNT if grant.priority == "low" else full, _LEAST_WEIGHT)


class UserUsage(msgspec.Struct):
    """Stored. `cpu_s` is the use as it stood at the Unix time `at`."""

    user: str
    cpu_s: float
    at: float


class FairShare:
    def __init__(self, journal: Journal, stored: Iterable[UserUsage] = ()) -> None:
        self._journal = journal
        self._usage = {usage.user: usage for usage in stored}
        self._weights: dict[str, int] = {}
        self._next_sweep = 0.0

    def users(self) -> list[str]:
        return list(self._usage)

    def use_of(self, user: str) -> float:
        """In CPU seconds."""
        usage = self._usage.get(user)
        if usage is None:
            return 0.0
        faded = -math.expm1(-max(self._journal.wall - usage.at, 0) / _MEAN_LIFE_S)
        return usage.cpu_s * (1 - faded) + self._weights.get(user, 0) / UNIT * _MEAN_LIFE_S * faded

    def begin(self, user: str, grant: Grant) -> None:
        self._bring_up_to_date(user)
        self.resume(user, grant)

    def resume(self, user: str, grant: Grant) -> None:
        """For a job that ran while the master was down. That time is charged too."""
        self._usage.setdefault(user, UserUsage(user, 0.0, self._journal.wall))
        self._weights[user] = self._weights.get(user, 0) + weight(grant)

    def end(self, user: str, grant: Grant) -> None:
        self._bring_up_to_date(user)
        self._weights[user] -= weight(grant)
        if not self._weights[user]:
            del self._weights[user]

    def forget_idle_users(self) -> None:
        if self._journal.now >= self._next_sweep:
            self._next_sweep = self._journal.now + _SWEEP_PERIOD_S
            for user in self.users():
                if user not in self._weights and self.use_of(user) < _NEGLIGIBLE:
                    del self._usage[user]
                    self._journal.save("usage", user, None)

    def _bring_up_to_date(self, user: str) -> None:
        if (known := self._usage.get(user)) and known.at == self._journal.wall:
            return
        self._usage[user] = usage = UserUsage(user, self.use_of(user), self._journal.wall)
        self._journal.save("usage", user, usage)
