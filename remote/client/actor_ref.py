"""What this process knows of one actor: where it is, whether it lives, and what its calls are told if it does not.

The methods run on the pump's thread.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from remote.client.control import Control, WorkerLine
from remote.client.creation import Creation
from remote.client.futures import Fault, FutureObject, Unread
from remote.client.link import Link
from remote.exceptions import ActorDiedError, ClusterError, ResourceError
from remote.wire import messages as m
from remote.wire import stream as s
from remote.wire.channel import CallerChannel, actor_target
from remote.wire.reactor import Timer
from remote.wire.records import Cause, Ending, Interface, Report, Route, printable
from remote.wire.sockets import Dial, Failure, Socket

_VERDICT_S = 2.0
"""How long a broken link waits to hear that the actor has died, before it reports only the break."""
_LAST_WORDS_S: dict[Cause, float] = {"finished": 5.0, "crashed": 0.25, "cancelled": 0.25}
"""Word of an end can overtake the actor's last replies. We wait this long, at most, for the link to close."""
_REDIAL_S = 0.2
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
        self._reactor = control.pump.reactor
        self.link = Link(control.pump, self, job, f"{label} ({job})", interface.concurrency)
        self.route = self.last_route = route
        self.creation = creation
        self.construction: FutureObject[Any] | None = None
        self.lease: weakref.ref[Any] | Callable[[], None] = no_lease
        self.shared = False
        """A handle has been pickled, so others may still want the actor when we no longer do."""
        self.freed = threading.Event()
        """The job has ended and its resources are free, or we shall never hear of it again."""
        self.logs_shown = threading.Event()
        self.logs_shown.set()
        self.refusal = ""
        """Why the master will not let us at this actor."""
        self._located = threading.Event()
        """Set while we have current word of where the actor is, and after its end."""
        self._following = creation is not None
        self._begun = False
        self._queued = False
        self._stopping = False
        self._cancel_why = ""
        self._ended_attempt = 0
        self._death: tuple[Fault, bool] | None = None
        """Word of an end that calls have not yet been told, and whether it is for good."""
        self._linked: Route | None = None
        self._dial: Dial | None = None
        self._timer: Timer | None = None
        self._unreachable_since: float | None = None
        self._watched: tuple[WorkerLine, Route] | None = None
        self._log_offsets: dict[str, int] = {}
        if creation:
            creation.fail = self._fail

    @property
    def is_owned(self) -> bool:
        """Whether the actor ends with this client."""
        return self.creation is not None and not self.creation.spec.detached

    @property
    def is_unborn(self) -> bool:
        """It waits for room, and no call has been made to it."""
        pending = self.link.pending
        return self._queued and len(pending) <= 1 and list(pending.values()) in ([], [self.construction])

    def begin(self) -> None:
        assert self.creation and self.construction
        self._begun = True
        self.construction._listen(lambda _: self._reactor.post(self._on_constructed))
        self.creation.begin()
        if self._control.failure:
            self.on_cluster_gone(self._control.failure)

    # The master's word

    def on_attached(self) -> None:
        if self.creation and not self.creation.answered.done():
            if self._begun:
                self.creation.submit()
        elif self._following:
            self._control.send(m.Follow(self.job))
        if self._cancel_why:
            self._control.send(m.Cancel(self.job, self._cancel_why), self._on_cancel_answer)

    def on_master(self, message: m.JobUpdate | m.Declined | m.NeedBlobs) -> None:
        if isinstance(message, m.NeedBlobs):
            if self.creation:
                self.creation.supply(message.digests)
        elif isinstance(message, m.Declined):
            self.refusal = "" if self.creation else message.text
            self._end_now(
                self._fault(ValueError if message.name_taken else ClusterError, f"was refused: {message.text}")
            )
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
        if not self._death:
            self._end_now(self._fault(ClusterError, f"cannot be reached: {why}"))
        self._on_freed()

    # The worker's word

    def watch_message(self) -> m.Watch:
        assert self._watched
        route = self._watched[1]
        offset = None if self.logs_shown.is_set() else self._log_offsets.get(route.worker.storage, 0)
        return m.Watch(self.job, route.attempt, self._control.client_id, offset)

    def on_report(self, report: Report) -> None:
        if report.ending:
            self._on_ending(report.attempt, report.ending, final=False)
        if report.gone and not self._control.attached and (self._stopping or self.link.fault):
            self.freed.set()

    def on_log(self, log: m.Log, line: WorkerLine) -> None:
        if not (self._watched and self._control.printer):
            return
        errands, printer = self._control.printer
        watched = self._watched
        self._log_offsets[watched[1].worker.storage] = log.next_offset

        def shown() -> None:
            if not log.final:
                line.send(m.LogTaken(self.job))
            elif self._watched is watched:
                self._on_logs_over()

        errands.add(printer.show, f"{self.label} {self.job}", log.pieces, log.final)
        errands.add(self._reactor.post, shown)

    def on_worker_unreachable(self) -> None:
        if self.freed.is_set():
            self._on_logs_over()

    def _on_logs_over(self) -> None:
        self.logs_shown.set()
        self._retire_if_over()

    # The link

    def on_wanted(self) -> None:
        if self._control.failure:
            self.on_cluster_gone(self._control.failure)
            return
        if not self._following:
            self._following = True
            if self._control.attached:
                self._control.send(m.Follow(self.job))
        self._proceed()

    def _proceed(self) -> None:
        """Watch and dial the actor, if there is reason to and nothing is in the way."""
        route = self.route
        if route is None or self._death:
            return
        if self._watched is None or self._watched[1].attempt != route.attempt:
            self._unwatch()
            self._watched = self._control.worker_line(route.worker), route
            if self.creation and self._control.printer:
                self.logs_shown.clear()
            self._watched[0].watch(self)
        if self.link.outbox and not (self._linked or self._dial or self._timer or self.link.fault):
            access, began = self._control.access, time.monotonic()
            target = actor_target(route, access.address, access.call_secret)
            self._dial = Dial(
                self._reactor,
                self._control.pump.context,
                target,
                lambda socket: self._on_open(socket, route, target.endpoint),
                lambda failure: self._on_dial_failed(failure, route, target.endpoint, began),
            )

    def _on_open(self, socket: Socket, route: Route, endpoint: str) -> None:
        self._dial, self._linked, self._unreachable_since = None, route, None
        greeting = f"{self.job}/{route.attempt} {self._control.client_id}"
        self.link.open(CallerChannel(socket), greeting, shares_memory=endpoint.startswith("ipc:"))

    def _on_dial_failed(self, failure: Failure, route: Route, endpoint: str, began: float) -> None:
        self._dial = None
        if failure == "handshake" and time.monotonic() - began > route.place.silence_s:
            self._unreachable_since = None  # it accepted us, but holds the GIL and could not check our key
        elif self._unreachable_since is None:
            self._unreachable_since = began
        if failure == "denied":
            self._lose_calls("refused our token: the actor is another user's, or the token was revoked", sent=False)
        elif self._unreachable_since and time.monotonic() - self._unreachable_since > route.place.silence_s:
            where = f"{endpoint.partition('://')[2]} on {route.worker.hostname}"
            self._lose_calls(f"is unreachable at {where}. `xparl doctor` checks the ports", sent=False)
        else:
            self._after(_REDIAL_S, self._proceed)

    def on_broken(self, channel: CallerChannel, why: str) -> None:
        self._close(channel)
        if self._death:
            self._tell_death()
        elif not self.link.fault:
            text = f"lost its link ({why}). Calls that were under way may or may not have run, and are not sent again"
            self._after(_VERDICT_S, lambda: self._lose_calls(text, sent=True))

    def _lose_calls(self, text: str, sent: bool) -> None:
        unbuilt = self.construction is not None and not self.construction._is_settled()
        self._unreachable_since = None
        if unbuilt or self._stopping:
            self._fail(ClusterError, text)
        elif sent:
            self.link.fail_sent(self._fault(ClusterError, text))
            self._proceed()
        else:
            self.link.fail_unsent(self._fault(ClusterError, text), for_good=False)

    def _close(self, channel: CallerChannel | None) -> None:
        if channel:
            self._control.pump.release(self.link)
            self._linked = None
            channel.close()

    def _after(self, delay_s: float, action: Callable[[], None]) -> None:
        def fire() -> None:
            self._timer = None
            action()

        self._stop_trying()
        self._timer = self._reactor.later(delay_s, fire)

    def _stop_trying(self) -> None:
        for attempt in (self._timer, self._dial):
            if attempt:
                attempt.cancel()
        self._timer = self._dial = None

    # Ends

    def _on_ending(self, attempt: int, ending: Ending, final: bool) -> None:
        if attempt <= self._ended_attempt and not final:
            return
        self._ended_attempt = max(attempt, self._ended_attempt)
        if self.route and self.route.attempt > attempt and not final:
            return
        self.route = None
        if self.link.fault:
            return
        self._located.clear()
        where = f"on {self.last_route.worker.hostname} " if self.last_route else ""
        last_lines = f". Its last stderr lines:\n{ending.stderr}" if ending.stderr else ""
        fault = self._fault(_ERRORS.get(ending.cause, ActorDiedError), f"{where}{ending.text}{last_lines}")
        for_good = final or not (ending.invites_restart and attempt <= self.interface.max_restarts)
        waiting = self._death is not None
        self._death = fault, for_good
        if ending.cause == "lost":
            self._on_logs_over()
        if self.link.fd < 0 or ending.cause not in _LAST_WORDS_S:
            self._tell_death()
        elif not waiting:
            self._after(_LAST_WORDS_S[ending.cause], self._tell_death)
            self._control.pump.adopt_now(self.link)

    def _tell_death(self) -> None:
        assert self._death
        (fault, for_good), self._death = self._death, None
        if self._stopping and not for_good:
            self._cancel("was destroyed")
        if for_good or self._stopping:
            self._end_now(fault)
        else:
            self._hang_up()
            self.link.fail_sent(fault)
            self._proceed()

    def _hang_up(self) -> None:
        self._stop_trying()
        self.link.service()
        self._close(self.link.sever())

    def _end_now(self, fault: Fault) -> None:
        """Fail every call, now and from now on."""
        self._hang_up()
        self._death = None
        outcome = self.construction and self.construction._outcome
        fault = self.link.fault or (outcome.fault if type(outcome) is Unread else fault)
        self.link.fail_unsent(fault, for_good=True)
        self.link.fail_sent(fault)
        self._located.set()
        if self.creation:
            self.creation.end()
        self._retire_if_over()

    def _fault(self, kind: type[Exception], text: str) -> Fault:
        message = f"actor {self.link.title} {text}"
        return Fault(lambda: kind(message))

    def _fail(self, kind: type[Exception], text: str) -> None:
        """Give up on an actor that may well be alive."""
        self._end_now(self._fault(kind, text))
        self._cancel(printable(f"was given up on by its client: it {text}"))

    def _on_constructed(self) -> None:
        if self.construction and type(self.construction._outcome) is Unread and not self.link.fault:
            if self.interface.max_restarts:
                self._cancel("failed in its constructor")
            else:
                self.stop()

    def _on_freed(self) -> None:
        self.freed.set()
        self._retire_if_over()

    def _retire_if_over(self) -> None:
        if self.freed.is_set() and self.link.fault and self.logs_shown.is_set():
            self._retire()

    def _retire(self) -> None:
        self._unwatch()
        if self._control.actors.get(self.job) is self:
            del self._control.actors[self.job]
        self._let_go_of_construction()

    def _let_go_of_construction(self) -> None:
        """If the constructor failed and no call was ever told, dropping its future prints the error."""
        if self.link.fault and self.lease() is None:
            self.construction = None

    def _unwatch(self) -> None:
        if self._watched:
            self._watched[0].unwatch(self)
            self._watched = None

    # What the user asks

    def locate(self, post: Callable[[Callable[[], None]], None]) -> Route:
        """Unlike the rest, for the user's thread. After the actor's end it gives the last place."""
        post(self.on_wanted)
        while not self._located.wait(0.5):
            if self.route and not self._control.attached:
                break
        if self.last_route:
            return self.last_route
        assert self.link.fault
        self.link.fault.told = True
        raise self.link.fault.make()

    def stop(self) -> None:
        """End the actor after the calls that were sent."""
        if not self._stopping:
            self._stopping = True
            self.link.tell(s.STOP)
            self._cancel_if_unborn()

    def kill(self, why: str) -> None:
        self._stopping = True
        self.on_wanted()
        self._cancel(why)
        if not self._control.attached and not self._watched:
            self._end_now(self._fault(ActorDiedError, why))
            self.freed.set()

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
        if self.creation and not self.creation.answered.done():
            self.creation.end()  # submit it no more; if the master has it already, the Cancel below follows it
            self._end_now(self._fault(ActorDiedError, why))
        if self._control.attached:
            self._control.send(m.Cancel(self.job, why), self._on_cancel_answer)
        elif self._watched:
            self._watched[0].send(m.Kill(self.job, self._watched[1].attempt, why))

    def _on_cancel_answer(self, answer: m.Message | ClusterError) -> None:
        if isinstance(answer, m.Refused):
            self._end_now(self._fault(ClusterError, f"cannot be ended: {answer.text}"))
            self._on_freed()

    def on_dropped(self, lock: threading.RLock) -> None:
        """The last handle in this process has gone."""
        if self.creation:
            self._let_go_of_construction()
            if not (self.shared or self.creation.spec.detached or self.creation.spec.name is not None):
                self.stop()
        elif not self.link.is_idle or (self._stopping and not self.freed.is_set()):
            self._reactor.later(0.5, lambda: self.on_dropped(lock))
        else:
            with lock:
                if self.lease() is None:
                    self._hang_up()
                    self._retire()
