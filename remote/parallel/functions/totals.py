"""How many calls of each of the program's functions have ended, and how long they took."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from remote.client.core import ClientCore
from remote.protocol import limits
from remote.protocol.records import printable

_LONGEST_NAME = 200
_OTHERS = "(others)"
"""Stands for all further functions, once a program has too many names."""


@dataclass(eq=False, slots=True)
class Totals:
    name: str
    done: int = 0
    failed: int = 0
    cancelled: int = 0
    timed: int = 0
    """How many calls `total_s` covers. One that never started, or whose process died, has no time."""
    total_s: float = 0.0
    longest_s: float = 0.0

    def add_durations(self, durations_s: Sequence[float]) -> None:
        self.timed += len(durations_s)
        self.total_s += sum(durations_s)
        self.longest_s = max(self.longest_s, max(durations_s, default=0.0))


class ProgramTotals:
    def __init__(self) -> None:
        self._by_name: dict[str, Totals] = {}
        self.is_reported = False

    def of(self, name: str) -> Totals:
        if found := self._by_name.get(name):
            return found
        name = printable(name, _LONGEST_NAME)
        if name not in self._by_name and len(self._by_name) >= limits.FUNCTION_NAMES - 1:
            name = _OTHERS
        return self._by_name.setdefault(name, Totals(name))

    def listed(self) -> list[Totals]:
        """Return all the totals, in the order of the functions' first calls."""
        return list(self._by_name.values())[: limits.FUNCTION_NAMES]


_programs: weakref.WeakKeyDictionary[ClientCore, ProgramTotals] = weakref.WeakKeyDictionary()


def totals_of(client: ClientCore) -> ProgramTotals:
    return _programs.setdefault(client, ProgramTotals())
