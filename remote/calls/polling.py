"""Polls for a moment before it sleeps, since being woken takes about as long as a whole small call."""

from __future__ import annotations

from collections.abc import Callable
from os import sched_yield
from time import monotonic

LONGEST_POLL_S = 0.0002
_BATCH_FACTOR = 2.5
"""A pool's dispatcher takes this many times as long to follow a reply with more work as a plain caller does."""
_LONGEST_WORK_S = 0.003
"""After more work than this, a quicker wake gains under 1%, and is not worth the CPU time."""
_SAVED_S = 0.00002
"""About what a thread gains when it need not be woken."""
_PAUSE_FACTOR = 100
"""Time that was lost to polling is followed by a pause that is this many times as long."""
_FORGIVEN_S = 0.5
"""Pauses are skipped until they add up to this, so that one hiccup does not stop the polling."""

Events = list[tuple[int, int]]


class AdaptivePoller:
    """One thread's polling. It polls only if its last wait and the work since were short, and while polling pays.

    Between two polls it offers its core to any other thread that could run. If one takes the core for long, or nothing
    arrives, the time counts as lost. The pauses keep such losses within 1% of the time, beyond what polling has saved.
    """

    __slots__ = ("_factor", "_resume_at", "_was_quick", "_woke_at")

    def __init__(self) -> None:
        self._was_quick = False
        self._resume_at, self._woke_at, self._factor = 0.0, 0.0, 1.0

    def expect_batches(self) -> None:
        self._factor = _BATCH_FACTOR

    def poll_briefly(self, poll: Callable[[int], Events], since: float) -> Events:
        """Return the first events of `poll`, or none if the thread had better sleep. Its wait began at `since`."""
        began, limit = monotonic(), since + LONGEST_POLL_S * self._factor
        if not (self._was_quick and self._resume_at <= began < limit):
            return []
        if since - self._woke_at > _LONGEST_WORK_S * self._factor:
            return []
        while not (events := poll(0)) and monotonic() < limit:
            sched_yield()
        self._woke_at = now = monotonic()
        if now < limit:
            self._resume_at -= _SAVED_S * _PAUSE_FACTOR
        else:
            self._resume_at = max(self._resume_at, now - _FORGIVEN_S) + (now - began) * _PAUSE_FACTOR
        return events

    def note_woken(self, since: float) -> None:
        """Note the end of a wait in which the thread slept."""
        self._woke_at = monotonic()
        self._was_quick = self._woke_at - since < LONGEST_POLL_S * self._factor
