"""The parts of a job that only a command has: a port, a time limit, containers, and a warning before a kill."""

from __future__ import annotations

import contextlib
import math
import signal
from pathlib import Path
from typing import BinaryIO

from remote.job_protocol import messages as job_messages
from remote.protocol.records import Ending
from remote.resources import format_duration, format_size
from remote.system import host, ports
from remote.worker.containers.engine import Engine
from remote.worker.containers.run_arguments import RunArguments
from remote.worker.jobs.process import JobProcess, describe_exit
from remote.worker.jobs.templates import Template

_CANCEL_GRACE_S = 3.0
_TIME_LIMIT_GRACE_S = 10.0
"""Both grace periods are the time between SIGTERM and SIGKILL."""


class CommandProcess(JobProcess):
    _claim: ports.Claim | None = None
    _record: BinaryIO | None = None
    _containers: tuple[Engine, Path] | None = None
    _removing = False

    @property
    def port(self) -> int:
        return self._claim.port if self._claim else 0

    def claim_port(self, port_range: tuple[int, int]) -> None:
        self._claim = ports.claim(port_range)

    def record_containers(self, engine: Engine, plan: RunArguments) -> None:
        self._record = engine.record(plan.container.path.stem)
        self._containers = engine, plan.container.path
        self._record.write(plan.env_file)
        self._record.flush()

    def spawn(self, template: Template, spawn: job_messages.Spawn) -> None:
        super().spawn(template, spawn)
        if self.log and spawn.attempt > 1 and not self.gone:
            self.log.append(2, f"\n[xparl: attempt {spawn.attempt} begins on {host.hostname()}]\n".encode())
            self._observer.on_output(self)

    def finish(self) -> None:
        """Remove any containers that the keeper has left. They may still use the grant, so the job is not yet gone."""
        if self._removing:
            return
        if self._containers and self._containers[1].exists():
            engine, record = self._containers
            self._removing = True
            self._release_keeper()
            engine.remove(record, super().finish)
        else:
            super().finish()

    def stop(self, ending: Ending) -> None:
        """Give a cancelled command time to exit. A lost one gets none, since its next attempt may be running."""
        if ending.cause == "cancelled":
            self.terminate(ending, _CANCEL_GRACE_S)
        else:
            super().stop(ending)

    def kill(self, ending: Ending) -> None:
        super().kill(ending)
        if not (self.listening or self.ended):
            self._timers.append(self._loop.later(_CANCEL_GRACE_S, self._kill_stuck_keeper))

    def _kill_stuck_keeper(self) -> None:
        """A keeper reads no message until the program has started, which never happens on a hung file server."""
        if not (self.listening or self.ended):
            self._kill_keeper()

    def _on_job_message(self, message: job_messages.JobMessage) -> None:
        begins = isinstance(message, job_messages.Listening) and not self.listening
        super()._on_job_message(message)
        assert self.launch.spec.command
        limit_s = self.launch.spec.command.time_limit_s
        if begins and 0 < limit_s < math.inf:
            ending = Ending("crashed", f"was ended for running past its time limit of {format_duration(limit_s)}")
            self._timers.append(self._loop.later(limit_s, lambda: self.terminate(ending, _TIME_LIMIT_GRACE_S)))

    def _ending_for(self, code: int) -> Ending:
        limit = self.launch.grant.memory
        if self._record and limit and code == 128 + signal.SIGKILL:
            hint = f"as a container does that goes over its max_memory of {format_size(limit)}"
            return Ending("crashed", f"{describe_exit(code)}, {hint}")
        return Ending("crashed" if code else "finished", describe_exit(code), plain_exit=code >= 0)

    def _release(self) -> None:
        super()._release()
        if self._claim:
            self._claim.lock.close()
        if self._record:
            with contextlib.suppress(OSError):  # A full disk has been reported already.
                self._record.close()
