"""Making and closing the connection that carries one link's calls. It runs on the pump's thread."""

from __future__ import annotations

import time
from collections.abc import Callable

from remote.calls.channel import CallerChannel, actor_target
from remote.client.io.call_queue import CallQueue
from remote.client.io.control import Control
from remote.protocol.records import Route
from remote.transport.backoff import Backoff
from remote.transport.event_loop import Timer
from remote.transport.relay import Goal
from remote.transport.routing import RoutedDial
from remote.transport.sockets import CONNECT_TIMEOUT_S, HANDSHAKE_TIMEOUT_S, ErrorKind, Socket


class Dialler:
    """`on_open` is told whether the connection is relayed. `on_error` gets words that complete "The actor ..."."""

    def __init__(
        self,
        control: Control,
        call_queue: CallQueue,
        job: str,
        on_open: Callable[[bool], None],
        on_error: Callable[[str], None],
    ) -> None:
        self._control, self._call_queue, self._job = control, call_queue, job
        self._on_open, self._on_error = on_open, on_error
        self.channel: CallerChannel | None = None
        """Ours to close, even after the link has found it broken."""
        self._attempt: RoutedDial | Timer | None = None

    def explain(self, why: str) -> str:
        """Why the connection broke, with what the relay knows of it."""
        if isinstance(self._attempt, RoutedDial) and self._attempt.relayed and self._attempt.trouble:
            return f"in the relay: {self._attempt.trouble}"
        return why

    def connect(self, route: Route) -> None:
        self._dial(route, Backoff(), 0.0)

    def _dial(self, route: Route, backoff: Backoff, failing_s: float) -> None:
        """`failing_s` is how long earlier attempts have failed for."""
        control, access, began = self._control, self._control.access, time.monotonic()
        target = actor_target(route, access.address, access.call_secret)

        def opened(socket: Socket) -> None:
            self.channel = CallerChannel(socket)
            greeting = f"{self._job}/{route.attempt} {control.client_id}"
            self._call_queue.open(self.channel, greeting, target.endpoint.startswith("ipc:"), approach.relayed)
            self._on_open(approach.relayed)

        def failed(kind: ErrorKind) -> None:
            self._attempt, took_s = None, time.monotonic() - began
            # A handshake that ran out of time was accepted by an actor that holds the GIL and could not check our key.
            # Otherwise, time beyond what an attempt can take was our own stall.
            accepted = kind == "handshake" and took_s > 0.9 * HANDSHAKE_TIMEOUT_S
            longest_s = route.place.silence_s if approach.trouble else CONNECT_TIMEOUT_S
            delay_s = backoff.next_delay_s()
            total_s = 0.0 if accepted else failing_s + min(took_s, longest_s) + delay_s
            if kind == "denied":
                self._on_error("refused our token: the actor is another user's, or the token was revoked")
            elif failing_s and total_s > route.place.silence_s:
                where = f"{target.endpoint.partition('://')[2]} on {route.worker.hostname}"
                relay = f" (by way of the relay: {approach.trouble})" if approach.trouble else ""
                self._on_error(f"is unreachable at {where}{relay}. `xparl doctor` checks the ports")
            else:
                self._attempt = control.io_thread.loop.later(delay_s, lambda: self._dial(route, backoff, total_s))

        goal = Goal(route.worker.id, self._job, route.attempt)
        self._attempt = approach = RoutedDial(control.router, route.worker, goal, target, opened, failed, self._on_lost)

    def _on_lost(self) -> None:
        assert self.channel
        self.channel.lost = True
        self._call_queue.service()

    def hang_up(self) -> None:
        """Take the replies that have come; the calls still unanswered are then in doubt."""
        if channel := self.channel:
            self.channel = None
            self._call_queue.service()
            self._call_queue.sever()
            self._control.io_thread.release(self._call_queue)
            channel.close()
        if self._attempt:
            self._attempt.cancel()
            self._attempt = None
