"""The client's control connections: to the master, and to each worker that runs one of its actors.

All of it runs on the pump's thread.
"""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from remote.client.output import Printer
from remote.client.pump import Errands, Pump
from remote.exceptions import ClusterError
from remote.home import Access
from remote.wire import credentials, host
from remote.wire import messages as m
from remote.wire.line import Answer, Line, LineError
from remote.wire.records import WorkerSpec, printable
from remote.wire.session import Session, master_target, worker_target

if TYPE_CHECKING:
    from remote.client.actor_ref import ActorRef


class Control:
    def __init__(self, pump: Pump, access: Access, show_logs: bool, restartable: bool) -> None:
        self.pump, self.access, self._restartable = pump, access, restartable
        self.client_id = f"c{credentials.new_id()}"
        self.actors: dict[str, ActorRef] = {}
        self.attached = False
        self.welcome: m.Welcome | None = None
        self.failure = ""
        """Why this client can never reach its master again."""
        self._master: Line | None = None
        self._epoch = 0
        self._workers: dict[str, WorkerLine] = {}
        self.printer = (Errands("xparl-output"), Printer()) if show_logs else None
        self._uploads = Errands("xparl-uploads")
        self._uploading: dict[str, list[Callable[[ClusterError | None], None]]] = {}
        pump.reactor.post(self._dial)

    # The master

    def send(self, message: m.Message, on_answer: Answer | None = None) -> None:
        """Lost if the master is away; what matters is said again by `on_attached`."""
        assert self._master
        self._master.send(message, on_answer)

    def _dial(self) -> None:
        if self.failure:
            return
        address = self.access.address
        silence_s = self.welcome.settings.link_timeout_s if self.welcome else 9.0
        target = master_target(address, self.access.token, silence_s * 2)
        peer = f"the master at {address}"
        self._master = Line(self.pump.reactor, self.pump.context, target, peer, self._on_message, self._on_close)
        self._epoch += 1
        script = printable(sys.argv[0] if getattr(sys, "argv", None) else "")
        self._master.send(m.Attach(self.client_id, self._epoch, host.hostname(), os.getpid(), script), self._on_welcome)

    def _on_welcome(self, answer: m.Message | ClusterError) -> None:
        if isinstance(answer, m.Refused):
            self._give_up(answer.text)
        elif isinstance(answer, m.Welcome):
            self.welcome, self.attached = answer, True
            for ref in list(self.actors.values()):
                ref.on_attached()

    def _on_message(self, message: m.Message) -> None:
        if isinstance(message, m.JobUpdate | m.Declined | m.NeedBlobs):
            if ref := self.actors.get(message.job):
                ref.on_master(message)
        elif isinstance(message, m.Closing):
            self._give_up(f"the cluster at {self.access.address} was stopped")
        elif isinstance(message, m.Refused) and message.fatal:
            self._give_up(message.text)

    def _on_close(self, error: ClusterError) -> None:
        self.attached = False
        if not self._restartable:
            self._give_up("the embedded cluster has died")
        elif not isinstance(error, LineError) or error.failure == "denied":
            self._give_up(str(error))
        else:
            self.pump.reactor.later(random.uniform(0.05, 0.25), self._dial)

    def _give_up(self, why: str) -> None:
        self.failure, self.attached = self.failure or why, False
        if self._master:
            self._master.close()
        for ref in list(self.actors.values()):
            ref.on_cluster_gone(self.failure)

    def upload(self, digest: str, data: bytes, then: Callable[[ClusterError | None], None]) -> None:
        """On a connection of its own, so that it holds up nothing else."""

        def run() -> None:
            failure = None
            try:
                with Session.with_master(self.access.address, self.access.token) as session:
                    session.upload(digest, data)
            except ClusterError as error:
                failure = error
            self.pump.reactor.post(finish, failure)

        def finish(failure: ClusterError | None) -> None:
            for callback in self._uploading.pop(digest):
                callback(failure)

        if digest not in self._uploading:
            self._uploads.add(run)
        self._uploading.setdefault(digest, []).append(then)

    # Workers

    def worker_line(self, worker: WorkerSpec) -> WorkerLine:
        if worker.id not in self._workers:
            self._workers[worker.id] = WorkerLine(self, worker)
        return self._workers[worker.id]

    def sweep(self) -> None:
        for worker, line in list(self._workers.items()):
            if not line.watchers:
                self._workers.pop(worker).close()

    def release_in_child(self) -> None:
        if self._master:
            self._master.release_in_child()

    def close(self) -> None:
        self.failure = self.failure or "this client has disconnected"
        for line in self._workers.values():
            line.close()
        if self._master:
            self._master.close(linger_ms=200)
        self._give_up(self.failure)
        self._uploads.close(timeout_s=0)


class WorkerLine:
    """Carries one worker's word of deaths, and its jobs' logs. It redials while anything is watched there."""

    def __init__(self, control: Control, worker: WorkerSpec) -> None:
        self._control, self._worker = control, worker
        self.watchers: dict[str, ActorRef] = {}
        self._line: Line | None = None

    def watch(self, ref: ActorRef) -> None:
        self.watchers[ref.job] = ref
        if self._line:
            self._line.send(ref.watch_message())
        else:
            self._dial()

    def unwatch(self, ref: ActorRef) -> None:
        if self.watchers.pop(ref.job, None):
            self.send(m.Unwatch(ref.job))

    def send(self, message: m.Message) -> None:
        if self._line:
            self._line.send(message)

    def _dial(self) -> None:
        control, access = self._control, self._control.access
        if self._line or not self.watchers:
            return
        target = worker_target(self._worker, access.address, access.call_secret)
        peer = f"the worker on {self._worker.hostname}"
        self._line = Line(control.pump.reactor, control.pump.context, target, peer, self._on_message, self._on_close)
        for ref in self.watchers.values():
            self._line.send(ref.watch_message())

    def _on_message(self, message: m.Message) -> None:
        if isinstance(message, m.Reported) and (ref := self.watchers.get(message.report.job)):
            ref.on_report(message.report)
        elif isinstance(message, m.Log) and (ref := self.watchers.get(message.job)):
            ref.on_log(message, self)

    def _on_close(self, error: ClusterError) -> None:
        self._line = None
        for ref in list(self.watchers.values()):
            ref.on_worker_unreachable()
        self._control.pump.reactor.later(0.5, self._dial)

    def close(self) -> None:
        self.watchers.clear()
        if self._line:
            self._line.close()
            self._line = None
