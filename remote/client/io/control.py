"""The client's connection to the master, and its set of connections to workers.

All of it runs on the pump's thread.
"""

from __future__ import annotations

import math
import os
import random
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from remote.access.find_master import Access
from remote.calls.pickling import errors
from remote.client.file_download import FileDownloader
from remote.client.io.io_thread import IoThread, TaskThread
from remote.client.io.watch import WorkerConnection
from remote.client.output import Printer
from remote.credentials import tokens
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.records import Route, Settings, printable
from remote.system import host
from remote.transport import sockets
from remote.transport.connection import Answer, Connection, TransportError
from remote.transport.event_loop import Timer
from remote.transport.routing import Router, Routing
from remote.transport.session import Session, master_target

if TYPE_CHECKING:
    from remote.client.io.actor_ref import ActorRef

_ABSENCE_STEP_S = 0.25
_jitter = random.SystemRandom()
"""Drawing from `random` itself would change the numbers of a seeded program."""
_ASK_S, _STALLED_S = 1.0, 4.0
"""A master that is needed and says nothing is asked for a sign of life, and later counts as absent."""


class Control:
    def __init__(
        self, io_thread: IoThread, access: Access, routing: Routing, show_logs: bool, restartable: bool
    ) -> None:
        self.io_thread, self.access, self._restartable = io_thread, access, restartable
        self.router = Router(io_thread.loop, io_thread.context, routing)
        self.client_id = f"c{tokens.new_id()}"
        self.actors: dict[str, ActorRef] = {}
        self.attached = False
        self.welcome: m.Welcome | None = None
        self.error = ""
        """Why this client can never reach its master again."""
        self.warned_at = -math.inf
        """When it last told the user why an actor waits."""
        self._master: Connection | None = None
        self._epoch = 0
        self._settings = Settings()
        self._absence: Timer | None = None
        self._silent_s = 0.0
        self._asked = False
        self._cancels: dict[str, tuple[str, Callable[[str], None]]] = {}
        """Those that the master has not confirmed. They outlast the actors' own records here."""
        self._workers: dict[str, WorkerConnection] = {}
        self.printer = (TaskThread("xparl-output"), Printer()) if show_logs else None
        self._uploads = TaskThread("xparl-uploads")
        self.answers = TaskThread("xparl-answers")
        self.downloader = FileDownloader(access, routing, self._uploads)
        self._uploading: dict[str, list[Callable[[ClusterError | None], None]]] = {}
        io_thread.loop.post(self._dial)

    # The master

    @property
    def is_present(self) -> bool:
        """Attached, and not stalled. The kernel keeps a frozen master's connection open, as ssh does a dead one's."""
        return self.attached and self._silent_s <= _STALLED_S

    def need_master(self) -> None:
        """Call it when an actor's `needs_master` may have become true."""
        self._absence = self._absence or self.io_thread.loop.later(_ABSENCE_STEP_S, self._count_absence)

    def send(self, message: m.Message, on_answer: Answer | None = None) -> None:
        """Lost if the master is away; what matters is said again by `on_attached`."""
        assert self._master
        self._master.send(message, on_answer)

    def cancel(self, job: str, why: str, on_refused: Callable[[str], None]) -> None:
        """Have the master end the job, now or when it returns."""

        def answered(answer: m.Message | ClusterError) -> None:
            if not isinstance(answer, ClusterError):
                self._cancels.pop(job, None)
            if isinstance(answer, m.Refused):
                on_refused(answer.text)

        self._cancels[job] = why, on_refused
        if self.attached:
            self.send(m.Cancel(job, why), answered)

    def _dial(self) -> None:
        if self.error:
            return
        address = self.access.address
        # We must not be the first to give up: the master takes the end of a connection for the death of its client.
        target = master_target(address, self.access.token, 1.25 * self._settings.client_timeout_s + 2)
        peer = f"the master at {address}"
        self._master = Connection(
            self.io_thread.loop, self.io_thread.context, target, peer, self._on_message, self._on_close
        )
        self._epoch += 1
        script = printable(sys.argv[0] if getattr(sys, "argv", None) else "")
        self._master.send(m.Attach(self.client_id, self._epoch, host.hostname(), os.getpid(), script), self._on_welcome)

    def _on_welcome(self, answer: m.Message | ClusterError) -> None:
        if isinstance(answer, m.Refused):
            self._give_up(answer.text)
        elif isinstance(answer, m.Welcome):
            assumed, self._settings = self._settings, answer.settings
            if self._master and not self.welcome and assumed.client_timeout_s != answer.settings.client_timeout_s:
                self._master.close()  # a connection's timeout is fixed, and we have no job yet to lose with it
                self._dial()
                return
            self.welcome, self.attached, self._silent_s = answer, True, 0.0
            self.router.routing.learn(answer)
            for ref in list(self.actors.values()):
                ref.on_attached()
            for job, cancel in list(self._cancels.items()):
                self.cancel(job, *cancel)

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
        elif not isinstance(error, TransportError) or error.kind == "denied":
            self._give_up(str(error))
        else:
            self.io_thread.loop.later(_jitter.uniform(0.05, 0.25), self._dial)
            self.need_master()

    def _count_absence(self) -> None:
        """In steps, so that a stall of our own counts for little."""
        self._absence = None
        refs = list(self.actors.values())
        if self.error or (self.attached and not self._asked and not any(ref.needs_master for ref in refs)):
            self._silent_s = 0.0
            return
        self.need_master()
        self._silent_s += _ABSENCE_STEP_S
        if self.attached and not self._asked and self._silent_s >= _ASK_S:
            self._asked = True
            self.send(m.Hello(), self._on_sign_of_life)
        if not self.is_present:
            for ref in refs:
                ref.on_master_absent(_ABSENCE_STEP_S)

    def _on_sign_of_life(self, _: m.Message | ClusterError) -> None:
        """We never hang up on a stalled master: when it woke, it would take that for our death."""
        if not self.is_present:
            for ref in list(self.actors.values()):
                ref.on_master_back()
        self._asked, self._silent_s = False, 0.0

    def _give_up(self, why: str) -> None:
        self.error, self.attached = self.error or why, False
        if self._master:
            self._master.close()
        for ref in list(self.actors.values()):
            ref.on_cluster_gone(self.error)

    def upload(self, digest: str, data: bytes, then: Callable[[ClusterError | None], None]) -> None:
        """On a connection of its own, so that it holds up nothing else."""

        def run() -> None:
            outcome = None
            try:
                with Session.with_master(self.access.address, self.access.token) as session:
                    session.upload(digest, data)
            except ClusterError as error:
                outcome = error
            except Exception as error:  # such as running out of descriptors; the actors would wait for ever
                outcome = ClusterError(f"its shipped files could not be sent to the master: {errors.summary(error)}")
            self.io_thread.loop.post(finish, outcome)

        def finish(error: ClusterError | None) -> None:
            for callback in self._uploading.pop(digest):
                callback(error)

        if digest not in self._uploading:
            self._uploads.add(run)
        self._uploading.setdefault(digest, []).append(then)

    # Workers

    def worker_connection(self, route: Route) -> WorkerConnection:
        if route.worker.id not in self._workers:
            self._workers[route.worker.id] = WorkerConnection(self, route)
        return self._workers[route.worker.id]

    def sweep(self) -> None:
        for worker, connection in list(self._workers.items()):
            if not connection.watches:
                self._workers.pop(worker).close()

    def release_in_child(self) -> None:
        """After a fork: let go of the parent's connections, or the master and workers would not see the parent die."""
        endpoints = {connection.target.endpoint for connection in self._workers.values()}
        sockets.disown({*endpoints, f"tcp://{self.access.address}"})

    def close(self) -> None:
        self.error = self.error or "this client has disconnected"
        for connection in self._workers.values():
            connection.close()
        if self._master:
            self._master.close(linger_ms=200)
        self._give_up(self.error)
        self.router.close()
        self._uploads.add(self.downloader.close)
        self._uploads.close(timeout_s=0)
        self.answers.close(timeout_s=0)
