"""The sockets that carry calls. Each moves frames in order and tells when its connection is gone; nothing more."""

from __future__ import annotations

import os
from collections.abc import Callable

import zmq
from zmq.backend import Socket as _Backend

from remote.wire import sockets
from remote.wire.host import Address, machine_id, worker_ip
from remote.wire.reactor import Reactor
from remote.wire.records import Route
from remote.wire.sockets import EVENTS, NOBLOCK, POLLIN, POLLOUT, SEND_MORE, Socket, Target
from remote.wire.stream import FRAME_BYTES

# The compiled methods, without the Python wrappers that pyzmq puts around them.
_send, _recv, _get = _Backend.send, _Backend.recv, _Backend.get


def actor_target(route: Route, master: Address, secret: bytes) -> Target:
    """Choose the way to an actor: its ipc socket if we can open that, else TCP."""
    path = os.fsdecode(route.place.ipc)
    if route.worker.machine == machine_id() and os.environ.get("XPARL_TRANSPORT") != "tcp" and os.access(path, os.W_OK):
        return Target(f"ipc://{path}", None, secret)
    endpoint = f"tcp://{worker_ip(route.worker, master)}:{route.place.port}"
    return Target(endpoint, route.worker.key if route.place.encrypted else None, secret, route.place.silence_s)


class CallerChannel:
    """A caller's connection to one actor. After any use, call `receive` until it gives None."""

    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self.fd = sockets.fd_of(socket)
        self.broken = False

    def send(self, frame: bytes | memoryview) -> None:
        try:
            _send(self._socket, frame, NOBLOCK)
        except zmq.Again:  # `receive` finds the break, after the replies that came before it
            pass

    def receive(self, large: int) -> bytes | memoryview | None:
        events: int = _get(self._socket, EVENTS)  # type: ignore[assignment]
        if events & POLLIN:
            return _recv(self._socket, NOBLOCK, False).buffer if large else _recv(self._socket, NOBLOCK)
        if not events & POLLOUT:
            self.broken = True
        return None

    def close(self, linger_ms: int = 0) -> None:
        self._socket.close(linger_ms)


class ActorChannel:
    """An actor's listener, for all its callers. After any use, call `next_sender` until it gives None."""

    def __init__(self, reactor: Reactor, admits: Callable[[bytes], bool], silence_s: float) -> None:
        self._context = sockets.new_context(16)
        self._gate = sockets.Gate(reactor, self._context, admits)
        self._socket = sockets.new_router(self._context, silence_s, FRAME_BYTES)
        self.fd = sockets.fd_of(self._socket)

    def bind(self, ipc: bytes, host: str, ports: tuple[int, int], secret: bytes | None) -> int:
        sockets.secure(self._socket, None)
        self._socket.bind(f"ipc://{os.fsdecode(ipc)}")
        sockets.secure(self._socket, secret)
        return sockets.bind_tcp(self._socket, host, ports)

    def send(self, caller: bytes, frame: bytes | memoryview) -> bool:
        """Returns False if the caller is gone."""
        try:
            _send(self._socket, caller, SEND_MORE)
        except zmq.ZMQError:
            return False
        _send(self._socket, frame, NOBLOCK)
        return True

    def next_sender(self) -> bytes | None:
        """Who sent the next frame. One of the two methods below must then take that frame."""
        return _recv(self._socket, NOBLOCK) if _get(self._socket, EVENTS) & POLLIN else None  # type: ignore

    def take(self) -> memoryview:
        last = frame = _recv(self._socket, NOBLOCK, False)
        while last.more:
            last = _recv(self._socket, NOBLOCK, False)
        return frame.buffer

    def take_with_key(self) -> tuple[memoryview, bytes]:
        last = frame = _recv(self._socket, NOBLOCK, False)
        while last.more:
            last = _recv(self._socket, NOBLOCK, False)
        return frame.buffer, sockets.key_of(frame)

    def close(self, linger_ms: int) -> None:
        """Returns once the last replies have left. The reactor must have stopped."""
        self._socket.close(linger_ms)
        self._gate.close()
        self._context.term()
