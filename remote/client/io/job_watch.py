"""Hear from workers directly, without the master, of actors' deaths and of their output.

All of this runs on the I/O thread.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass

from remote.access.find_master import Access
from remote.client.cluster.location import is_same_attempt
from remote.client.output import Printer
from remote.client.threads.io_thread import IoThread
from remote.client.threads.task_thread import TaskThread
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.records import Report, Route
from remote.transport.backoff import Backoff
from remote.transport.connection import Connection
from remote.transport.routing import Router
from remote.transport.session import worker_target


class WorkerConnections:
    """A client's connections to workers, and the thread that prints the output that comes over them."""

    def __init__(self, io_thread: IoThread, access: Access, router: Router, client_id: str) -> None:
        self.io_thread, self.access, self.router, self.client_id = io_thread, access, router, client_id
        self.by_worker: dict[str, WorkerConnection] = {}
        self.printer = Printer()
        self.output_thread: TaskThread | None = None

    def show_logs(self, shown: bool) -> None:
        self.printer.muted = not shown
        if shown and not self.output_thread:
            self.output_thread = TaskThread("xparl-output")

    def connection_to(self, route: Route) -> WorkerConnection:
        if route.worker.id not in self.by_worker:
            self.by_worker[route.worker.id] = WorkerConnection(self, route)
        return self.by_worker[route.worker.id]

    def close_unused(self) -> None:
        for worker, connection in list(self.by_worker.items()):
            if not connection.watches:
                self.by_worker.pop(worker).close()


@dataclass
class JobWatch:
    """Follows one job from worker to worker. `on_change` is called when its output ends or its worker is cut off."""

    workers: WorkerConnections
    job: str
    label: str
    on_report: Callable[[Report], None]
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        self.logs_shown = threading.Event()
        self.logs_shown.set()
        self._route: Route | None = None
        self._connection: WorkerConnection | None = None
        self._log_offsets: dict[str, int] = {}

    @property
    def is_cut_off(self) -> bool:
        return self._connection is not None and self._connection.is_down

    def follow(self, route: Route, with_logs: bool) -> None:
        # A watch that began before the process ran is renewed, since the worker may not have known the job then.
        if self._route and self._route.place.pid and is_same_attempt(self._route, route):
            return
        connection = self.workers.connection_to(route)
        if connection is not self._connection:  # on the same connection, the worker knows what log it has sent
            self.close()
        self._route, self._connection = route, connection
        if with_logs and self.workers.output_thread:
            self.logs_shown.clear()
        connection.watch(self)

    def request(self) -> m.Watch:
        assert self._route
        offset = None if self.logs_shown.is_set() else self._log_offsets.get(self._route.worker.storage, 0)
        return m.Watch(self.job, self._route.attempt, self.workers.client_id, offset)

    def kill(self, why: str) -> None:
        if self._connection and self._route:
            self._connection.send(m.Kill(self.job, self._route.attempt, why))

    def on_log(self, log: m.Log) -> None:
        route, connection, output_thread = self._route, self._connection, self.workers.output_thread
        if not (route and connection and output_thread):
            return
        self._log_offsets[route.worker.storage] = log.next_offset

        def shown() -> None:
            if not log.final:
                connection.send(m.LogTaken(self.job))
            elif self._route is route:
                self.logs_shown.set()
                self.on_change()

        output_thread.add(self.workers.printer.show, f"{self.label} {self.job}", log.pieces, log.final)
        output_thread.add(self.workers.io_thread.loop.post, shown)

    def close(self) -> None:
        if self._connection:
            self._connection.unwatch(self)
        self._route = self._connection = None


class WorkerConnection:
    """The one connection to a worker. It is made again after a break, for as long as a job is watched there."""

    def __init__(self, workers: WorkerConnections, route: Route) -> None:
        self._io_thread, self._peer = workers.io_thread, f"the worker on {route.worker.hostname}"
        access = workers.access
        self.target = worker_target(route.worker, access.address, access.call_secret, route.place.silence_s)
        self._dial_function = workers.router.dial_function_for(route.worker)
        self.watches: dict[str, JobWatch] = {}
        self._connection: Connection | None = None
        self._backoff = Backoff()

    @property
    def is_down(self) -> bool:
        return self._connection is None

    def watch(self, watch: JobWatch) -> None:
        self.watches[watch.job] = watch
        if self._connection:
            self._connection.send(watch.request())
        else:
            self._dial()

    def unwatch(self, watch: JobWatch) -> None:
        if self.watches.get(watch.job) is watch:
            del self.watches[watch.job]
            self.send(m.Unwatch(watch.job))

    def send(self, message: m.Message) -> None:
        if self._connection:
            self._connection.send(message)

    def _dial(self) -> None:
        if self._connection or not self.watches:
            return
        loop, context = self._io_thread.loop, self._io_thread.context
        self._connection = Connection(
            loop, context, self.target, self._peer, self._on_message, self._on_close, self._dial_function
        )
        for watch in self.watches.values():
            self._connection.send(watch.request())

    def _on_message(self, message: m.Message) -> None:
        self._backoff.reset()
        if isinstance(message, m.Reported) and message.report.job in self.watches:
            self.watches[message.report.job].on_report(message.report)
        elif isinstance(message, m.Log) and message.job in self.watches:
            self.watches[message.job].on_log(message)

    def _on_close(self, error: ClusterError) -> None:
        self._connection = None
        for watch in list(self.watches.values()):
            watch.on_change()
        self._io_thread.loop.later(self._backoff.next_delay_s(), self._dial)

    def close(self) -> None:
        self.watches.clear()
        if self._connection:
            self._connection.close()
            self._connection = None
