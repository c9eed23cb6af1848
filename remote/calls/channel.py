"""The sockets that carry calls. A channel moves frames in order, and reports when its connection is gone.

A ZeroMQ socket's descriptor signals only changes, and any use of the socket can consume that signal. So a channel sets
`needs_poll` after each use, and its owner must then look for frames without waiting for the descriptor.
"""

from __future__ import annotations

import os
from collections.abc import Callable

import zmq

from remote.calls.local_socket import LocalSocket, make_offer
from remote.calls.sealed_chunks import SealedChunks
from remote.calls.stream import FRAME_BYTES
from remote.protocol.records import Route
from remote.system.host import Address, machine_id, worker_ip
from remote.system.shared_memory import Segment
from remote.transport import authentication, sockets
from remote.transport.dead_peers import DeadPeerWatch
from remote.transport.event_loop import EventLoop
from remote.transport.sockets import EVENTS, NOBLOCK, POLLIN, SEND_MORE, Socket, Target

_send, _recv, _get = sockets.send, sockets.receive, zmq.Socket.get


def actor_target(route: Route, master: Address, secret: bytes) -> Target:
    """Return where to dial an actor: at its ipc socket if this process can open that, and otherwise over TCP."""
    path = os.fsdecode(route.place.ipc)
    distant = route.worker.machine != machine_id() or os.environ.get("XPARL_TRANSPORT") in ("tcp", "relay")
    if not distant and os.access(path, os.W_OK):
        return Target(f"ipc://{path}", None, secret)
    endpoint = f"tcp://{worker_ip(route.worker, master)}:{route.place.port}"
    key = route.place.key or route.worker.key  # A place that an earlier release stored has no key.
    return Target(endpoint, key if route.place.encrypted else None, secret, route.place.silence_s)


class CallerChannel:
    """A connection to one actor. Call `receive` when one of `fds` is readable, and after `send` if `needs_poll`."""

    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self._socket_fd = socket.fileno()
        self.fds: tuple[int, ...] = (self._socket_fd,)
        self.lost = False  # The owner sets this when the connection is gone.
        self.broken = False  # The connection is lost, and every frame that arrived before that has been taken.
        self.needs_poll = True
        self.local_socket: LocalSocket | None = None
        self.sealed: SealedChunks | None = None
        self._offered: tuple[LocalSocket, Segment] | None = None

    def offer_local_socket(self, greeting: str) -> str:
        """Call this before sending any frame. Return the body for the HELLO, which is empty if there is no offer."""
        self._offered = make_offer(greeting)
        return self._offered[1].offer if self._offered else ""

    def settle_local_socket(self, accepted: bool) -> None:
        """Start to use the offered socket, or close it. Call this while handling the actor's first frame."""
        if self._offered:
            (offered, segment), self._offered = self._offered, None
            segment.close()
            if accepted:
                self.local_socket, self.fds = offered, (self._socket_fd, offered.fd)
                offered.count_detour()
            else:
                offered.close()

    def attach_sealed(self, sealed: SealedChunks) -> None:
        self.sealed, self.fds = sealed, (self._socket_fd, sealed.fd)

    def send(self, frame: bytes | memoryview) -> None:
        if self.local_socket is not None:
            if self.local_socket.send(frame):
                return
        elif self._offered:
            self._offered[0].note_own_detour()
        self.needs_poll = True
        try:
            _send(self._socket, frame, NOBLOCK)
        except zmq.Again:  # `receive` reports the break, after the replies that arrived before it.
            pass

    def receive(self, ready_fd: int, take: Callable[[bytes | memoryview], None]) -> None:
        """Pass each waiting frame to `take`, which may send. `ready_fd` is the readable descriptor, or -1."""
        local_socket, socket = self.local_socket, self._socket
        if local_socket is not None and ready_fd == local_socket.fd and (frame := local_socket.receive()):
            take(frame)
            if not self.needs_poll:
                return
        lost = self.lost  # Another thread sets this, so it is read before the last frames are.
        while True:
            events: int = _get(socket, EVENTS)  # type: ignore[assignment]
            self.needs_poll = False
            if local_socket := self.local_socket:
                while frame := local_socket.receive():
                    take(frame)
                if local_socket.ended:
                    self.fds = (self._socket_fd,)
            if events & POLLIN:
                take(_recv(socket, NOBLOCK, False).buffer)
                if local_socket:
                    local_socket.count_detour()
            elif not self.needs_poll:
                self.broken = lost
                return

    def close(self) -> None:
        self.settle_local_socket(accepted=False)
        if self.local_socket:
            self.local_socket.close()
        if self.sealed:
            self.sealed.close()


class ActorChannel:
    """An actor's listening socket, which all its callers share. While `needs_poll` is set, call `next_sender`."""

    def __init__(self, loop: EventLoop) -> None:
        """This is slow and needs to know nothing of the job, so it can be done before there is one."""
        self._loop, self._silence_s = loop, 0.0
        self.keys: set[bytes] = set()
        """The keys of the callers that are admitted."""
        self._context = sockets.new_context(16)
        self._authenticator = authentication.Authenticator(loop, self._context, lambda key: key in self.keys)
        self._socket = sockets.new_router(self._context, None, FRAME_BYTES)
        self.fd = self._socket.fileno()
        self.needs_poll = True
        self._newest: DeadPeerWatch | None = None

    def bind(self, ipc: bytes, host: str, ports: tuple[int, int], secret: bytes | None, silence_s: float) -> int:
        self._silence_s = silence_s
        sockets.set_keepalive(self._socket, silence_s)
        authentication.secure(self._socket, None)
        self._socket.bind(f"ipc://{os.fsdecode(ipc)}")
        authentication.secure(self._socket, secret)
        return sockets.bind_tcp(self._socket, host, ports)

    def send(self, caller: bytes, frame: bytes | memoryview) -> bool:
        """Return False if the caller is gone."""
        self.needs_poll = True
        try:
            _send(self._socket, caller, SEND_MORE)
        except zmq.ZMQError:
            return False
        _send(self._socket, frame, NOBLOCK)
        return True

    def next_sender(self) -> bytes | None:
        """Return the address of the next frame's sender, or None. After an address, `take` must be called."""
        self.needs_poll = bool(_get(self._socket, EVENTS) & POLLIN)  # type: ignore[operator]
        return _recv(self._socket, NOBLOCK) if self.needs_poll else None

    def take(self, with_key: bool) -> tuple[memoryview, bytes]:
        last = frame = _recv(self._socket, NOBLOCK, False)
        while last.more:
            last = _recv(self._socket, NOBLOCK, False)
        if not with_key:
            return frame.buffer, b""
        self._newest = DeadPeerWatch(self._loop, frame.get(zmq.SRCFD), self._silence_s)
        return frame.buffer, authentication.key_of(frame)

    def set_newest_timeout(self, silence_s: float) -> None:
        """Set the silence timeout of the caller whose key `take` returned last."""
        if self._newest:
            self._newest.set_limit(silence_s)

    def close(self, linger_ms: int) -> None:
        """Wait up to `linger_ms` for the last replies to leave, and close. The event loop must have stopped."""
        self._socket.close(linger_ms)
        self._authenticator.close()
        self._context.term()
