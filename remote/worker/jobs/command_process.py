"""What a job has besides if it is a command: a port, a time limit, and a warning before it is killed."""

from __future__ import annotations

import contextlib
import math
import os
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
"""Between SIGTERM and SIGKILL."""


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

    def contain(self, engine: Engine, plan: RunArguments) -> None:
        self._record = engine.record(plan.container.path.stem)
        self._containers = engine, plan.container.path
        self._record.write(plan.env_file)
        self._record.flush()

    def spawn(self, template: Template, note: job_messages.Spawn, folder: Path) -> None:
        super().spawn(template, note, folder)
        if self.log and note.attempt > 1 and not self.gone:
            self.log.append(2, f"\n[xparl: attempt {note.attempt} begins on {host.hostname()}]\n".encode())
            self._observer.on_output(self)

    def finish(self) -> None:
        """The grant goes back only once no container is left, though the keeper was killed or failed to remove it."""
        if self._removing:
            return
        if self._containers and self._containers[1].exists():
            engine, record = self._containers
            self._removing, self._keeper = True, self._closed(self._keeper)
            engine.remove(record, super().finish)
        else:
            super().finish()

    def stop(self, ending: Ending) -> None:
        """A lost job gets no time, since its next attempt may be running by now."""
        if ending.cause == "cancelled":
            self.terminate(ending, _CANCEL_GRACE_S)
        else:
            super().stop(ending)

    def kill(self, ending: Ending) -> None:
        super().kill(ending)
        if not (self.listening or self.ended):
            self._timers.append(self._loop.later(_CANCEL_GRACE_S, self._kill_stuck_keeper))

    def _kill_stuck_keeper(self) -> None:
        """It hears nothing until the program has started, which on a hung file server is never."""
        if self._keeper and self.keeper_pid and not (self.listening or self.ended):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.keeper_pid, signal.SIGKILL)

    def _hear(self, note: job_messages.Note) -> None:
        begins = isinstance(note, job_messages.Listening) and not self.listening
        super()._hear(note)
        assert self.launch.spec.command
        limit_s = self.launch.spec.command.time_limit_s
        if begins and 0 < limit_s < math.inf:
            ending = Ending("crashed", f"was ended for running past its time limit of {format_duration(limit_s)}")
            self._timers.append(self._loop.later(limit_s, lambda: self.terminate(ending, _TIME_LIMIT_GRACE_S)))

    def _judge(self, code: int) -> Ending:
        if self._record and code == 128 + signal.SIGKILL and (limit := self.launch.grant.memory):
            hint = f"as a container does that goes over its max_memory of {format_size(limit)}"
            return Ending("crashed", f"{describe_exit(code)}, {hint}")
        return Ending("crashed" if code else "finished", describe_exit(code), plain_exit=code >= 0)

    def _release(self) -> None:
        super()._release()
        if self._claim:
            self._claim.lock.close()
        if self._record:
            with contextlib.suppress(OSError):  # a full disk has been reported already
                self._record.close()
