"""What a job has besides if it is an actor: a line to its worker, a gauge, and Python stacks."""

from __future__ import annotations

import os
import socket
from pathlib import Path

from remote.credentials import tokens
from remote.job_protocol import messages as job_messages
from remote.protocol.records import Ending
from remote.system.linux import memory_file
from remote.worker.jobs.process import JobProcess
from remote.worker.jobs.templates import Template


class ActorProcess(JobProcess):
    gauge: job_messages.Gauge | None = None
    _control: socket.socket | None = None
    _stacks: int | None = None

    def spawn(self, template: Template, note: job_messages.Spawn, folder: Path) -> None:
        super().spawn(template, note, folder)
        self.key = tokens.public_key(note.listener_secret)  # only now, so that the fork does not wait for it

    def _open(self, theirs: list[int]) -> None:
        super()._open(theirs)
        self._control, end = job_messages.pair()
        theirs.append(end.detach())
        self._control.setblocking(False)
        self._loop.watch(self._control.fileno(), self._on_control)
        theirs.append(memory_file("xparl-gauge"))
        self.gauge = job_messages.Gauge(theirs[-1])
        theirs.append(memory_file("xparl-stacks"))
        self._stacks = os.dup(theirs[-1])

    def tell(self, note: job_messages.Note) -> None:
        if self._control:
            try:
                job_messages.send(self._control, note)
            except OSError:  # it would go on admitting a key that was revoked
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
        try:
            note = job_messages.receive(self._control)
        except BlockingIOError:
            return False
        if note:
            self._hear(note)
        else:
            self._control = self._closed(self._control)
        return True

    def _drain(self) -> None:
        while self._on_control():
            pass
        super()._drain()

    def _release(self) -> None:
        super()._release()
        self._control = self._closed(self._control)
        if self.gauge:
            self.gauge.close()
        if self._stacks is not None:
            os.close(self._stacks)
            self._stacks = None
