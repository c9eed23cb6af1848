"""Run the client's state machine on the I/O thread: feed it messages and time, and carry out its actions."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from remote.access.find_master import Access
from remote.access.value_transfer import ValueTransfer
from remote.calls.pickling import errors
from remote.client import hosted_actor
from remote.client.cluster import actions as a
from remote.client.cluster.attachment import Attachment
from remote.client.cluster.client_state import ClientState
from remote.client.cluster.lending_state import LendingState
from remote.client.io.job_watch import WorkerConnections
from remote.client.io.lending_driver import LendingDriver
from remote.client.threads.io_thread import IoThread
from remote.client.threads.task_thread import TaskThread
from remote.client.values.claims import OnClose, OnMessage
from remote.client.values.owner import ValueOwner
from remote.client.values.shared import OwnedValues
from remote.client.write_back import FileDownloader
from remote.credentials import tokens
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.records import WorkerSpec, printable
from remote.system import host
from remote.transport import sockets
from remote.transport.backoff import Backoff
from remote.transport.connection import Connection, TransportError
from remote.transport.routing import Router, Routing
from remote.transport.session import Session, master_target, worker_target

_TICK_S = 0.25
"""Each tick counts as this long, however late it is, so a stall of the client's own is not blamed on the master."""


class ClusterDriver:
    def __init__(self, io_thread: IoThread, access: Access, routing: Routing, master_can_return: bool) -> None:
        self.io_thread, self.access = io_thread, access
        self.router = Router(io_thread.loop, io_thread.context, routing)
        self.client_id = f"c{tokens.new_id()}"
        script = printable(sys.argv[0] if getattr(sys, "argv", None) else "")
        attach = m.Attach(self.client_id, 0, host.hostname(), os.getpid(), script, host.pid_namespace())
        master, job = Attachment(str(access.address), attach), os.environ.get("XPARL_JOB_ID", "")
        lending = LendingState(master, in_job=bool(job), is_actor=hosted_actor.is_this_process(job))
        self.state = ClientState(master, master_can_return, lending)
        self.lending = LendingDriver(io_thread.loop, self.state, self._after_event)
        self.performers: dict[str, Callable[[a.ActorAction], None]] = {}
        """For each actor's job, the function that carries out its actions."""
        self.workers = WorkerConnections(io_thread, access, self.router, self.client_id)
        self.closed = False
        self._master: Connection | None = None
        self._performing = self._ticking = False
        self.answers = TaskThread("xparl-answers")
        self._uploads = TaskThread("xparl-uploads")
        self._uploading: dict[str, list[Callable[[ClusterError | None], None]]] = {}
        self._upload_backoff = Backoff()
        self.downloader = FileDownloader(access, routing, self._uploads)
        owner = ValueOwner(io_thread, self.client_id, self._dial_worker, partial(self.post, self.apply, self.state.ask))
        self.values = OwnedValues(owner, ValueTransfer(access, routing), self._uploads)
        io_thread.loop.post(self.apply, self.state.master.dial)

    def post(self, action: Callable[..., object], *args: Any) -> None:
        """Run the action on the I/O thread, if that still runs. Any thread may call this."""
        if not (self.closed or self.io_thread.orphaned):
            self.io_thread.loop.post(action, *args)

    def apply(self, event: Callable[..., object], *args: Any) -> None:
        """Give a state machine an event, and carry out the actions that follow from it."""
        event(*args)
        self._after_event()

    def _after_event(self) -> None:
        self._perform_all()
        self._tick_later()
        self.lending.note_change()

    def _tick_later(self) -> None:
        if not self._ticking:
            self._ticking = True
            self.io_thread.loop.later(_TICK_S, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        if self.state.tick(_TICK_S):
            self._tick_later()
        self._perform_all()
        self.lending.note_change()
        self.lending.look()

    def _perform_all(self) -> None:
        if self._performing:  # an action has caused an event, whose own actions wait their turn
            return
        self._performing, actions = True, self.state.master.actions
        try:
            while actions:
                job, action = actions.popleft()
                if isinstance(action, a.ClientAction):
                    self._perform(action)
                elif job in self.performers:
                    self.performers[job](action)
        finally:
            self._performing = False

    def _perform(self, action: a.ClientAction) -> None:
        match action:
            case a.TellMaster(message, on_answer):
                self.send(message, partial(self.apply, on_answer) if on_answer else None)
            case a.LearnCluster(welcome):
                self.router.routing.learn(welcome)
            case a.DialMaster(delay_s):
                if self._master:
                    self._master.close()
                self.io_thread.loop.later(delay_s, self._dial)
            case a.HangUpOnMaster() if self._master:
                self._master.close(linger_ms=200)

    def send(self, message: m.Message, on_answer: a.OnAnswer | None = None) -> None:
        assert self._master
        self._master.send(message, on_answer)

    def _dial(self) -> None:
        if self.state.error:
            return
        address, timeout_s = self.access.address, self.state.master.settings.client_timeout_s
        # The client must not give up first, since the master takes the end of a connection for the client's death.
        target = master_target(address, self.access.token, 1.25 * timeout_s + 2)
        peer = f"the master at {address}"
        self._master = Connection(
            self.io_thread.loop, self.io_thread.context, target, peer, self._on_message, self._on_close
        )
        self.apply(self.state.connecting)

    def _dial_worker(self, worker: WorkerSpec, on_message: OnMessage, on_close: OnClose) -> tuple[Connection, str]:
        timeout_s = self.state.master.settings.connection_timeout_s
        target = worker_target(worker, self.access.address, self.access.call_secret, timeout_s)
        loop, context, peer = self.io_thread.loop, self.io_thread.context, f"the worker on {worker.hostname}"
        dial_function = self.router.dial_function_for(worker)
        return Connection(loop, context, target, peer, on_message, on_close, dial_function), target.endpoint

    def _on_message(self, message: m.Message) -> None:
        self.apply(self.state.handle, message)
        if isinstance(message, m.JobUpdate) and message.state == "queued" and self.state.lending.in_job:
            self.lending.look_soon()

    def _on_close(self, error: ClusterError) -> None:
        is_lasting = not isinstance(error, TransportError) or error.kind == "denied"
        self.apply(self.state.disconnected, str(error) if is_lasting else "")

    def upload(self, digest: str, data: bytes, then: Callable[[ClusterError | None], None]) -> None:
        """Send a blob to the master, on a thread and a connection of its own, so that it holds up nothing else."""

        def run() -> None:
            outcome = None
            try:
                with Session.with_master(self.access.address, self.access.token) as session:
                    session.upload(digest, data)
            except ClusterError as error:
                outcome = error
            except Exception as error:  # such as running out of descriptors, which must not leave actors waiting
                outcome = ClusterError(f"its shipped files could not be sent to the master: {errors.summary(error)}")
            delay_s = self._upload_backoff.next_delay_s() if isinstance(outcome, TransportError) else 0
            self.io_thread.loop.post(self.io_thread.loop.later, delay_s, lambda: finish(outcome))

        def finish(error: ClusterError | None) -> None:
            for callback in self._uploading.pop(digest):
                callback(error)

        if digest not in self._uploading:
            self._uploads.add(run)
        self._uploading.setdefault(digest, []).append(then)

    def release_in_child(self) -> None:
        """After a fork, let go of the parent's connections, or the master and workers would not see the parent die."""
        endpoints = {connection.target.endpoint for connection in self.workers.by_worker.values()}
        sockets.close_inherited({*endpoints, *self.values.owner.endpoints(), f"tcp://{self.access.address}"})

    def close(self, why: str = "this client has disconnected") -> None:
        for connection in self.workers.by_worker.values():
            connection.close()
        self.values.close()
        self.apply(self.state.close, why)
        self.router.close()
        self._uploads.add(self.downloader.close)
        self._uploads.close(timeout_s=0)
        self.answers.close(timeout_s=0)
