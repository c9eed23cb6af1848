"""The format of a TIMES record, in which an actor tells a caller when that caller's calls ran.

The record's name is the number of calls. Its body lists them, and then gives the time at which the record was made.
All times go by the actor's monotonic clock. A batch's times are in its own reply instead (`items.py`).
"""

from __future__ import annotations

from time import monotonic
from typing import Literal

import msgspec

from remote.calls import stream as s

Outcome = Literal["done", "failed", "cancelled"]
TimedCall = tuple[str, float, float, Outcome]
"""A method's name, its start, its end and its outcome."""

_PERIOD_S = 0.005
_BURST_S = 100 * _PERIOD_S
"""Times go with each reply, but after a hundred replies in quick succession only with one in each period."""

_encode = msgspec.msgpack.Encoder().encode
unpack = msgspec.msgpack.Decoder(tuple[list[TimedCall], float]).decode


class UnsentTimes:
    """Any thread may note a call. Only one at a time may take the calls."""

    __slots__ = ("_due_at", "are_due", "calls")

    def __init__(self) -> None:
        self.calls: list[TimedCall] = []
        self.are_due = False
        """The times are to go with the next reply."""
        self._due_at = 0.0

    def note(self, method: str, started: float, outcome: Outcome) -> None:
        ended = monotonic()
        self.calls.append((method, started, ended, outcome))
        if ended > self._due_at:
            self.are_due = True

    def take(self) -> s.Outgoing:
        self.are_due = False
        now, calls = monotonic(), self.calls[:]
        del self.calls[: len(calls)]
        self._due_at = max(self._due_at, now - _BURST_S) + _PERIOD_S
        return s.pack(s.TIMES, 0, str(len(calls)), _encode((calls, now)))
