"""The listening end of control connections."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import zmq

from remote.protocol import limits, messages
from remote.protocol.messages import Message
from remote.transport import authentication, sockets
from remote.transport.dead_peers import DeadPeerCheck, check_period_s
from remote.transport.event_loop import EventLoop
from remote.transport.relay import MARK
from remote.transport.sockets import NOBLOCK, SEND_MORE

log = logging.getLogger(__name__)

_BATCH = 150
_BATCH_S = 0.01
"""The event loop gets its turn after this many messages or connections, or after reading for this long."""
_PROBE_DELAYS_S = (0.005, 0.05, 0.25, 2.0)
_SWEEP_S = 30.0


class Peer(NamedTuple):
    """Identifies one connection. The admitted key is included, since a peer can choose any routing id."""

    routing_id: bytes
    key: bytes


@dataclass(slots=True)
class _Accepted:
    fd: int
    check: DeadPeerCheck
    heard_at: float = 0.0


class Handler(Protocol):
    def admits(self, key: bytes) -> bool: ...

    def on_message(self, peer: Peer, ref: int, message: Message) -> None: ...

    def on_disconnect(self, peer: Peer) -> None: ...


class Listener:
    """Accepts encrypted connections from known keys, and reports when one ends.

    When a connection ends, a ROUTER socket names only its descriptor, which may already have been reused. So the
    listener sends an empty probe to each peer that had that descriptor. A peer is gone if the send finds no route.
    """

    def __init__(
        self,
        loop: EventLoop,
        handler: Handler,
        secret: bytes,
        silence_s: float,
        after_batch: Callable[[int], object] = lambda _: None,
    ) -> None:
        self._loop, self._handler, self._after_batch = loop, handler, after_batch
        self._silence_s = silence_s
        self._context = sockets.new_context()
        self._authenticator = authentication.Authenticator(loop, self._context, handler.admits)
        self._socket = sockets.new_router(self._context, silence_s, limits.CONTROL_MESSAGE_BYTES)
        self._socket.set(zmq.RCVHWM, 256)  # With this limit, TCP slows down a peer that floods the listener.
        authentication.secure(self._socket, secret)
        self._monitor = sockets.SocketMonitor(loop, self._socket, zmq.EVENT_DISCONNECTED, self._on_event)
        self._accepted: dict[Peer, _Accepted] = {}
        self._peers: dict[int, set[Peer]] = {}
        self._drain_due = False
        self._paused = False
        self.on_relayed: Callable[[Peer, memoryview], None] | None = None  # If set, this takes the relay's frames.
        loop.watch(self._socket.fileno(), self._drain)
        # A peer that keeps sending is plainly there, so the heartbeats of many workers spare the master these looks.
        period_s = check_period_s(silence_s)
        loop.every(period_s, lambda: self._visit(self._silent_for(period_s), self._check))
        loop.every(_SWEEP_S, lambda: self._probe(self._silent_for(_SWEEP_S / 4)))

    def bind(self, host: str, ports: tuple[int, int]) -> int:
        self._drain_soon()
        return sockets.bind_tcp(self._socket, host, ports)

    def send(self, peer: Peer, message: Message, ref: int = 0) -> None:
        """Send a message. If the peer is gone, the message is dropped and the handler's `on_disconnect` is called."""
        self.transmit(peer, messages.encode(message, ref))

    def pause(self, duration_s: float) -> None:
        """Let messages gather for a moment: reading many at once costs far less than waking for each."""

        def resume() -> None:
            self._paused = False
            if not self._socket.closed:
                self._loop.watch(self._socket.fileno(), self._drain)
                self._drain()

        if not self._paused:
            self._paused = True
            self._loop.unwatch(self._socket.fileno())
            self._loop.later(duration_s, resume)

    def transmit(self, peer: Peer, frame: bytes | zmq.Frame) -> None:
        if peer not in self._accepted or self._socket.closed:
            return
        try:
            sockets.send(self._socket, peer.routing_id, SEND_MORE)
            sockets.send(self._socket, frame, NOBLOCK)
        except zmq.Again:  # The connection is closing, and a later probe will find it gone.
            self._loop.later(0.05, lambda: self._probe([peer]))
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self._peers[self._accepted.pop(peer).fd].discard(peer)
            self._loop.soon(self._handler.on_disconnect, peer)
        self._drain_soon()

    def _on_event(self, _: int, fd: int) -> None:
        suspects = list(self._peers.get(fd, ()))
        for delay_s in _PROBE_DELAYS_S if suspects else ():
            self._loop.later(delay_s, lambda: self._probe(suspects))

    def _probe(self, peers: list[Peer]) -> None:
        self._visit(peers, lambda peer: self.transmit(peer, b""))

    def _check(self, peer: Peer) -> None:
        if accepted := self._accepted.get(peer):
            accepted.check.run()

    def _silent_for(self, duration_s: float) -> list[Peer]:
        since = time.monotonic() - duration_s
        return [peer for peer, accepted in self._accepted.items() if accepted.heard_at <= since]

    def _visit(self, peers: list[Peer], action: Callable[[Peer], None]) -> None:
        for peer in peers[:_BATCH]:
            action(peer)
        if rest := peers[_BATCH:]:
            self._loop.soon(self._visit, rest, action)

    def _drain_soon(self) -> None:
        if not self._drain_due:
            self._drain_due = True
            self._loop.soon(self._drain)

    def _drain(self) -> None:
        self._drain_due = False
        socket, count, began = self._socket, 0, time.monotonic()
        while not socket.closed:
            if count == _BATCH or time.monotonic() - began > _BATCH_S:
                self._drain_soon()
                break
            try:  # Asking first whether there is a message would cost two system calls for each one.
                routing_id = sockets.receive(socket, NOBLOCK)
            except zmq.Again:
                break
            count += 1
            last = frame = sockets.receive(socket, NOBLOCK, False)
            while last.more:
                last = socket.recv(NOBLOCK, copy=False)
            peer = Peer(routing_id, authentication.key_of(frame))
            (self._accepted.get(peer) or self._accept(peer, frame.get(zmq.SRCFD))).heard_at = began
            self._dispatch(peer, frame.buffer)
        if count:
            self._after_batch(count)

    def _accept(self, peer: Peer, fd: int) -> _Accepted:
        self._peers.setdefault(fd, set()).add(peer)
        self._accepted[peer] = accepted = _Accepted(fd, DeadPeerCheck(fd, self._silence_s))
        return accepted

    def _dispatch(self, peer: Peer, frame: memoryview) -> None:
        ref = 0
        try:
            if self.on_relayed and frame[: len(MARK)] == MARK:
                self.on_relayed(peer, frame)
                return
            ref, message = messages.decode(bytes(frame))
            self._handler.on_message(peer, ref, message)
        except messages.VersionMismatch:
            self.transmit(peer, messages.VERSION_FRAME)
        except messages.BadMessage as error:
            self.send(peer, messages.Refused("invalid", f"a message was not understood: {str(error)[:200]}"))
        except Exception as error:
            log.exception("failed to handle a message")
            self.send(peer, messages.Refused("internal", f"the request failed: {error!r}"), ref)

    def close(self, linger_ms: int = 0) -> None:
        self._monitor.close()
        if not self._paused:
            self._loop.unwatch(self._socket.fileno())
        self._socket.close(linger_ms)
        self._authenticator.close()
        self._context.term()
