"""Run one actor's state machine: feed it what calls, connections and workers report, and carry out its actions."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from remote.calls import stream as s
from remote.calls.channel import CallerChannel
from remote.client import call_log
from remote.client.cluster import actions as a
from remote.client.cluster.actions import Do, ErrorSpec
from remote.client.cluster.actor_state import ActorState
from remote.client.cluster.phases import WAIT_REASONS
from remote.client.futures import ErrorFactory, FutureObject, abandon, error_of, listen
from remote.client.io.actor_connector import ActorConnector
from remote.client.io.call_queue import CallQueue
from remote.client.io.cluster_driver import ClusterDriver
from remote.client.io.iterators import RemoteIterator
from remote.client.io.job_watch import JobWatch
from remote.client.io.question_handler import QuestionHandler
from remote.client.output import notice
from remote.client.threads import activity
from remote.client.values.shared import OwnedValues
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.records import Interface, JobSpec, Route
from remote.transport.connection import TransportError

_CHECK_S = 0.5


@dataclass
class Creation:
    """What only an actor's creator has."""

    spec: JobSpec
    blobs: dict[str, bytes]
    """The shipped files and code, by digest, until the master has accepted the request."""
    answered: Future[None] = field(default_factory=Future)
    """Done once the master has accepted the request, or the actor has failed."""
    existing: m.Actor | None = None
    """The actor that the master has found under the name, in place of making this one. It is set before `answered`."""
    quiet: bool = False
    """True while the actor's wait for resources holds nobody up, so that the user is not warned of it."""
    pins: object = None
    """Shared memory among the constructor's arguments, which must outlast the actor's start."""


class ActorDriver:
    """A driver enters itself in `drivers`, the client's table, and leaves it once nothing more can happen to the actor.

    Any thread may read `state`, but only the I/O thread changes it.
    """

    def __init__(
        self,
        cluster: ClusterDriver,
        drivers: dict[str, ActorDriver],
        job: str,
        label: str,
        interface: Interface,
        route: Route | None = None,
        creation: Creation | None = None,
    ) -> None:
        self._cluster, self.job, self.label, self.interface, self.creation = cluster, job, label, interface, creation
        spec = creation.spec if creation else None
        self.state = ActorState(cluster.state.master, self, job, interface.max_restarts, route, spec)
        self.call_queue = CallQueue(cluster.io_thread, self, job, f"{label} ({job})", interface.concurrency)
        self.construction: FutureObject[Any] | None = None
        self.deferred_start: FutureObject[None] | None = None
        """If the constructor has inputs, this is done once the actor has been requested."""
        self.lease: Callable[[], Any] = lambda: None
        """A weak reference to the `Lease` that the actor's handles share."""
        self.shared = False
        """A handle has been pickled, so other processes may still want the actor when this one no longer does."""
        self.freed = threading.Event()
        """The job has ended and its resources are free, or this client will never hear of it again."""
        self._located = threading.Event()
        self.questions = QuestionHandler(cluster, job, self.call_queue, self.state.location)
        self.on_question = self.questions.on_question
        on_report = partial(self._report, self.state.reported)
        self.watch = JobWatch(cluster.workers, job, label, on_report, self._forget_if_over)
        on_open, on_error = partial(self._report, self.state.connected), partial(self._report, self.state.unreachable)
        self._connector = ActorConnector(cluster, self.call_queue, job, on_open, on_error)
        self._drivers = drivers
        cluster.performers[job], drivers[job] = self._perform, self

    @property
    def route(self) -> Route | None:
        return self.state.location.route

    @property
    def last_route(self) -> Route | None:
        return self.state.location.last_route

    @property
    def values(self) -> OwnedValues:
        return self._cluster.values

    @property
    def is_owned(self) -> bool:
        """Whether the actor ends with this client."""
        return self.creation is not None and not self.creation.spec.detached

    @property
    def is_private(self) -> bool:
        """Whether no other process can have a handle of this client's actor, or find it by name."""
        return self.creation is not None and self.is_owned and not self.shared and self.creation.spec.name is None

    @property
    def has_ended(self) -> bool:
        return self.freed.is_set() or self.call_queue.error is not None

    @property
    def has_calls(self) -> bool:
        pending = self.call_queue.pending
        held = (call.future for call in list(self.call_queue.held.values()))
        if any(future not in (None, self.construction) for future in held):
            return True
        return len(pending) > 1 or list(pending.values()) not in ([], [self.construction])

    @property
    def is_constructing(self) -> bool:
        return self.construction is not None and not self.construction._is_settled()

    @property
    def is_awaited(self) -> bool:
        return self.creation is not None and not self.creation.quiet

    @property
    def is_mirrored(self) -> bool:
        return self.questions.mirrored is not None

    def awaited_jobs(self) -> list[str]:
        """Return what `locate` waits for."""
        return [] if self._located.is_set() else [self.job]

    def wait_reason(self) -> str:
        """Say why a call has no outcome yet."""
        return WAIT_REASONS.get(type(self.state.phase), "")

    def new_iterator(self, seq: int) -> RemoteIterator:
        """Make the result of the call `seq`, which returned an iterator."""
        return RemoteIterator(self.call_queue, seq)

    def new_value(self, body: bytes) -> object:
        """Take on a result that the actor has left with its worker."""
        return self._cluster.values.of_result(body, f"a result of actor {self.call_queue.title}")

    # Events from any thread

    def begin(self) -> None:
        """Start the state machine. The actor's creator must have queued the constructor's call first."""
        self._cluster.post(self._begin)

    def stop(self, grace_s: float | None = None) -> None:
        self._cluster.post(self._report, self.state.stop, grace_s)

    def kill(self, why: str) -> None:
        self._cluster.post(self._report, self.state.kill, why)

    def abandon_construction(self) -> None:
        """Do not print the constructor's error if nobody reads it."""
        if self.construction:
            abandon(self.construction)

    # Events on the I/O thread

    def _report(self, event: Callable[..., object], *args: Any) -> None:
        if self._drivers.get(self.job) is self:  # a forgotten actor has nothing left to decide
            self._cluster.apply(event, *args)

    def _begin(self) -> None:
        if self.construction:
            listen(self.construction, lambda _: self._cluster.io_thread.loop.post(self._on_constructed))
        self._report(self._cluster.state.add, self.state)

    def on_connection_needed(self) -> None:
        """The call queue has something to send, and no connection."""
        self._report(self.state.call_queued)

    def on_times(self, record: s.CallRecord) -> None:
        """The actor has said when some calls ran."""
        if route := self.last_route:
            call_log.add_methods(call_log.process_of(self.job, self.label, route), record)

    def on_seal_offered(self, offer: bytes, channel: CallerChannel) -> None:
        """The actor offers a sealed connection beside `channel`. Any thread may call this."""
        self._cluster.post(self._connector.seal, offer, channel)

    def on_broken(self, channel: CallerChannel, why: str) -> None:
        """The call queue has found its connection broken, and has stopped using it."""
        if channel is self._connector.channel:  # otherwise the client has hung up meanwhile, and dealt with the calls
            self._report(self.state.connection_broke, self._connector.explain(why))

    def _on_constructed(self) -> None:
        if self.construction and error_of(self.construction) and not self.call_queue.error:
            if self.interface.max_restarts:  # the master would restart an actor that only exited
                self._report(self.state.kill, "failed in its constructor")
            else:
                self._report(self.state.stop)

    def _on_uploaded(self, error: ClusterError | None) -> None:
        if error is None or isinstance(error, TransportError):  # the master then asks again for what it lacks
            self._report(self.state.submit)
        else:
            self._report(self.state.give_up, ErrorSpec(ClusterError, f"cannot start: {error}"))

    def on_dropped(self, lock: threading.RLock) -> None:
        """The last handle in this process has gone. `lock` keeps new handles from being made."""
        if self.creation:
            self._let_go_of_construction()
            if self.is_private:
                self._report(self.state.stop)
        elif not self.call_queue.is_idle or (self.state.stopping and not self.freed.is_set()):
            self._cluster.io_thread.loop.later(_CHECK_S, lambda: self.on_dropped(lock))
        else:
            with lock:
                if self.lease() is None:
                    self._connector.hang_up()
                    # An iterator can outlive the handles, and its next step must not wait for ever.
                    text = "is no longer connected, since this process has dropped its last handle to it"
                    self._fail_calls(a.FailCalls("all", ErrorSpec(ClusterError, text)))
                    self._forget()

    # The state machine's actions

    def _perform(self, action: a.ActorAction) -> None:
        match action:
            case Do.SUBMIT if self.creation:
                try:
                    self._cluster.send(m.Submit(self.creation.spec))
                except ClusterError as error:
                    self._report(self.state.give_up, ErrorSpec(ClusterError, f"cannot be requested: {error}"))
            case a.UploadBlob(digest) if self.creation and digest in self.creation.blobs:
                self._cluster.upload(digest, self.creation.blobs[digest], self._on_uploaded)
            case a.UploadBlob():
                self._on_uploaded(ClusterError("the master has lost its shipped files"))
            case a.NoteExisting(actor) if self.creation:
                self.creation.existing = actor
            case Do.NOTE_ACCEPTED:
                self._note_answered()
            case Do.NOTE_LOCATED:
                self._located.set()
            case Do.NOTE_UNLOCATED:
                self._located.clear()
            case Do.NOTE_FREED:
                self.questions.on_ended(lost=True)
                self.freed.set()
            case a.WatchAttempt(route):
                self.watch.follow(route, with_logs=self.creation is not None)
            case a.ConnectToActor(route):
                self._connector.connect(route)
            case Do.GREET:
                self.call_queue.tell(s.CREATE)
            case a.SendStop(grace_s):
                self.call_queue.tell(s.STOP, "" if grace_s is None else str(grace_s))
            case a.KillOnWorker(why):
                self.watch.kill(why)
            case Do.READ_REPLIES:
                self._cluster.io_thread.adopt_now(self.call_queue)
            case Do.HANG_UP:
                self._connector.hang_up()
            case a.CollectFiles(lost):
                self.questions.on_ended(lost)
                if lost:
                    self.watch.logs_shown.set()
            case Do.ABANDON_CONSTRUCTOR:
                self.abandon_construction()
            case a.FailCalls():
                self._fail_calls(action)
            case a.Notify(text):
                notice(text)
        self._forget_if_over()

    def _fail_calls(self, action: a.FailCalls) -> None:
        error = self._error(action.error)
        if action.which == "all" and self.construction:  # the constructor's own error explains more
            error = error_of(self.construction) or error
            if self.has_calls:  # they report the error, if they are never read
                self.abandon_construction()
        if action.which == "attempt" and self.construction in self.call_queue.in_doubt:
            self.call_queue.repeat_construction(self.construction)
        if action.which in ("unsent", "all"):
            self.call_queue.fail_unsent(error, for_good=action.which == "all")
        if action.which != "unsent":
            self.call_queue.fail_sent(error)
        if action.which == "all":
            self._note_answered()
            self._located.set()

    def _note_answered(self) -> None:
        if self.creation and not self.creation.answered.done():
            self.creation.blobs = {}
            self.creation.answered.set_result(None)

    def _error(self, error: ErrorSpec) -> ErrorFactory:
        return ErrorFactory.saying(error.kind, f"actor {self.call_queue.title} {error.text}")

    def _forget_if_over(self) -> None:
        if self.freed.is_set() and self.watch.is_cut_off:
            self.watch.logs_shown.set()
        if self.freed.is_set() and self.call_queue.error and self.watch.logs_shown.is_set():
            self._forget()

    def _forget(self) -> None:
        self.watch.close()
        if self._drivers.get(self.job) is self:
            del self._cluster.performers[self.job], self._drivers[self.job]
            self._cluster.state.actors.pop(self.job, None)
        self._let_go_of_construction()

    def _let_go_of_construction(self) -> None:
        """If the constructor failed and no call was ever told, dropping its future prints the error."""
        if self.call_queue.error and self.lease() is None:
            self.construction = None

    # Waits, on the user's threads

    def locate(self) -> Route:
        """Return where the actor runs or, after its end, where it last ran."""
        self._cluster.post(self._report, self.state.follow)
        absent_s = 0.0
        with activity.blocked((self,)):
            while not self._located.wait(_CHECK_S):
                absent_s = 0.0 if self._cluster.state.master.is_present else absent_s + _CHECK_S
                if absent_s and self.route:
                    break
                if absent_s > self.state.locate_timeout_s:
                    raise self._error(self.state.not_located()).make()
        if self.last_route:
            return self.last_route
        assert self.call_queue.error
        raise self.call_queue.error.tell()

    def await_end(self, deadline: float, margin_s: float) -> bool:
        """Say whether the actor was freed in time. One that waits for its threads gets `margin_s` after that wait."""
        while not self.freed.is_set():
            left_s = max(deadline, self.questions.lingers_until + margin_s) - time.monotonic()
            if left_s <= 0:
                return False
            self.freed.wait(min(left_s, 3600))
        return True
