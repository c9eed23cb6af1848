"""One process's membership of one cluster."""

from __future__ import annotations

import math
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as NoAnswer
from typing import Any

from remote.access.find_master import Access
from remote.client.creator import Trees
from remote.client.embedded import EmbeddedCluster
from remote.client.futures import ErrorFactory
from remote.client.io.actor_ref import ActorRef
from remote.client.io.control import Control
from remote.client.io.creation import Creation
from remote.client.io.io_thread import IoThread, TaskThread
from remote.client.io.waiting import wait_until
from remote.client.output import Printer, notice
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.records import Interface, JobSpec, Route
from remote.resources import format_duration
from remote.shipping.files.selection import FileSelection
from remote.transport.routing import Routing
from remote.transport.session import ways_into

_SWEEP_S = 10.0
_FAREWELL_S = 6.0
"""For idle actors to run `__del__`, and then again for their last output to arrive."""
_ANSWER_S = 30.0


class Lease:
    """Held by each of an actor's handles in this process. Its end is that of the last of them."""

    __slots__ = ("__weakref__", "client", "link", "ref")

    def __init__(self, client: Client, ref: ActorRef) -> None:
        self.client, self.ref, self.link = client, ref, ref.link
        ref.lease = weakref.ref(self)

    def __del__(self) -> None:
        self.client._post(self.ref.on_dropped, self.client._lock)


class Client:
    """What `connect` returns. As a context manager it disconnects at the end of the block."""

    def __init__(
        self,
        access: Access,
        shipment: FileSelection,
        show_logs: bool,
        embedded: EmbeddedCluster | None = None,
        ways: Routing | None = None,
    ) -> None:
        self._access = access._replace(address=access.address.resolved())
        self._shipment, self._show_logs, self._embedded = shipment, show_logs, embedded
        self._lock = threading.RLock()
        self._trees = Trees()
        self._closed = False
        self._pump = IoThread(self._on_internal_error)
        self._ways = ways or ways_into(self._access.address, access.token, lambda text: notice(f"warning: {text}"))
        self._control = Control(self._pump, self._access, self._ways, show_logs, restartable=embedded is None)
        self._monitor_url: str | None = None
        self._post(self._pump.reactor.every, _SWEEP_S, self._sweep)

    @property
    def client_id(self) -> str:
        """This client's id, as `xparl status` shows it."""
        return self._control.client_id

    @property
    def actor_num(self) -> int:
        """How many of the actors that this client created have not ended."""
        return sum(1 for ref in self._refs() if ref.creation and not (ref.link.fault or ref.freed.is_set()))

    @property
    def monitor_url(self) -> str | None:
        """This client's page in the cluster's monitor, if the cluster has one."""
        welcome = self._control.welcome
        base = welcome.settings.monitor_url if welcome else self._monitor_url
        return f"{base}/#/clients/{self.client_id}" if base else None

    def disconnect(self, timeout: float | str = 10) -> None:
        """See `remote.disconnect`."""
        from remote.client import connect

        connect.end(self, timeout)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.disconnect()

    def __repr__(self) -> str:
        return f"<xparl client {self.client_id} of {self._access.address}>"

    # For the rest of the package

    def _renew(self, shipment: Callable[[FileSelection | None], FileSelection], show_logs: bool) -> Client:
        """The program has connected again."""
        self._shipment, self._show_logs = shipment(self._shipment), show_logs
        if self._control.printer:
            self._control.printer[1].muted = not show_logs
        elif show_logs:
            self._control.printer = TaskThread("xparl-output"), Printer()
        return self

    def _post(self, action: Callable[..., object], *args: Any) -> None:
        if not (self._closed or self._pump.orphaned):
            self._pump.reactor.post(action, *args)

    def _refs(self) -> list[ActorRef]:
        return list(self._control.actors.values())

    def _create(self, spec: JobSpec, blobs: dict[str, bytes]) -> Lease:
        """The caller sends the constructor, and then has `ref.begin` run."""
        ref = ActorRef(
            self._control, spec.id, spec.label, spec.interface, creation=Creation(self._control, spec, blobs)
        )
        self._control.actors[spec.id] = ref
        return Lease(self, ref)

    def _lease(self, job: str, label: str, interface: Interface, route: Route | None) -> Lease:
        with self._lock:
            ref = self._control.actors.get(job)
            if ref is None:
                self._control.actors[job] = ref = ActorRef(self._control, job, label, interface, route)
            return ref.lease() or Lease(self, ref)

    def _ask(self, question: m.Message, timeout_s: float = _ANSWER_S) -> m.Message:
        """Put a question that is safe to repeat to the master, waiting a while for it if it is away."""
        answer: Future[m.Message] = Future()
        deadline, control = time.monotonic() + timeout_s, self._control

        def attempt() -> None:
            if control.failure:
                answer.set_exception(ClusterError(control.failure))
            elif control.attached:
                control.send(question, lambda got: retry() if isinstance(got, ClusterError) else answer.set_result(got))
            else:
                retry()

        def retry() -> None:
            if time.monotonic() < deadline:
                self._pump.reactor.later(0.02, attempt)

        self._post(attempt)
        try:
            return answer.result(timeout_s)
        except NoAnswer:
            raise ClusterError(f"the master at {self._access.address} is unreachable") from None

    def _sweep(self) -> None:
        self._control.sweep()
        for ref in self._refs():
            ref.link.service()

    def _on_internal_error(self, error: Exception) -> None:
        """Whoever waits on the pump must not wait for ever."""
        notice(f"internal error; please report it:\n{''.join(traceback.format_exception(error))}")
        if not self._control.failure:
            self._control.failure = f"the client failed with {error!r}"
            self._control.close()

    def _close(self, timeout_s: float) -> None:
        try:
            self._wind_down(timeout_s)
            self._control.homecoming.wait()
        finally:
            refs = self._refs()
            self._on_pump(self._control.close)
            self._closed = True
            self._pump.close()
            self._trees.close()
            for ref in refs:
                ref.construction = None
                ref.link.fault = ref.link.fault or ErrorFactory(
                    lambda: ClusterError("not connected: the client has disconnected")
                )
            if self._control.printer:
                self._control.printer[0].close(timeout_s=2)
            if self._embedded:
                self._embedded.close()

    def _wind_down(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        refs = self._refs()
        owned = [ref for ref in refs if ref.is_owned]
        for ref in owned:
            if not ref.shared and ref.creation and ref.creation.spec.name is None:  # no other actor can need it
                self._post(ref.stop, timeout_s)
        links = [ref.link for ref in refs]
        while any(map(_is_busy, refs)) and time.monotonic() < deadline:
            wait_until(links, lambda: not any(map(_is_busy, refs)), min(deadline, time.monotonic() + 0.1))
        busy = list(filter(_is_busy, owned))
        self._kill(busy, timeout_s)
        for ref in owned:
            self._post(ref.stop, timeout_s)
        deadline = max(deadline, time.monotonic() + _FAREWELL_S)
        for ref in owned:
            ref.await_end(deadline, _FAREWELL_S)
        for ref in refs:
            if ref.answering.mirrored and not ref.is_owned:
                where = ref.answering.mirrored.worker.hostname
                notice(f"what {ref.link.title} writes from now on waits on {where}; `xparl fetch {ref.job}` brings it")
        self._kill([ref for ref in owned if not (ref.freed.is_set() or ref.link.fault or ref in busy)], timeout_s)
        if self._control.attached:
            _wait_for([event for ref in owned for event in (ref.freed, ref.logs_shown)], time.monotonic() + _FAREWELL_S)
            try:
                self._ask(m.Detach(), timeout_s=2)
            except ClusterError:  # the master will see the connection close
                pass
        else:
            _wait_for([ref.logs_shown for ref in owned], time.monotonic() + 1)

    def _kill(self, refs: list[ActorRef], timeout_s: float) -> None:
        if refs and not (
            self._embedded and self._control.failure
        ):  # those of a dead embedded cluster have gone with it
            names = ", ".join(ref.link.title for ref in refs[:5]) + (", ..." if len(refs) > 5 else "")
            which = "1 actor that is" if len(refs) == 1 else f"{len(refs)} actors that are"
            notice(f"killing {which} still busy after a grace period of {format_duration(timeout_s)}: {names}")
        for ref in refs:
            for future in list(ref.link.pending.values()):
                future._abandon()
            self._post(ref.kill, "was killed because it was still busy when its client disconnected")

    def _on_pump(self, action: Callable[[], object]) -> None:
        done = threading.Event()
        self._post(action)
        self._post(done.set)
        done.wait()


def _is_busy(ref: ActorRef) -> bool:
    return not (ref.link.is_idle or ref.is_unborn)


def _wait_for(events: list[threading.Event], deadline: float) -> None:
    for event in events:
        event.wait(None if deadline == math.inf else max(deadline - time.monotonic(), 0))
