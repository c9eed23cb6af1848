"""The working part of a client: its threads, its connections and its actors. Users see it only through `Client`."""

from __future__ import annotations

import contextlib
import threading
import time
import traceback
import weakref
from concurrent.futures import Future
from concurrent.futures import TimeoutError as NoAnswer

from remote.access.find_master import Access
from remote.client.embedded import EmbeddedCluster
from remote.client.futures import ErrorFactory, abandon
from remote.client.io.actor_driver import ActorDriver, Creation
from remote.client.io.cluster_driver import ClusterDriver
from remote.client.output import notice
from remote.client.project_server import TreeCache
from remote.client.threads.io_thread import IoThread
from remote.client.threads.waiting import wait_until
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.records import Interface, JobSpec, Route
from remote.resources import format_duration
from remote.shipping.files.selection import FileSelection
from remote.transport.routing import Routing
from remote.transport.session import routing_for

_SWEEP_S = 10.0
_EXIT_S = 6.0
"""How long idle actors get to run `__del__`. Their last output then gets as long again to arrive."""
_ANSWER_S = 30.0


class Lease:
    """All of an actor's handles in this process share one lease, so the lease is collected with the last of them."""

    __slots__ = ("__weakref__", "call_queue", "client", "driver")

    def __init__(self, client: ClientCore, driver: ActorDriver) -> None:
        self.client, self.driver, self.call_queue = client, driver, driver.call_queue
        # `__del__` would run while the weak reference still leads here, so the I/O thread could find the lease alive.
        post, lock = client.cluster.post, client._lock
        driver.lease = weakref.ref(self, lambda _: post(driver.on_dropped, lock))


class ClientCore:
    """What the rest of the package needs of a client. Any thread may call its methods."""

    def __init__(
        self,
        access: Access,
        file_selection: FileSelection,
        show_logs: bool,
        embedded: EmbeddedCluster | None = None,
        routing: Routing | None = None,
    ) -> None:
        self.access = access = access._replace(address=access.address.resolved())
        self.embedded, self.trees = embedded, TreeCache()
        self.monitor_url: str | None = None
        self._lock = threading.RLock()
        self._drivers: dict[str, ActorDriver] = {}
        self.io_thread = IoThread(self._on_internal_error)
        self.routing = routing or routing_for(access.address, access.token, lambda text: notice(f"warning: {text}"))
        self.cluster = ClusterDriver(self.io_thread, access, self.routing, master_can_return=embedded is None)
        self.configure(file_selection, show_logs)
        self.cluster.post(self.io_thread.loop.every, _SWEEP_S, self._sweep)

    def configure(self, file_selection: FileSelection, show_logs: bool) -> None:
        """Set what a later call of `connect` may change."""
        self.file_selection, self.show_logs = file_selection, show_logs
        self.cluster.workers.show_logs(show_logs)

    @property
    def error(self) -> str:
        """Why this client can never reach its master again, or an empty text."""
        return self.cluster.state.error

    @property
    def is_master_present(self) -> bool:
        return self.cluster.state.master.is_present

    def drivers(self) -> list[ActorDriver]:
        return list(self._drivers.values())

    def create(self, spec: JobSpec, blobs: dict[str, bytes]) -> Lease:
        """Return the lease of a new actor. The caller must queue the constructor, and then call `driver.begin`."""
        creation = Creation(spec, blobs)
        return Lease(
            self, ActorDriver(self.cluster, self._drivers, spec.id, spec.label, spec.interface, None, creation)
        )

    def lease(self, job: str, label: str, interface: Interface, route: Route | None) -> Lease:
        """Return the lease of an actor that exists already."""
        with self._lock:
            driver = self._drivers.get(job)
            if driver is None:
                driver = ActorDriver(self.cluster, self._drivers, job, label, interface, route)
                driver.begin()
            return driver.lease() or Lease(self, driver)

    def ask(self, question: m.Message, timeout_s: float = _ANSWER_S) -> m.Message:
        """Put a question that is safe to repeat to the master, waiting a while for the master if it is away."""
        answer: Future[m.Message | ClusterError] = Future()
        cluster, on_answer = self.cluster, answer.set_result
        cluster.post(cluster.apply, cluster.state.ask, question, on_answer)
        try:
            got = answer.result(timeout_s)
        except NoAnswer:
            raise ClusterError(f"the master at {self.access.address} is unreachable") from None
        finally:
            cluster.post(cluster.state.master.withdraw, on_answer)
        if isinstance(got, ClusterError):
            raise got
        return got

    def wait_for_files(self) -> None:
        """Wait until the files that ended actors wrote on other machines have been downloaded."""
        self.cluster.downloader.wait()

    def _sweep(self) -> None:
        self.cluster.workers.close_unused()
        self.cluster.values.owner.close_unused()
        for driver in self.drivers():
            driver.call_queue.service()

    def _on_internal_error(self, error: Exception) -> None:
        """Fail all calls, since those who wait for the I/O thread might otherwise wait for ever."""
        notice(f"internal error; please report it:\n{''.join(traceback.format_exception(error))}")
        if not self.error:
            self.cluster.close(f"the client failed with {error!r}")

    def close(self, timeout_s: float) -> None:
        self.cluster.lending.leave()
        try:
            self._end_actors(timeout_s)
            self.wait_for_files()
        finally:
            drivers, closed = self.drivers(), threading.Event()
            self.cluster.post(self.cluster.close)
            self.cluster.post(closed.set)
            closed.wait()
            self.cluster.closed = True
            self.io_thread.close()
            self.trees.close()
            error = ErrorFactory.saying(ClusterError, "not connected: the client has disconnected")
            for driver in drivers:
                driver.construction = None
                driver.call_queue.error = driver.call_queue.error or error
            if self.cluster.workers.output_thread:
                self.cluster.workers.output_thread.close(timeout_s=2)
            if self.embedded:
                self.embedded.close()

    def _end_actors(self, timeout_s: float) -> None:
        """Give the calls under way `timeout_s`, end the actors that this client owns, and wait for their output."""
        deadline = time.monotonic() + timeout_s
        drivers = self.drivers()
        owned = [driver for driver in drivers if driver.is_owned]
        for driver in owned:
            if driver.is_private:  # the others must stay, since a busy actor may still call them
                driver.stop(timeout_s)
        call_queues = [driver.call_queue for driver in drivers]
        while any(map(_is_busy, drivers)) and time.monotonic() < deadline:
            wait_until(call_queues, lambda: not any(map(_is_busy, drivers)), min(deadline, time.monotonic() + 0.1))
        busy = list(filter(_is_busy, owned))
        self._kill(busy, timeout_s)
        for driver in owned:
            driver.stop(timeout_s)
        deadline = max(deadline, time.monotonic() + _EXIT_S)
        for driver in owned:
            driver.await_end(deadline, _EXIT_S)
        for driver in drivers:
            if driver.questions.mirrored and not driver.is_owned:
                title, where = driver.call_queue.title, driver.questions.mirrored.worker.hostname
                notice(f"what {title} writes from now on waits on {where}; `xparl fetch {driver.job}` brings it")
        self._kill([driver for driver in owned if not (driver.has_ended or driver in busy)], timeout_s)
        logs_shown = [driver.watch.logs_shown for driver in owned]
        if self.cluster.state.master.attached:
            _wait_for([driver.freed for driver in owned] + logs_shown, _EXIT_S)
            with contextlib.suppress(ClusterError):  # the master will see the connection close
                self.ask(m.Detach(), timeout_s=2)
        else:
            _wait_for(logs_shown, 1)

    def _kill(self, drivers: list[ActorDriver], timeout_s: float) -> None:
        gone_already = self.embedded and self.error  # the actors died with their embedded cluster
        if drivers and not gone_already:
            names = ", ".join(driver.call_queue.title for driver in drivers[:5]) + (", ..." if len(drivers) > 5 else "")
            which = "1 actor that is" if len(drivers) == 1 else f"{len(drivers)} actors that are"
            notice(f"killing {which} still busy after a grace period of {format_duration(timeout_s)}: {names}")
        for driver in drivers:
            for future in list(driver.call_queue.pending.values()):
                abandon(future)
            driver.kill("was killed because it was still busy when its client disconnected")


def _is_busy(driver: ActorDriver) -> bool:
    return not (driver.call_queue.is_idle or driver.state.is_unborn)


def _wait_for(events: list[threading.Event], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    for event in events:
        event.wait(max(deadline - time.monotonic(), 0))
