"""Stops and continues low jobs as the high ones on their GPUs say. It has a thread while there are any such pairs.

A low job cannot stay stopped for long: it runs for a moment at intervals, so that its connections stay open; the
thread continues it on its way out; and if the worker dies, its keeper kills it, which works on a stopped process.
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

_BREATH_S = 0.01
_SHARE_MEMORY_S = 10.0


@dataclass(eq=False)
class High:
    gpus: frozenset[str]
    steps: StepsFile
    pacer: Pacer | None = None


@dataclass(eq=False)
class Low:
    gpus: frozenset[str]
    groups: frozenset[int]
    """Its process groups. A signal to a group also reaches a process that is just being forked."""
    is_ending: Callable[[], bool]
    stopped: frozenset[int] = frozenset()
    changed_at: float = field(default_factory=time.monotonic)
    breathes_until: float = 0.0
    ran_s: float = 0.0
    seen_s: float = 1e-9
    """Both fade with time."""

    def let_run(self, may_run: bool, now: float) -> None:
        wanted = frozenset() if may_run else self.groups
        for number, groups in ((signal.SIGSTOP, wanted - self.stopped), (signal.SIGCONT, self.stopped - wanted)):
            for group in groups:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, number)
        if bool(wanted) != bool(self.stopped):
            self.changed_at = now
        self.stopped = wanted

    def count(self, elapsed_s: float) -> None:
        kept = math.exp(-elapsed_s / _SHARE_MEMORY_S)
        self.ran_s = self.ran_s * kept + (0 if self.stopped else elapsed_s)
        self.seen_s = self.seen_s * kept + elapsed_s


class Throttler:
    def __init__(self, longest_stop_s: float) -> None:
        self._longest_stop_s = longest_stop_s
        self._pairs: dict[Low, list[High]] = {}
        self._waker = Waker()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def set_jobs(self, highs: list[High], lows: list[Low]) -> None:
        pairs = {low: [high for high in highs if high.gpus & low.gpus] for low in lows}
        with self._lock:
            self._pairs = {low: beside for low, beside in pairs.items() if beside}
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
        """Of the high job on the GPU that is worst off. Safe from any thread."""
        views = [
            pacer.describe(low.ran_s / low.seen_s)
            for low, highs in self._pairs.items()
            for high in highs
            if gpu in low.gpus & high.gpus and (pacer := high.pacer)
        ]
        order = "no_signal", "learning", "sharing", "idle"
        return min(views, key=lambda view: (order.index(view.state), view.speed or 0), default=None)

    def _serve(self) -> None:
        pairs: dict[Low, list[High]] = {}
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
                low.count(now - before)
            before = now
            try:
                wait_s, wake_fds = self._decide(pairs, now)
            except Exception:  # a job can write anything to its file of steps
                log.exception("the throttle failed, and starts afresh")
                _release(pairs, {})
                wait_s, wake_fds = 1.0, []
            self._wait(wait_s, wake_fds)

    def _decide(self, pairs: dict[Low, list[High]], now: float) -> tuple[float, list[int]]:
        """Gives how long to wait, and for which bells."""
        verdicts = {}
        for high in {high for highs in pairs.values() for high in highs}:
            high.steps.request_wake()  # before reading, so that no change is missed
            progress = high.steps.read()
            high.pacer = high.pacer or Pacer(progress)
            verdicts[high] = high.pacer.judge(progress)
        wait_s = min(verdict.holds_s for verdict in verdicts.values())
        for low, highs in pairs.items():
            if low.stopped and now - low.changed_at >= self._longest_stop_s:
                low.breathes_until, wait_s = now + _BREATH_S, min(wait_s, _BREATH_S)
            allowed = all(verdicts[high].may_run for high in highs)
            low.let_run(allowed or now < low.breathes_until or low.is_ending(), now)
        return wait_s, [high.steps.wake_fd for high, verdict in verdicts.items() if verdict.until_woken]

    def _wait(self, wait_s: float, wake_fds: list[int]) -> None:
        if not wake_fds and wait_s < READING_PERIOD_S:
            time.sleep(wait_s)  # finer than poll's milliseconds
            return
        poller = select.poll()
        for fd in (self._waker.fd, *wake_fds):
            poller.register(fd, select.POLLIN)
        if any(fd == self._waker.fd for fd, _ in poller.poll(wait_s * 1000)):
            self._waker.clear()


def _release(before: dict[Low, list[High]], after: dict[Low, list[High]]) -> None:
    """A high job that is left alone is measured anew when a low one next comes."""
    if before is not after:
        for low in before.keys() - after.keys():
            low.let_run(True, time.monotonic())
            low.ran_s, low.seen_s = 0.0, 1e-9
        staying = {high for highs in after.values() for high in highs}
        for high in {high for highs in before.values() for high in highs} - staying:
            high.pacer = None
