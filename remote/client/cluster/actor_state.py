"""One actor's state machine in a client. Each public method is an event, and `phases` explains the states."""

from __future__ import annotations

import math
from collections import deque
from typing import Protocol

from remote.client.cluster import actions as a
from remote.client.cluster import phases as p
from remote.client.cluster.actions import Do, ErrorSpec
from remote.client.cluster.attachment import Attachment
from remote.client.cluster.location import Location, is_same_attempt
from remote.client.cluster.start_wait import StartWait
from remote.exceptions import ActorDiedError, ClusterError, ResourceError
from remote.protocol import messages as m
from remote.protocol.records import Cause, Ending, JobSpec, Report, Route, printable
from remote.protocol.retries import Policy
from remote.resources import format_duration

LOCATE_TIMEOUT_S = 300.0
"""How long a client that does not know the actor's `start_timeout` waits for an absent master to locate it."""
_INTERRUPTED_S = 2.0
_DRAINING_S: dict[Cause, float] = {"finished": 5.0, "crashed": 0.25, "cancelled": 0.25}
"""The longest wait for the connection to close. An attempt that ended in any other way sends no more replies."""
_RELAYED_DRAINING_S = 300.0
"""The relay closes a connection only after its last byte, which can take long on a slow network."""
_FORGOTTEN = Ending("lost", "was lost: the master has no record of this attempt, as after a power cut")
_ERRORS: dict[Cause, type[Exception]] = {"no_room": ResourceError, "not_started": ClusterError}


class Calls(Protocol):
    """What the state machine may read of the calls to the actor, which the user's threads make."""

    @property
    def has_calls(self) -> bool:
        """Some call other than the constructor has no outcome yet."""

    @property
    def is_constructing(self) -> bool:
        """This client has called the constructor, which has no outcome yet."""

    @property
    def is_awaited(self) -> bool:
        """Somebody is held up until the actor starts."""

    @property
    def is_mirrored(self) -> bool:
        """The running attempt asks this client for files whenever it needs one."""


class ActorState:
    """`spec` is the actor's request if this client creates it, and None if the handle came from elsewhere."""

    def __init__(
        self, master: Attachment, calls: Calls, job: str, max_restarts: int, route: Route | None, spec: JobSpec | None
    ) -> None:
        self._master, self._calls, self.job, self._spec = master, calls, job, spec
        self._restarts = Policy(max_restarts)
        self.phase: p.Phase = p.Submitting() if spec else p.Unconnected() if route else p.Locating()
        self.story: deque[type[p.Phase]] = deque([type(self.phase)], maxlen=16)
        """The latest phases, for debugging."""
        self.location = Location(route, route)
        self.blobs = tuple(spec.blobs) if spec else ()
        self.is_held_back = False
        """The request must not be sent yet, since it could overtake an earlier one."""
        self.stopping = False
        """This client has asked for the actor's end."""
        self.refusal = ""
        """Why this client cannot end the actor."""
        self._start_wait = StartWait(master, spec) if spec else None
        self._followed = spec is not None
        """The master is asked about a handle from elsewhere only once the handle is used."""
        self._has_unsent = False
        self._cancel_reason = ""
        self._freed_in_s = math.inf
        """The time left until the actor's resources are taken to be free. It is zero once they are."""
        self._master_absent_s = 0.0

    @property
    def is_unborn(self) -> bool:
        """The actor waits for room, and no call has been made to it."""
        return self.location.queued and not self._calls.has_calls

    @property
    def needs_master(self) -> bool:
        """The client waits for the master to say where the actor runs, or that it has gone."""
        is_unlocated = self._followed and not (self.location.confirmed or isinstance(self.phase, p.Ended))
        return self._freed_in_s > 0 and (is_unlocated or self.stopping or bool(self._cancel_reason))

    @property
    def has_timeout(self) -> bool:
        return isinstance(self.phase, p.Interrupted | p.Draining) or 0 < self._freed_in_s < math.inf

    @property
    def locate_timeout_s(self) -> float:
        return self._spec.start_timeout_s if self._spec else LOCATE_TIMEOUT_S

    def not_located(self) -> ErrorSpec:
        waited, address = format_duration(self.locate_timeout_s), self._master.address
        return ErrorSpec(ResourceError, f"was not found running in {waited}: the master at {address} is absent")

    # Events from the user

    def follow(self) -> None:
        """The handle is used, so the client must keep up with where the actor runs."""
        if not self._followed:
            self._followed = True
            self._master.tell(m.Follow(self.job))
        self._proceed()

    def call_queued(self) -> None:
        """There is something to send. An open connection has taken it already."""
        self._has_unsent = not isinstance(self.phase, p.Connected | p.Draining)
        self.follow()

    def stop(self, grace_s: float | None = None) -> None:
        """End the actor after the calls that were made. `grace_s` is how long its threads may take to finish."""
        if not self.stopping:
            self.stopping = True
            self._do(a.SendStop(grace_s))
            self._cancel_if_unborn()
            self._cancel_if_unusable()

    def kill(self, why: str) -> None:
        self.stopping = True
        self.follow()
        self._cancel(why)

    def give_up(self, error: ErrorSpec) -> None:
        """Fail all calls to an actor that may well be alive, and have it killed."""
        self._end(error)
        self._cancel(printable(f"was given up on by its client: it {error.text}"))

    # Events from the master

    def submit(self) -> None:
        if isinstance(self.phase, p.Submitting) and self._master.attached and not self.is_held_back:
            self._do(Do.SUBMIT)

    def attached(self) -> None:
        """The master remembers nothing that was said over an earlier connection."""
        if isinstance(self.phase, p.Submitting):
            self.submit()
        elif self._followed:
            self._master.tell(m.Follow(self.job))

    def handle(self, message: m.JobUpdate | m.Declined | m.NeedBlobs | m.Existing) -> None:
        match message:
            case m.JobUpdate():
                self._update(message)
            case m.NeedBlobs() if isinstance(self.phase, p.Submitting):
                self._do(a.UploadBlob(message.digests[0]))
            case m.Existing() if isinstance(self.phase, p.Submitting):
                self._use_existing(message.actor)
            case m.Declined():
                self.refusal = "" if self._spec else message.text
                kind = ValueError if message.code == "name_taken" else ClusterError
                self._end(ErrorSpec(kind, f"was refused: {message.text}"))
                self._free()

    def cluster_gone(self, why: str) -> None:
        if not (isinstance(self.phase, p.Draining) and self.phase.final):  # the actor's own end explains more
            self._end(ErrorSpec(ClusterError, f"cannot be reached: {why}"))
        self._free()

    def _use_existing(self, actor: m.Actor) -> None:
        self._do(a.NoteExisting(actor))
        self._do(Do.ABANDON_CONSTRUCTOR)
        self._end(ErrorSpec(ActorDiedError, f"was not made, since actor {actor.job} has its name"))
        self._free()
        # A repeat of the request may be on its way, and would make an actor if the name had become free meanwhile.
        self._master.tell(m.CancelJobs([self.job]))
        self._master.ended.append(self.job)

    def _update(self, update: m.JobUpdate) -> None:
        final = update.state not in ("queued", "running")
        self.location.queued = update.state == "queued"
        if isinstance(self.phase, p.Submitting):
            self._enter(p.Locating())
            self._do(Do.NOTE_ACCEPTED)
        if update.ending:
            self._attempt_ended(update.ended_attempt, update.ending, final)
        if update.route and not self.location.is_reported_ended(update.route):
            self._attempt_runs(update.route)
            self._decide_if_unreachable(update.worker_is_away)
        if final:
            self._free()
            if self._spec or self.stopping:
                self._master.ended.append(self.job)
        elif self.stopping:
            self._cancel_if_unborn()

    def _attempt_runs(self, route: Route) -> None:
        known = self.location.route
        if known and not is_same_attempt(known, route):
            self._attempt_ended(known.attempt, _FORGOTTEN, final=False)
        self.location.note_route(route)
        self._start_wait = None
        self._do(Do.NOTE_LOCATED)
        self._proceed()
        if self._spec or self.stopping:
            self._cancel_if_unusable()

    def _decide_if_unreachable(self, worker_is_away: bool) -> None:
        """The master gives up on a worker that stays away and then restarts the actor, so the calls wait for that."""
        phase = self.phase
        if not (isinstance(phase, p.Connecting) and phase.error):
            return
        if worker_is_away:
            phase.error, phase.unanswered_s = None, 0.0
        else:
            self._do(Do.HANG_UP)
            self._fail_unsent(phase.error)

    # Events from the worker and from the connection

    def reported(self, report: Report) -> None:
        latest = self.location.last_route
        if not (report.ending and latest and latest.attempt == report.attempt):
            return
        self.location.reported_ended = latest
        self._attempt_ended(report.attempt, report.ending, final=False)
        is_over = isinstance(self.phase, p.Ended) or (self.stopping and isinstance(self.phase, p.Draining))
        if report.gone and is_over:
            if self._master.is_present:  # it will say when the resources are free, unless it has just stalled
                self._freed_in_s = min(self._freed_in_s, latest.place.silence_s)
            else:
                self._free_without_master()

    def connected(self, relayed: bool) -> None:
        self._has_unsent = False
        self._enter(p.Connected(relayed))

    def unreachable(self, text: str, is_denied: bool) -> None:
        """`is_denied` says that the actor has refused the token, so that trying again is of no use."""
        phase, route, error = self.phase, self.location.route, ErrorSpec(ClusterError, text)
        if is_denied or route is None or not isinstance(phase, p.Connecting):
            self._fail_unsent(error, greets=False)
        elif not phase.for_calls:  # a call that was made meanwhile gets a whole timeout of its own
            phase.for_calls = self._waits_to_send()
            self._do(a.ConnectToActor(route))
        elif self._would_restart(route) and phase.unanswered_s <= self.locate_timeout_s:
            phase.error = error
            phase.unanswered_s += route.place.silence_s
            self._master.tell(m.Follow(self.job))
            self._do(a.ConnectToActor(route))
        else:
            self._fail_unsent(error)

    def connection_broke(self, why: str) -> None:
        if isinstance(self.phase, p.Draining):
            self._leave_attempt(self.phase.error, self.phase.final)
        elif isinstance(self.phase, p.Connected):
            self._do(Do.HANG_UP)
            self._enter(p.Interrupted(why, _INTERRUPTED_S))

    # Time

    def tick(self, elapsed_s: float) -> None:
        phase = self.phase
        if isinstance(phase, p.Interrupted | p.Draining):
            phase.left_s -= elapsed_s
            if phase.left_s < 0:
                self._time_out(phase)
        if self._freed_in_s > elapsed_s:
            self._freed_in_s -= elapsed_s
        elif self._freed_in_s:
            self._free_without_master()
        if self._start_wait:
            self._wait_for_start(self._start_wait, elapsed_s)
        if self._master.is_present or not self.needs_master:
            self._master_absent_s = 0.0
        elif not isinstance(self.phase, p.Draining):
            self._master_absent_s += elapsed_s
            self._do_without_master()

    def _time_out(self, phase: p.Interrupted | p.Draining) -> None:
        if isinstance(phase, p.Draining):
            self._leave_attempt(phase.error, phase.final)
        else:
            doubt = "Calls that were under way may or may not have run, and are not sent again"
            error = ErrorSpec(ClusterError, f"lost its connection ({phase.why}). {doubt}")
            self._lose_calls(a.FailCalls("sent", error))

    def _wait_for_start(self, wait: StartWait, elapsed_s: float) -> None:
        wait.tick(elapsed_s, self._calls.is_awaited)
        if wait.is_overdue and (isinstance(self.phase, p.Submitting) or not self._master.is_present):
            waited, address = format_duration(self.locate_timeout_s), self._master.address
            self.give_up(ErrorSpec(ResourceError, f"did not start in {waited}: the master at {address} is absent"))

    def _do_without_master(self) -> None:
        """Nothing may wait for ever on a master that might never return."""
        route = self.location.route
        if self.stopping and route is None and not self._calls.has_calls:
            if self._calls.is_constructing:
                self._do(Do.ABANDON_CONSTRUCTOR)
            self._cancel("was destroyed")
        if self._cancel_reason:
            self._do(a.KillOnWorker(self._cancel_reason))
            if route is None or self._master_absent_s > route.place.silence_s:
                if route or not (self.location.ended_attempt or self._spec):
                    self.refusal = "neither the master nor its worker answers. The master will be told if it returns"
                self._end(ErrorSpec(ActorDiedError, self._cancel_reason))
                self._free()
        elif route or self._start_wait or not (self._calls.has_calls or self._calls.is_constructing):
            self._master_absent_s = 0.0
        elif self._master_absent_s > self.locate_timeout_s:
            self._master_absent_s = 0.0
            self._fail_unsent(self.not_located())

    # Transitions

    def _enter(self, phase: p.Phase) -> None:
        before, after = type(self.phase), type(phase)
        self.story.append(after)
        assert after in p.TRANSITIONS[before], f"actor {self.job} went {' > '.join(s.__name__ for s in self.story)}"
        self.phase = phase

    def _do(self, action: a.ActorAction) -> None:
        self._master.actions.append((self.job, action))

    def _proceed(self) -> None:
        """If an attempt is known to run, watch it. Connect to it if there is something to send."""
        route = self.location.route
        if route is None or isinstance(self.phase, p.Draining):
            return
        self._do(a.WatchAttempt(route))
        if isinstance(self.phase, p.Locating):
            self._enter(p.Unconnected())
            if self._spec and (route.attempt > 1 or not self._calls.is_constructing):
                self._do(Do.GREET)
        if isinstance(self.phase, p.Unconnected) and self._has_unsent:
            self._enter(p.Connecting(self._waits_to_send()))
            self._do(a.ConnectToActor(route))

    def _waits_to_send(self) -> bool:
        return self._calls.has_calls or self._calls.is_constructing or self.stopping

    def _would_restart(self, route: Route) -> bool:
        return not self.stopping and self._restarts.decide("lost", retries_used=route.attempt - 1) != "stop"

    def _fail_unsent(self, error: ErrorSpec, greets: bool = True) -> None:
        self._has_unsent = False
        self._lose_calls(a.FailCalls("unsent", error), greets)

    def _lose_calls(self, failing: a.FailCalls, greets: bool = True) -> None:
        """The handle stays usable, unless the actor now cannot be built or told to stop."""
        if self._calls.is_constructing or self.stopping:
            self.give_up(failing.error)
            return
        self._do(failing)
        if not isinstance(self.phase, p.Locating):
            self._enter(p.Unconnected())
            # A restarted actor may still be starting. Like a mirrored one, it then waits until its creator is back.
            if greets and self._spec and (self._restarts.retries or self._calls.is_mirrored):
                self._do(Do.GREET)
        self._proceed()

    def _attempt_ended(self, attempt: int, ending: Ending, final: bool) -> None:
        if not self.location.note_ending(attempt, ending, final):
            return
        self._do(a.CollectFiles(lost=ending.cause == "lost"))
        if isinstance(self.phase, p.Ended):
            return
        self._do(Do.NOTE_UNLOCATED)
        where = f"on {self.location.last_route.worker.hostname} " if self.location.last_route else ""
        last_lines = f". Its last stderr lines:\n{ending.stderr}" if ending.stderr else ""
        error = ErrorSpec(_ERRORS.get(ending.cause, ActorDiedError), f"{where}{ending.text}{last_lines}")
        final = final or self._restarts.decide(ending.cause, retries_used=attempt - 1) == "stop"
        match self.phase:
            case p.Connected(relayed) if ending.cause in _DRAINING_S:
                is_slow = relayed and ending.cause == "finished"
                self._enter(p.Draining(error, final, _RELAYED_DRAINING_S if is_slow else _DRAINING_S[ending.cause]))
                self._do(Do.READ_REPLIES)
            case p.Draining() if ending.cause in _DRAINING_S:
                self.phase.error, self.phase.final = error, final
            case _:
                self._leave_attempt(error, final)

    def _leave_attempt(self, error: ErrorSpec, final: bool) -> None:
        if final or self.stopping:
            if not final:
                self._cancel("was destroyed")
            self._end(error)
            return
        self._do(Do.HANG_UP)
        self._do(a.FailCalls("attempt", error))
        if not isinstance(self.phase, p.Locating):
            self._enter(p.Locating())
        self._proceed()

    def _end(self, error: ErrorSpec) -> None:
        if not isinstance(self.phase, p.Ended):
            self._enter(p.Ended())
            self._start_wait = None
            self._do(Do.HANG_UP)
            self._do(a.FailCalls("all", error))

    def _free(self) -> None:
        if self._freed_in_s:
            self._freed_in_s = 0.0
            self._do(Do.NOTE_FREED)

    def _free_without_master(self) -> None:
        """If the worker is lost before it can tell the master of the actor's end, the master would restart it."""
        if self._spec or self.stopping:
            self._cancel("was destroyed")
        self._free()

    def _cancel_if_unborn(self) -> None:
        """An actor need not be built only to be ended."""
        if self.is_unborn:
            self._do(Do.ABANDON_CONSTRUCTOR)
            self._cancel("was destroyed before it started")

    def _cancel_if_unusable(self) -> None:
        """After a power cut, the master can run an actor again whose calls this client has failed for good."""
        if isinstance(self.phase, p.Ended) and self.location.route:
            self._cancel("was given up on by its client")

    def _cancel(self, why: str) -> None:
        if self._cancel_reason:
            return
        self._cancel_reason = why
        if isinstance(self.phase, p.Submitting):  # if the request is on its way, the cancellation follows it
            self._end(ErrorSpec(ActorDiedError, why))
        self._master.ask(m.Cancel(self.job, why), self._cancel_answered)
        self._do(a.KillOnWorker(why))  # the master may be absent

    def _cancel_answered(self, answer: m.Message | ClusterError) -> None:
        if isinstance(answer, m.Refused):
            self._end(ErrorSpec(ClusterError, f"cannot be ended: {answer.text}"))
            self._free()
