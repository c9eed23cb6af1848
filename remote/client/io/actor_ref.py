"""What this process knows of one actor: where it is, whether it lives, and what its calls are told if it does not.

The methods run on the pump's thread.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from remote.calls import stream as s
from remote.calls.channel import CallerChannel
from remote.client.futures import ErrorFactory, FutureObject, UnreadError
from remote.client.io.answering import Answering
from remote.client.io.call_queue import CallQueue
from remote.client.io.control import Control
from remote.client.io.creation import Creation
from remote.client.io.dialler import Dialler
from remote.client.io.watch import JobWatch
from remote.exceptions import ActorDiedError, ClusterError, ResourceError
from remote.protocol import messages as m
from remote.protocol.records import Cause, Ending, Interface, Report, Route, printable
from remote.protocol.retries import Policy
from remote.resources import format_duration
from remote.transport.event_loop import Timer

_VERDICT_S = 2.0
"""How long a broken link waits to hear that the actor has died, before it reports only the break."""
_LAST_WORDS_S: dict[Cause, float] = {"finished": 5.0, "crashed": 0.25, "cancelled": 0.25}
"""Word of an end can overtake the actor's last replies. We wait this long, at most, for the link to close."""
_TIMEOUT_S = 300.0
"""How long those who do not know an actor's `start_timeout` wait for an absent master to say where it is."""
_ERRORS: dict[Cause, type[Exception]] = {"no_room": ResourceError, "not_started": ClusterError}


def no_lease() -> None:
    return None


class ActorRef:
    def __init__(
        self,
        control: Control,
        job: str,
        label: str,
        interface: Interface,
        route: Route | None = None,
        creation: Creation | None = None,
    ) -> None:
        self._control, self.job, self.label, self.interface = control, job, label, interface
        self._loop = control.io_thread.loop
        self.call_queue = CallQueue(control.io_thread, self, job, f"{label} ({job})", interface.concurrency)
        self.route = self.last_route = route
        self.creation = creation
        self.construction: FutureObject[Any] | None = None
        self.lease: weakref.ref[Any] | Callable[[], None] = no_lease
        self.shared = False
        """A handle has been pickled, so others may still want the actor when we no longer do."""
        self.freed = threading.Event()
        """The job has ended and its resources are free, or we shall never hear of it again."""
        self._dialler = Dialler(control, self.call_queue, job, lambda text: self._lose_calls(text, sent=False))
        self._watch = JobWatch(control, job, label, self._on_report, self._retire_if_over)
        self.answering = Answering(control, self)
        self.on_question = self.answering.on_question
        self.logs_shown = self._watch.logs_shown
        self.refusal = ""
        """Why we cannot end this actor."""
        self.preempted = False
        """Its latest attempt was ended to make room for another job."""
        self._located = threading.Event()
        """Set while we have current word of where the actor is, and after its end."""
        self._following = creation is not None
        self._begun = False
        self._queued = False
        self._stopping = False
        self._cancel_why = ""
        self._ended_attempt = 0
        self._greeted_attempt = 1
        self._death: tuple[ErrorFactory, bool] | None = None
        """Word of an end that calls have not yet been told, and whether it is for good."""
        self._timer: Timer | None = None
        self._timeout_s = creation.spec.start_timeout_s if creation else _TIMEOUT_S
        self._unaided_s = 0.0
        """For how long we have needed the master while it was absent."""
        if creation:
            creation.fail = self._fail

    @property
    def is_owned(self) -> bool:
        """Whether the actor ends with this client."""
        return self.creation is not None and not self.creation.spec.detached

    @property
    def is_unborn(self) -> bool:
        """It waits for room, and no call has been made to it."""
        return self._queued and self._is_uncalled

    @property
    def _is_uncalled(self) -> bool:
        pending = self.call_queue.pending
        return len(pending) <= 1 and list(pending.values()) in ([], [self.construction])

    @property
    def needs_master(self) -> bool:
        """To say where the actor is, or that it is gone."""
        ending = self._stopping or bool(self._cancel_why)
        return not self.freed.is_set() and (ending or (self._following and not self._located.is_set()))

    def begin(self) -> None:
        assert self.creation and self.construction
        self._begun = True
        self.construction._listen(lambda _: self._loop.post(self._on_constructed))
        self.creation.begin()
        self._control.need_master()
        if self._control.error:
            self.on_cluster_gone(self._control.error)

    # The master's word

    def on_master_back(self) -> None:
        self._unaided_s = 0.0

    def on_attached(self) -> None:
        self.on_master_back()
        if self.creation and not self.creation.answered.done():
            if self._begun:
                self.creation.submit()
        elif self._following:
            self._control.send(m.Follow(self.job))

    def on_master_absent(self, step_s: float) -> None:
        """Nothing may wait for ever on a master that might never return."""
        if self._death:
            return
        if self._stopping and self.route is None and self._is_uncalled:
            if self.construction and self.call_queue.pending:
                self.construction._abandon()
            self._cancel("was destroyed")
        if self._cancel_why and not self.freed.is_set():
            self._unaided_s += step_s
            self._watch.kill(self._cancel_why)
            if self.route is None or self._unaided_s > self.route.place.silence_s:
                if self.route or not (self._ended_attempt or self.creation):
                    self.refusal = "neither the master nor its worker answers. The master will be told if it returns"
                self._end_now(self._error(ActorDiedError, self._cancel_why))
                self._on_freed()
        elif self.route is None and self.call_queue.pending and (self._ended_attempt or not self.creation):
            self._unaided_s += step_s
            if self._unaided_s > self._timeout_s:
                self._unaided_s = 0.0
                self._lose_calls(self._not_found(), sent=False, kind=ResourceError)

    def _not_found(self) -> str:
        waited = format_duration(self._timeout_s)
        return f"was not found running in {waited}: the master at {self._control.access.address} is absent"

    def on_master(self, message: m.JobUpdate | m.Declined | m.NeedBlobs) -> None:
        if isinstance(message, m.NeedBlobs):
            if self.creation:
                self.creation.supply(message.digests)
        elif isinstance(message, m.Declined):
            self.refusal = "" if self.creation else message.text
            kind = ValueError if message.code == "name_taken" else ClusterError
            self._end_now(self._error(kind, f"was refused: {message.text}"))
            self._on_freed()
        else:
            self._on_update(message)

    def _on_update(self, update: m.JobUpdate) -> None:
        final = update.state not in ("queued", "running")
        self._queued = update.state == "queued"
        if self.creation:
            self.creation.acknowledge()
        if update.ending:
            self._on_ending(update.ended_attempt, update.ending, final)
        if update.route and update.route.attempt > self._ended_attempt:
            self.route = self.last_route = update.route
            self._located.set()
            if self.creation:
                self.creation.end()
            self._proceed()
        if final:
            self._on_freed()
        elif self._stopping:
            self._cancel_if_unborn()

    def on_cluster_gone(self, why: str) -> None:
        if not self._death or not self._death[1]:  # an end for good is better told, after the last replies
            self._end_now(self._error(ClusterError, f"cannot be reached: {why}"))
        self._on_freed()

    # The worker's word

    def _on_report(self, report: Report) -> None:
        if report.ending:
            self._on_ending(report.attempt, report.ending, final=False)
        if report.gone and (self._stopping or self.call_queue.error) and self.last_route:
            # The master says when the resources are free, unless it is absent or has stalled.
            self._loop.later(self.last_route.place.silence_s if self._control.is_present else 0, self.freed.set)

    # The link

    def on_wanted(self) -> None:
        if self._control.error:
            self.on_cluster_gone(self._control.error)
            return
        if not self._following:
            self._following = True
            self._control.need_master()
            if self._control.attached:
                self._control.send(m.Follow(self.job))
        self._proceed()

    def _proceed(self) -> None:
        """Watch and dial the actor, if there is reason to and nothing is in the way."""
        route = self.route
        if route is None or self._death:
            return
        self._watch.follow(route, with_logs=self.creation is not None)
        if self.creation and route.attempt > self._greeted_attempt:  # a restarted actor has questions for its creator
            self._greeted_attempt = route.attempt
            self.call_queue.tell(s.CREATE)
        if self.call_queue.has_unsent() and not (self._timer or self.call_queue.error):
            self._dialler.connect(route)

    def on_broken(self, channel: CallerChannel, why: str) -> None:
        if channel is not self._dialler.channel:  # we have hung up meanwhile, and dealt with its calls
            return
        why = self._dialler.explain(why)
        self._hang_up()
        if self._death:
            self._tell_death()
        elif not self.call_queue.error:
            text = f"lost its link ({why}). Calls that were under way may or may not have run, and are not sent again"
            self._after(_VERDICT_S, lambda: self._lose_calls(text, sent=True))

    def _lose_calls(self, text: str, sent: bool, kind: type[Exception] = ClusterError) -> None:
        unbuilt = self.construction is not None and not self.construction._is_settled()
        if unbuilt or self._stopping:
            self._fail(kind, text)
        elif sent:
            self.call_queue.fail_sent(self._error(kind, text))
            self._proceed()
        else:
            self.call_queue.fail_unsent(self._error(kind, text), for_good=False)

    def _after(self, delay_s: float, action: Callable[[], None]) -> None:
        def fire() -> None:
            self._timer = None
            action()

        self._timer = self._loop.later(delay_s, fire)

    def _hang_up(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._dialler.hang_up()

    # Ends

    def _on_ending(self, attempt: int, ending: Ending, final: bool) -> None:
        if attempt <= self._ended_attempt and not final:
            return
        self._ended_attempt = max(attempt, self._ended_attempt)
        if self.route and self.route.attempt > attempt and not final:
            return
        self.answering.on_ended(ending)
        self.route, self.preempted = None, ending.cause == "preempted"
        if self.call_queue.error:
            return
        self._located.clear()
        self._control.need_master()
        where = f"on {self.last_route.worker.hostname} " if self.last_route else ""
        last_lines = f". Its last stderr lines:\n{ending.stderr}" if ending.stderr else ""
        error = self._error(_ERRORS.get(ending.cause, ActorDiedError), f"{where}{ending.text}{last_lines}")
        for_good = final or Policy(self.interface.max_restarts).decide(ending.cause, attempt - 1) == "stop"
        waiting = self._death is not None
        self._death = error, for_good
        if ending.cause == "lost":
            self.logs_shown.set()
        if self._dialler.channel is None or ending.cause not in _LAST_WORDS_S:
            self._tell_death()
        elif not waiting:
            slow = ending.cause == "finished" and self._dialler.is_relayed  # the relay closes it after the last byte
            self._after(_TIMEOUT_S if slow else _LAST_WORDS_S[ending.cause], self._tell_death)
            self._control.io_thread.adopt_now(self.call_queue)

    def _tell_death(self) -> None:
        assert self._death
        (error, for_good), self._death = self._death, None
        if self._stopping and not for_good:
            self._cancel("was destroyed")
        if for_good or self._stopping:
            self._end_now(error)
        else:
            self._hang_up()
            if (
                self.construction in self.call_queue.in_doubt
            ):  # the next attempt builds it from what the master has stored
                self.call_queue.ask_again(self.construction, s.CREATE)
            self.call_queue.fail_sent(error)
            self._proceed()

    def _end_now(self, error: ErrorFactory) -> None:
        """Fail every call, now and from now on."""
        self._hang_up()
        self._death = None
        outcome = self.construction and self.construction._outcome
        error = self.call_queue.error or (outcome.error if type(outcome) is UnreadError else error)
        self.call_queue.fail_unsent(error, for_good=True)
        self.call_queue.fail_sent(error)
        self._located.set()
        if self.creation:
            self.creation.end()
        self._retire_if_over()

    def _error(self, kind: type[Exception], text: str) -> ErrorFactory:
        message = f"actor {self.call_queue.title} {text}"
        return ErrorFactory(lambda: kind(message))

    def _fail(self, kind: type[Exception], text: str) -> None:
        """Give up on an actor that may well be alive."""
        self._end_now(self._error(kind, text))
        self._cancel(printable(f"was given up on by its client: it {text}"))

    def _on_constructed(self) -> None:
        if self.construction and type(self.construction._outcome) is UnreadError and not self.call_queue.error:
            if self.interface.max_restarts:
                self._cancel("failed in its constructor")
            else:
                self.stop()

    def _on_freed(self) -> None:
        self.answering.on_ended(None)
        self.freed.set()
        self._retire_if_over()

    def _retire_if_over(self) -> None:
        if self.freed.is_set() and self._watch.is_cut_off:
            self.logs_shown.set()
        if self.freed.is_set() and self.call_queue.error and self.logs_shown.is_set():
            self._retire()

    def _retire(self) -> None:
        self._watch.close()
        if self._control.actors.get(self.job) is self:
            del self._control.actors[self.job]
        self._let_go_of_construction()

    def _let_go_of_construction(self) -> None:
        """If the constructor failed and no call was ever told, dropping its future prints the error."""
        if self.call_queue.error and self.lease() is None:
            self.construction = None

    # What the user asks

    def locate(self, post: Callable[[Callable[[], None]], None]) -> Route:
        """Unlike the rest, for the user's thread. After the actor's end it gives the last place."""
        post(self.on_wanted)
        absent_s = 0.0
        while not self._located.wait(0.5):
            absent_s = 0.0 if self._control.is_present else absent_s + 0.5
            if absent_s and self.route:
                break
            if absent_s > self._timeout_s:
                raise self._error(ResourceError, self._not_found()).make()
        if self.last_route:
            return self.last_route
        assert self.call_queue.error
        self.call_queue.error.told = True
        raise self.call_queue.error.make()

    def await_end(self, deadline: float, margin_s: float) -> bool:
        """For the user's thread. An actor that waits for its threads has `margin_s` from the end of that wait."""
        while (left_s := max(deadline, self.answering.lingers_until + margin_s) - time.monotonic()) > 0:
            if self.freed.wait(min(left_s, 3600)):
                break
        return self.freed.is_set()

    def stop(self, grace_s: float | None = None) -> None:
        """End the actor after the calls that were sent. `grace_s` is for its threads."""
        if not self._stopping:
            self._stopping = True
            self._control.need_master()
            self.call_queue.tell(s.STOP, "" if grace_s is None else str(grace_s))
            self._cancel_if_unborn()

    def kill(self, why: str) -> None:
        self._stopping = True
        self.on_wanted()
        self._cancel(why)

    def _cancel_if_unborn(self) -> None:
        """It need not be built only to be ended."""
        if self.is_unborn:
            if self.construction:
                self.construction._abandon()
            self._cancel("was destroyed before it started")

    def _cancel(self, why: str) -> None:
        if self._cancel_why:
            return
        self._cancel_why = why
        self._control.need_master()
        if self.creation and not self.creation.answered.done():
            self.creation.end()  # submit it no more; if the master has it already, the Cancel below follows it
            self._end_now(self._error(ActorDiedError, why))
        self._control.cancel(self.job, why, self._on_cancel_refused)
        self._watch.kill(why)  # the master may be absent, or stalled

    def _on_cancel_refused(self, text: str) -> None:
        self._end_now(self._error(ClusterError, f"cannot be ended: {text}"))
        self._on_freed()

    def on_dropped(self, lock: threading.RLock) -> None:
        """The last handle in this process has gone."""
        if self.creation:
            self._let_go_of_construction()
            if not (self.shared or self.creation.spec.detached or self.creation.spec.name is not None):
                self.stop()
        elif not self.call_queue.is_idle or (self._stopping and not self.freed.is_set()):
            self._loop.later(0.5, lambda: self.on_dropped(lock))
        else:
            with lock:
                if self.lease() is None:
                    self._hang_up()
                    self._retire()
