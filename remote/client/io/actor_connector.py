"""Open and close the connection that carries the calls to one actor. This runs on the I/O thread."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from remote.calls.channel import CallerChannel, actor_target
from remote.calls.sealed_chunks import SealedChunks
from remote.client.io.call_queue import CallQueue
from remote.client.io.cluster_driver import ClusterDriver
from remote.client.io.sealed_dial import dial_sealed
from remote.protocol.records import Route
from remote.transport.backoff import Backoff
from remote.transport.dead_peers import DeadPeerWatch
from remote.transport.event_loop import Timer
from remote.transport.relay import RelayDestination
from remote.transport.routing import RoutedDial
from remote.transport.sealing import SealedSocket
from remote.transport.sockets import CONNECT_TIMEOUT_S, HANDSHAKE_TIMEOUT_S, ErrorKind, Socket


@dataclass
class ActorConnector:
    """`on_open` is told whether the connection is relayed.

    `on_error` gets words that complete "The actor ...", and whether the actor has refused the token.
    """

    cluster: ClusterDriver
    call_queue: CallQueue
    job: str
    on_open: Callable[[bool], None]
    on_error: Callable[[str, bool], None]
    channel: CallerChannel | None = None
    """This object must close the channel, even after the call queue has found it broken."""
    _attempt: RoutedDial | Timer | None = None
    _distant_route: Route | None = None
    """Where `channel` leads, if it is TCP."""

    def explain(self, why: str) -> str:
        """Return why the connection broke, preferring what the relay knows."""
        if isinstance(self._attempt, RoutedDial) and self._attempt.relayed and self._attempt.trouble:
            return f"in the relay: {self._attempt.trouble}"
        return why

    def connect(self, route: Route) -> None:
        self._dial(route, Backoff(), failing_s=0.0)

    def _dial(self, route: Route, backoff: Backoff, failing_s: float) -> None:
        """`failing_s` is how long earlier attempts have failed for."""
        cluster, access, began = self.cluster, self.cluster.access, time.monotonic()
        target = actor_target(route, access.address, access.call_secret)

        def opened(socket: Socket) -> None:
            self.channel = CallerChannel(socket)
            self._distant_route = route if target.endpoint.startswith("tcp:") else None
            greeting = f"{self.job}/{route.attempt} {cluster.client_id}"
            self.call_queue.open(self.channel, greeting, target.endpoint.startswith("ipc:"), approach.relayed)
            self.on_open(approach.relayed)

        def failed(kind: ErrorKind) -> None:
            self._attempt, took_s = None, time.monotonic() - began
            # A handshake that timed out was accepted by an actor that holds the GIL and so could not check the key.
            # Otherwise, any time beyond what an attempt can take was a stall of the client's own, and does not count.
            accepted = kind == "handshake" and took_s > 0.9 * HANDSHAKE_TIMEOUT_S
            longest_s = route.place.silence_s if approach.trouble else CONNECT_TIMEOUT_S
            delay_s = backoff.next_delay_s()
            total_s = 0.0 if accepted else failing_s + min(took_s, longest_s) + delay_s
            if kind == "denied":
                why = "the actor is another user's, or the token was revoked"
                self.on_error(f"refused this client's token: {why}", True)
            elif failing_s and total_s > route.place.silence_s:
                where = f"{target.endpoint.partition('://')[2]} on {route.worker.hostname}"
                relay = f" (through the relay: {approach.trouble})" if approach.trouble else ""
                self.on_error(f"is unreachable at {where}{relay}. `xparl doctor` checks the ports", False)
            else:
                self._attempt = cluster.io_thread.loop.later(delay_s, lambda: self._dial(route, backoff, total_s))

        destination = RelayDestination(route.worker.id, self.job, route.attempt)
        self._attempt = approach = RoutedDial(
            cluster.router, route.worker, destination, target, opened, failed, self._on_lost
        )

    def seal(self, offer: bytes, channel: CallerChannel) -> None:
        cluster, route = self.cluster, self._distant_route
        if channel is not self.channel or not route or not isinstance(self._attempt, RoutedDial):
            return
        relayed = self._attempt.relayed

        def opened(sealed: SealedSocket) -> None:
            if channel is not self.channel:
                sealed.socket.close()
                return
            if not relayed:  # The tunnel detects silence.
                silence_s = route.place.silence_s
                DeadPeerWatch(cluster.io_thread.loop, sealed.socket.fileno(), silence_s).set_limit(silence_s)
            self.call_queue.attach_sealed(SealedChunks(sealed))

        dial_sealed(cluster.router, route.worker, cluster.access.address, relayed, offer, opened)

    def _on_lost(self) -> None:
        assert self.channel
        self.channel.lost = True
        self.call_queue.service()

    def hang_up(self) -> None:
        """Take the replies that have come; the calls still unanswered are then in doubt."""
        channel, self.channel = self.channel, None
        if channel:
            self.call_queue.service()
            self.call_queue.detach()
            self.cluster.io_thread.release(self.call_queue)
            channel.close()
        if self._attempt:
            self._attempt.cancel()
            self._attempt = None
