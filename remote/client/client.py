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
from remote.client.io.actor_ref import ActorRef, Creation
from remote.client.io.control import Control
from remote.client.io.io_thread import IoThread, TaskThread
from remote.client.io.waiting import wait_until
from remote.client.output import Printer, notice
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.records import Interface, JobSpec, Route
from remote.resources import format_duration
from remote.shipping.files.selection import FileSelection
from remote.transport.routing import Routing
from remote.transport.session import routing_for

_SWEEP_S = 10.0
_FAREWELL_S = 6.0
"""For idle actors to run `__del__`, and then again for their last output to arrive."""
_ANSWER_S = 30.0


class Lease:
    """Held by each of an actor's handles in this process. Its end is that of the last of them."""

    __slots__ = ("__weakref__", "call_queue", "client", "ref")

    def __init__(self, client: Client, ref: ActorRef) -> None:
        self.client, self.ref, self.call_queue = client, ref, ref.call_queue
        ref.lease = weakref.ref(self)

    def __del__(self) -> None:
        self.client._post(self.ref.on_dropped, self.client._lock)


class Client:
    """What `connect` returns. As a context manager it disconnects at the end of the block."""

    def __init__(
        self,
        access: Access,
        file_selection: FileSelection,
        show_logs: bool,
        embedded: EmbeddedCluster | None = None,
        routing: Routing | None = None,
    ) -> None:
        self._access = access._replace(address=access.address.resolved())
        self._file_selection, self._show_logs, self._embedded = file_selection, show_logs, embedded
        self._lock = threading.RLock()
        self._trees = Trees()
        self._closed = False
        self._io_thread = IoThread(self._on_internal_error)
        self._routing = routing or routing_for(
            self._access.address, access.token, lambda text: notice(f"warning: {text}")
        )
        self._control = Control(self._io_thread, self._access, self._routing, show_logs, restartable=embedded is None)
        self._monitor_url: str | None = None
        self._post(self._io_thread.loop.every, _SWEEP_S, self._sweep)

    @property
    def client_id(self) -> str:
        """This client's id, as `xparl status` shows it."""
        return self._control.client_id

    @property
    def actor_num(self) -> int:
        """How many of the actors that this client created have not ended."""
        return sum(1 for ref in self._refs() if ref.creation and not (ref.call_queue.error or ref.freed.is_set()))

    @property
    def monitor_url(self) -> str | None:
        """This client's page in the cluster's monitor, if the cluster has one."""
        welcome = self._control.state.master.welcome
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

    def _renew(self, file_selection: Callable[[FileSelection | None], FileSelection], show_logs: bool) -> Client:
        """The program has connected again."""
        self._file_selection, self._show_logs = file_selection(self._file_selection), show_logs
        if self._control.printer:
            self._control.printer[1].muted = not show_logs
        elif show_logs:
            self._control.printer = TaskThread("xparl-output"), Printer()
        return self

    def _post(self, action: Callable[..., object], *args: Any) -> None:
        if not (self._closed or self._io_thread.orphaned):
            self._io_thread.loop.post(action, *args)

    def _refs(self) -> list[ActorRef]:
        return list(self._control.actors.values())

    def _create(self, spec: JobSpec, blobs: dict[str, bytes]) -> Lease:
        """The caller sends the constructor, and then has `ref.begin` run."""
        ref = ActorRef(self._control, spec.id, spec.label, spec.interface, creation=Creation(spec, blobs))
        self._control.actors[spec.id] = ref
        return Lease(self, ref)

    def _lease(self, job: str, label: str, interface: Interface, route: Route | None) -> Lease:
        with self._lock:
            ref = self._control.actors.get(job)
            if ref is None:
                self._control.actors[job] = ref = ActorRef(self._control, job, label, interface, route)
                self._post(ref.begin)
            return ref.lease() or Lease(self, ref)

    def _ask(self, question: m.Message, timeout_s: float = _ANSWER_S) -> m.Message:
        """Put a question that is safe to repeat to the master, waiting a while for it if it is away."""
        answer: Future[m.Message | ClusterError] = Future()
        control, on_answer = self._control, answer.set_result
        self._post(control.apply, control.state.ask, question, on_answer)
        try:
            got = answer.result(timeout_s)
        except NoAnswer:
            raise ClusterError(f"the master at {self._access.address} is unreachable") from None
        finally:
            self._post(control.state.master.withdraw, on_answer)
        if isinstance(got, ClusterError):
            raise got
        return got

    def _sweep(self) -> None:
        self._control.sweep()
        for ref in self._refs():
            ref.call_queue.service()

    def _on_internal_error(self, error: Exception) -> None:
        """Whoever waits on the pump must not wait for ever."""
        notice(f"internal error; please report it:\n{''.join(traceback.format_exception(error))}")
        if not self._control.state.error:
            self._control.close(f"the client failed with {error!r}")

    def _close(self, timeout_s: float) -> None:
        try:
            self._wind_down(timeout_s)
            self._control.downloader.wait()
        finally:
            refs = self._refs()
            self._on_io_thread(self._control.close)
            self._closed = True
            self._io_thread.close()
            self._trees.close()
            for ref in refs:
                ref.construction = None
                ref.call_queue.error = ref.call_queue.error or ErrorFactory(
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
        call_queues = [ref.call_queue for ref in refs]
        while any(map(_is_busy, refs)) and time.monotonic() < deadline:
            wait_until(call_queues, lambda: not any(map(_is_busy, refs)), min(deadline, time.monotonic() + 0.1))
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
                notice(
                    f"what {ref.call_queue.title} writes from now on waits on {where}; "
                    f"`xparl fetch {ref.job}` brings it"
                )
        self._kill([ref for ref in owned if not (ref.freed.is_set() or ref.call_queue.error or ref in busy)], timeout_s)
        if self._control.state.master.attached:
            _wait_for(
                [event for ref in owned for event in (ref.freed, ref.watch.logs_shown)], time.monotonic() + _FAREWELL_S
            )
            try:
                self._ask(m.Detach(), timeout_s=2)
            except ClusterError:  # the master will see the connection close
                pass
        else:
            _wait_for([ref.watch.logs_shown for ref in owned], time.monotonic() + 1)

    def _kill(self, refs: list[ActorRef], timeout_s: float) -> None:
        gone_already = self._embedded and self._control.state.error  # the actors died with their embedded cluster
        if refs and not gone_already:
            names = ", ".join(ref.call_queue.title for ref in refs[:5]) + (", ..." if len(refs) > 5 else "")
            which = "1 actor that is" if len(refs) == 1 else f"{len(refs)} actors that are"
            notice(f"killing {which} still busy after a grace period of {format_duration(timeout_s)}: {names}")
        for ref in refs:
            for future in list(ref.call_queue.pending.values()):
                future._abandon()
            self._post(ref.kill, "was killed because it was still busy when its client disconnected")

    def _on_io_thread(self, action: Callable[[], object]) -> None:
        done = threading.Event()
        self._post(action)
        self._post(done.set)
        done.wait()


def _is_busy(ref: ActorRef) -> bool:
    return not (ref.call_queue.is_idle or ref.state.is_unborn)


def _wait_for(events: list[threading.Event], deadline: float) -> None:
    for event in events:
        event.wait(None if deadline == math.inf else max(deadline - time.monotonic(), 0))
