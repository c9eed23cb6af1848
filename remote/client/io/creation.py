"""The part of an actor's life that only its creator sees: asking for it, and waiting for it to start."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent.futures import Future

from remote.client.creator import Creator
from remote.client.io.control import Control
from remote.client.output import notice
from remote.exceptions import ClusterError, ResourceError
from remote.protocol import messages as m
from remote.protocol.records import JobSpec
from remote.resources import format_duration
from remote.transport.connection import TransportError
from remote.transport.event_loop import Timer

_FIRST_WARNING_S = 3.0
_NEXT_WARNING_S = 60.0


class Creation:
    """Runs on the pump's thread. `fail` is told if the actor will never start."""

    def __init__(self, control: Control, spec: JobSpec, blobs: dict[str, bytes]) -> None:
        self._control, self.spec, self._blobs = control, spec, blobs
        self.fail: Callable[[type[Exception], str], None]
        self.answered: Future[None] = Future()
        """Done once the master has taken the job in, or it has failed."""
        self.quiet = False
        """Nobody is held up by this actor's wait for room, so it is no cause for a warning. It may change."""
        self.creator: Creator | None = None
        self.pins: object = None
        """Shared memory among the constructor's arguments."""
        self._timers: list[Timer] = []
        self._began = time.monotonic()

    def begin(self) -> None:
        later = self._control.io_thread.loop.later
        self._timers = [later(_FIRST_WARNING_S, self._warn)]
        if self.spec.start_timeout_s < math.inf:
            self._timers.append(later(self.spec.start_timeout_s + 0.5, self._check_master))
        self.submit()

    def submit(self) -> None:
        if self._control.attached and not self.answered.done():
            try:
                self._control.send(m.Submit(self.spec))
            except ClusterError as error:
                self.fail(ClusterError, f"cannot be requested: {error}")

    def supply(self, digests: list[str]) -> None:
        if digests[0] in self._blobs:
            self._control.upload(digests[0], self._blobs[digests[0]], self._uploaded)
        elif not self.answered.done():
            self.fail(ClusterError, "cannot start: the master has lost its shipped files")

    def _uploaded(self, error: ClusterError | None) -> None:
        if error is None:
            self.submit()
        elif isinstance(error, TransportError):
            self._control.io_thread.loop.later(0.5, self.submit)
        else:
            self.fail(ClusterError, f"cannot start: {error}")

    def acknowledge(self) -> None:
        if not self.answered.done():
            self._blobs = {}
            self.answered.set_result(None)

    def end(self) -> None:
        """It has started, or never will."""
        self.acknowledge()
        while self._timers:
            self._timers.pop().cancel()

    def _check_master(self) -> None:
        """A master that is there keeps the time itself, and says why there was no room."""
        if self._control.is_present and self.answered.done():
            self._timers[-1] = self._control.io_thread.loop.later(1.0, self._check_master)
        else:
            waited = format_duration(self.spec.start_timeout_s)
            self.fail(
                ResourceError, f"did not start in {waited}: the master at {self._control.access.address} is absent"
            )

    def _warn(self) -> None:
        quiet = self.quiet
        self._timers[0] = self._control.io_thread.loop.later(_FIRST_WARNING_S if quiet else _NEXT_WARNING_S, self._warn)
        if quiet or time.monotonic() < self._control.warned_at + _FIRST_WARNING_S:
            return  # one speaks for all that wait together, since each answer takes the master a pass over its queue
        self._control.warned_at = time.monotonic()
        title = (
            f"{self.spec.label} ({self.spec.id}) has waited {format_duration(round(time.monotonic() - self._began))}"
        )

        def explained(answer: m.Message | ClusterError) -> None:
            if isinstance(answer, m.Explanation) and answer.job.state == "queued":
                notice(f"{title}: it {answer.job.reason}")

        if self._control.is_present:
            self._control.send(m.Explain(self.spec.id), explained)
        else:
            notice(f"{title}: the master at {self._control.access.address} is absent")
