"""Stops and continues low jobs with signals, as the pacers of the high jobs on their GPUs decide.

A thread does this, and exists only while some GPU is shared. No job stays stopped for long. It gets a brief run at
intervals, so that its connections stay open, and the thread continues it before exiting. If the worker dies, the job's
keeper kills it, which works on a stopped process.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from remote.job_protocol.steps import StepsFile
from remote.protocol.records import Throttle
from remote.transport.event_loop import Waker
from remote.worker.gpu_sharing.pacer import READING_PERIOD_S, Pacer

log = logging.getLogger(__name__)

_KEEPALIVE_RUN_S = 0.01
_AVERAGING_S = 10.0


@dataclass(eq=False)
class HighJob:
    gpus: frozenset[str]
    steps: StepsFile
    pacer: Pacer | None = None


@dataclass(eq=False)
class LowJob:
    gpus: frozenset[str]
    groups: frozenset[int]
    """The job's process groups. A signal to a group also reaches a process that is just being forked."""
    is_ending: Callable[[], bool]
    stopped: frozenset[int] = frozenset()
    changed_at: float = field(default_factory=time.monotonic)
    keepalive_until: float = 0.0
    ran_s: float = 0.0
    seen_s: float = 1e-9
    """`ran_s` out of `seen_s` is the part of recent time in which the job ran. Both decay over `_AVERAGING_S`."""

    def let_run(self, may_run: bool, now: float) -> None:
        wanted = frozenset() if may_run else self.groups
        for number, groups in ((signal.SIGSTOP, wanted - self.stopped), (signal.SIGCONT, self.stopped - wanted)):
            for group in groups:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, number)
        if bool(wanted) != bool(self.stopped):
            self.changed_at = now
        self.stopped = wanted

    def count_time(self, elapsed_s: float) -> None:
        kept = math.exp(-elapsed_s / _AVERAGING_S)
        self.ran_s = self.ran_s * kept + (0 if self.stopped else elapsed_s)
        self.seen_s = self.seen_s * kept + elapsed_s


class Throttler:
    def __init__(self, longest_stop_s: float) -> None:
        self._longest_stop_s = longest_stop_s
        self._pairs: dict[LowJob, list[HighJob]] = {}
        self._waker = Waker()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def set_jobs(self, highs: list[HighJob], lows: list[LowJob]) -> None:
        pairs = {low: [high for high in highs if high.gpus & low.gpus] for low in lows}
        with self._lock:
            self._pairs = {low: sharing for low, sharing in pairs.items() if sharing}
            if self._pairs and not self._thread:
                self._thread = threading.Thread(target=self._serve, name="xparl-throttle", daemon=True)
                self._thread.start()
        self._waker.wake()

    def close(self) -> None:
        thread = self._thread
        self.set_jobs([], [])
        if thread:
            thread.join()

    def describe(self, gpu: str) -> Throttle | None:
        """Describe the throttle for the GPU's high job that is worst off. This is safe from any thread."""
        views = []
        for low, highs in self._pairs.items():
            pacers = [high.pacer for high in highs if gpu in low.gpus & high.gpus]
            views += [pacer.describe(low.ran_s / low.seen_s) for pacer in pacers if pacer]
        order = "no_signal", "learning", "sharing", "idle"
        return min(views, key=lambda view: (order.index(view.state), view.speed or 0), default=None)

    def _serve(self) -> None:
        pairs: dict[LowJob, list[HighJob]] = {}
        before = time.monotonic()
        while True:
            with self._lock:
                _release(pairs, self._pairs)
                pairs = self._pairs
                if not pairs:
                    self._thread = None
                    return
            now = time.monotonic()
            for low in pairs:
                low.count_time(now - before)
            before = now
            try:
                wait_s, wake_fds = self._decide(pairs, now)
            except Exception:  # A job can write anything to its file of steps.
                log.exception("the throttle failed, and starts afresh")
                _release(pairs, {})
                wait_s, wake_fds = 1.0, []
            self._wait(wait_s, wake_fds)

    def _decide(self, pairs: dict[LowJob, list[HighJob]], now: float) -> tuple[float, list[int]]:
        """Stop or continue each low job. Return how long to wait, and the descriptors that may end the wait early."""
        decisions = {}
        for high in {high for highs in pairs.values() for high in highs}:
            high.steps.request_wake()  # This comes before the reading, so that no change is missed.
            progress = high.steps.read()
            high.pacer = high.pacer or Pacer(progress)
            decisions[high] = high.pacer.decide(progress)
        wait_s = min(decision.valid_s for decision in decisions.values())
        for low, highs in pairs.items():
            if low.stopped and now - low.changed_at >= self._longest_stop_s:
                low.keepalive_until, wait_s = now + _KEEPALIVE_RUN_S, min(wait_s, _KEEPALIVE_RUN_S)
            allowed = all(decisions[high].may_run for high in highs)
            low.let_run(allowed or now < low.keepalive_until or low.is_ending(), now)
        return wait_s, [high.steps.wake_fd for high, decision in decisions.items() if decision.until_woken]

    def _wait(self, wait_s: float, wake_fds: list[int]) -> None:
        if not wake_fds and wait_s < READING_PERIOD_S:
            time.sleep(wait_s)  # `poll` can only wait for whole milliseconds.
            return
        poller = select.poll()
        for fd in (self._waker.fd, *wake_fds):
            poller.register(fd, select.POLLIN)
        if any(fd == self._waker.fd for fd, _ in poller.poll(wait_s * 1000)):
            self._waker.clear()


def _release(before: dict[LowJob, list[HighJob]], after: dict[LowJob, list[HighJob]]) -> None:
    """Continue the low jobs that no longer share a GPU. A high job that is left alone will be measured anew."""
    if before is not after:
        for low in before.keys() - after.keys():
            low.let_run(True, time.monotonic())
            low.ran_s, low.seen_s = 0.0, 1e-9
        staying = {high for highs in after.values() for high in highs}
        for high in {high for highs in before.values() for high in highs} - staying:
            high.pacer = None
