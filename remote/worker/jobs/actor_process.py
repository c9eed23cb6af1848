"""The parts of a job that only an actor has: a connection to its worker, a gauge of its calls, and stack dumps."""

from __future__ import annotations

import os
import socket

from remote.credentials import tokens
from remote.job_protocol import messages as job_messages
from remote.job_protocol.gauge import Gauge
from remote.protocol.records import Ending
from remote.system.linux import memory_file
from remote.worker.jobs.process import JobProcess
from remote.worker.jobs.templates import Template


class ActorProcess(JobProcess):
    gauge: Gauge | None = None
    _control: socket.socket | None = None
    _stacks: int | None = None

    def spawn(self, template: Template, spawn: job_messages.Spawn) -> None:
        super().spawn(template, spawn)
        self.key = tokens.public_key(spawn.listener_secret)  # This comes last, so that it does not delay the fork.

    def _message_for_keeper(self, spawn: job_messages.Spawn) -> job_messages.JobMessage:
        """Send `spawn` past the keeper, straight to the actor."""
        assert self._control
        job_messages.send(self._control, spawn)
        return job_messages.KeepActor(spawn.folder, spawn.claim, spawn.bundle, spawn.ipc)

    def _open(self, child_fds: list[int]) -> None:
        super()._open(child_fds)
        self._control, end = job_messages.pair()
        child_fds.append(end.detach())
        self._control.setblocking(False)
        self._loop.watch(self._control.fileno(), self._on_control)
        child_fds.append(memory_file("xparl-gauge"))
        self.gauge = Gauge(child_fds[-1])
        child_fds.append(memory_file("xparl-stacks"))
        self._stacks = os.dup(child_fds[-1])

    def tell(self, message: job_messages.JobMessage) -> None:
        if self._control:
            try:
                job_messages.send(self._control, message)
            except OSError:  # An actor that misses the message would go on admitting a revoked key.
                self.kill(Ending("crashed", "stopped listening to its worker"))

    def request_stacks(self) -> None:
        if self._stacks is not None and self.listening and not self.ended:
            os.ftruncate(self._stacks, 0)
            os.lseek(self._stacks, 0, os.SEEK_SET)
            os.kill(self.pid, job_messages.stack_signal())

    def stacks(self) -> str:
        return "" if self._stacks is None else os.pread(self._stacks, 256 * 1024, 0).decode(errors="replace")

    def _on_control(self) -> bool:
        if self._control is None:
            return False
        fds: list[int] = []
        try:
            message = job_messages.receive(self._control, fds)
        except BlockingIOError:
            return False
        if fds:
            self._observer.on_job_request(self.launch, message, fds)
        elif message:
            self._on_job_message(message)
        else:
            self._close_control()
        return True

    def _close_control(self) -> None:
        if self._control:
            self._loop.unwatch(self._control.fileno())
            self._control.close()
            self._control = None

    def _drain(self) -> None:
        while self._on_control():
            pass
        super()._drain()

    def _release(self) -> None:
        super()._release()
        self._close_control()
        if self.gauge:
            self.gauge.close()
        if self._stacks is not None:
            os.close(self._stacks)
            self._stacks = None
