"""What a job has besides if it is a command: a port, a time limit, and a warning before it is killed."""

from __future__ import annotations

import math

from remote.resources import format_duration
from remote.wire import local, ports
from remote.wire.records import Ending
from remote.worker.process import JobProcess, describe_exit

_CANCEL_GRACE_S = 3.0
_TIME_LIMIT_GRACE_S = 10.0
"""Between SIGTERM and SIGKILL."""


class CommandProcess(JobProcess):
    _claim: ports.Claim | None = None

    @property
    def port(self) -> int:
        return self._claim.port if self._claim else 0

    def claim_port(self, port_range: tuple[int, int]) -> None:
        self._claim = ports.claim(port_range)

    def stop(self, ending: Ending) -> None:
        """A lost job gets no time, since its next attempt may be running by now."""
        if ending.cause == "cancelled":
            self._terminate(ending, _CANCEL_GRACE_S)
        else:
            self.kill(ending)

    def _terminate(self, ending: Ending, grace_s: float) -> None:
        if not (self._keeper and self.listening):
            self.kill(ending)
            return
        if not self._verdict:
            local.send(self._keeper, local.Terminate())
        self._kill_after(grace_s, ending)

    def _hear(self, note: local.Note) -> None:
        super()._hear(note)
        assert self.launch.spec.command
        limit_s = self.launch.spec.command.time_limit_s
        if isinstance(note, local.Listening) and 0 < limit_s < math.inf:
            ending = Ending("crashed", f"was ended for running past its time limit of {format_duration(limit_s)}")
            self._timers.append(self._reactor.later(limit_s, lambda: self._terminate(ending, _TIME_LIMIT_GRACE_S)))

    def _judge(self, code: int) -> Ending:
        return Ending("crashed" if code else "finished", describe_exit(code))

    def _release(self) -> None:
        super()._release()
        if self._claim:
            self._claim.lock.close()
