"""Opening ZeroMQ sockets: dialling out, binding, and admitting only the holders of known keys."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import resource
import socket as posix
import struct
from collections.abc import Callable, Container
from typing import Literal, NamedTuple

import zmq
import zmq.backend

from remote.credentials import tokens
from remote.exceptions import ClusterError
from remote.system.host import LOOPBACK, is_loopback
from remote.system.ports import candidates, is_promised
from remote.transport.dead_peers import DeadPeerWatch, borrowed, keepalive
from remote.transport.event_loop import EventLoop, Timer

Context = zmq.Context[zmq.Socket[bytes]]
Socket = zmq.Socket[bytes]
ErrorKind = Literal["unreachable", "denied", "handshake", "closed"]

# Plain integers: arithmetic on pyzmq's enums costs more than the calls that they go to.
EVENTS, POLLIN, POLLOUT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.POLLOUT)
NOBLOCK, SEND_MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)

CONNECT_TIMEOUT_S = 4
HANDSHAKE_TIMEOUT_S = 30

# The compiled methods, without the Python wrappers that pyzmq puts around them.
send, receive = zmq.backend.Socket.send, zmq.backend.Socket.recv

_ZAP_DOMAIN = b"xparl"
_NEVER_MS = 2_000_000_000
_monitor_ids = itertools.count()


class Target(NamedTuple):
    """Whom to dial, and as whom. Without `server_key` the link is not encrypted."""

    endpoint: str
    server_key: bytes | None
    secret: bytes
    silence_s: float = 60.0


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def new_context(max_sockets: int = 1023) -> Context:
    context: Context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, max_sockets)
    return context


def new_socket(context: Context, kind: int, silence_s: float | None = None) -> Socket:
    """A socket that never drops or blocks on a send; our own credits bound what is queued.

    The kernel breaks its idle TCP connections after `silence_s` without an answer; busy ones need a `DeadPeerWatch`.
    Unlike a heartbeat from Python, neither mistakes a process that holds the GIL, or is stopped, for a dead one.
    """
    socket = context.socket(kind)
    socket.set(zmq.LINGER, 0)
    socket.set(zmq.SNDHWM, 0)
    socket.set(zmq.RCVHWM, 0)
    socket.set(zmq.HANDSHAKE_IVL, HANDSHAKE_TIMEOUT_S * 1000)
    if silence_s is not None:
        probe_s, count = keepalive(silence_s)
        socket.set(zmq.TCP_KEEPALIVE, 1)
        socket.set(zmq.TCP_KEEPALIVE_IDLE, probe_s)
        socket.set(zmq.TCP_KEEPALIVE_INTVL, probe_s)
        socket.set(zmq.TCP_KEEPALIVE_CNT, count)
    return socket


def ready_to_send(data: bytes | memoryview) -> zmq.Frame:
    """A copy that another thread can send without copying it again."""
    return zmq.Frame(data, copy=True)


def disown(endpoints: Container[str]) -> None:
    """In a forked child, give up its share in every connection to these TCP endpoints.

    ZeroMQ names a connection's descriptor only after the fact, and a fork can come first, so all are looked at.
    """
    with open(os.devnull) as nothing:
        for fd in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                inherited = borrowed(fd)
                try:
                    if (
                        inherited.family == posix.AF_INET
                        and "tcp://{}:{}".format(*inherited.getpeername()) in endpoints
                    ):
                        os.dup2(nothing.fileno(), fd, inheritable=False)
                finally:
                    inherited.detach()


def fd_of(socket: Socket) -> int:
    """Readable when the socket's state may have changed. Any use of the socket can swallow that edge."""
    return socket.fileno()


def events_of(socket: Socket) -> int:
    return socket.get(EVENTS)  # type: ignore[return-value]


class SocketMonitor:
    """Passes a socket's connection events to `on_event(event, value)`."""

    def __init__(self, loop: EventLoop, socket: Socket, events: int, on_event: Callable[[int, int], None]) -> None:
        self._loop, self._socket, self._on_event = loop, socket, on_event
        endpoint = f"inproc://monitor-{next(_monitor_ids)}"
        socket.monitor(endpoint, events)
        self._reader = new_socket(socket.context, zmq.PAIR)
        self._reader.connect(endpoint)
        loop.watch(fd_of(self._reader), self._drain)
        loop.soon(self._drain)

    def _drain(self) -> None:
        while not self._reader.closed and events_of(self._reader) & POLLIN:
            self._on_event(*struct.unpack("=HI", self._reader.recv_multipart()[0]))

    def close(self) -> None:
        if not self._reader.closed:
            self._socket.monitor(None, 0)  # first, or the I/O thread would block on an event that nobody reads
            self._loop.unwatch(fd_of(self._reader))
            self._reader.close()


class Dial:
    """One attempt to connect. The socket that it yields never reconnects, so nothing is ever sent twice.

    `on_lost` tells of a break, and what arrived before it stays readable. (With `IMMEDIATE` the socket itself would
    show the break, but it would also drop every unread message.) Only `cancel` may close the socket.
    """

    trouble = ""
    """What a relay had to say. There is none on this way."""

    _ERRORS: dict[int, ErrorKind] = {
        zmq.EVENT_CONNECT_RETRIED: "unreachable",
        zmq.EVENT_HANDSHAKE_FAILED_AUTH: "denied",
        zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "handshake",
        zmq.EVENT_DISCONNECTED: "handshake",
    }
    _EVENTS = int(sum(_ERRORS) | zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED)

    def __init__(
        self,
        loop: EventLoop,
        context: Context,
        target: Target,
        on_open: Callable[[Socket], None],
        on_error: Callable[[ErrorKind], None],
        on_lost: Callable[[], None],
    ) -> None:
        self._on_open, self._on_error, self._on_lost = on_open, on_error, on_lost
        self._loop, self._silence_s = loop, target.silence_s
        self._opened = False
        self.connected = False
        """Something has accepted the connection. Only the handshake will show what."""
        self._verdict: Timer | None = None
        self._socket = socket = new_socket(context, zmq.DEALER, target.silence_s)
        socket.set(zmq.RECONNECT_IVL, _NEVER_MS // 2)  # -1 would drop unread replies at a break
        socket.set(zmq.CONNECT_TIMEOUT, CONNECT_TIMEOUT_S * 1000)
        if target.server_key is None:
            socket.set(zmq.PLAIN_USERNAME, b"xparl")
            socket.set(zmq.PLAIN_PASSWORD, tokens.password(target.secret))
        else:
            socket.set(zmq.CURVE_SERVERKEY, target.server_key)
            socket.set(zmq.CURVE_PUBLICKEY, tokens.public_key(target.secret))
            socket.set(zmq.CURVE_SECRETKEY, target.secret)
        self._monitor = SocketMonitor(loop, socket, self._EVENTS, self._on_event)
        try:
            socket.connect(target.endpoint)
        except zmq.ZMQError:
            self.cancel()
            self._verdict = loop.later(0, lambda: on_error("unreachable"))

    def _on_event(self, event: int, fd: int) -> None:
        if self._opened:
            self._on_lost()
        elif event == zmq.EVENT_CONNECTED:
            self.connected = True
            DeadPeerWatch(self._loop, fd, self._silence_s)
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._opened = True
            self._on_open(self._socket)
        else:
            self.cancel()
            self._on_error(self._ERRORS[event])

    def cancel(self, linger_ms: int = 0) -> None:
        if self._verdict:
            self._verdict.cancel()
        self._monitor.close()
        self._socket.close(linger_ms)


class Authenticator:
    """Answers ZeroMQ's question, at each handshake in a context, whether the peer's key is known."""

    def __init__(self, loop: EventLoop, context: Context, admits: Callable[[bytes], bool]) -> None:
        self._loop, self._admits = loop, admits
        self._socket = new_socket(context, zmq.ROUTER)
        self._socket.bind("inproc://zeromq.zap.01")
        loop.watch(fd_of(self._socket), self._drain)
        loop.soon(self._drain)

    def _drain(self) -> None:
        while not self._socket.closed and events_of(self._socket) & POLLIN:
            sender, _, version, request, _, _, _, mechanism, *proof = self._socket.recv_multipart()
            key = b""
            if mechanism == b"CURVE":
                key = proof[0]
            elif mechanism == b"PLAIN":
                key = tokens.password_key(proof[1])
            verdict = [b"200", b"OK", key.hex().encode()] if key and self._admits(key) else [b"400", b"unknown", b""]
            self._socket.send_multipart([sender, b"", version, request, *verdict, b""])

    def close(self) -> None:
        self._loop.unwatch(fd_of(self._socket))
        self._socket.close()


def key_of(frame: zmq.Frame) -> bytes:
    """The key that the gate admitted the frame's sender with."""
    return bytes.fromhex(frame.get("User-Id"))  # type: ignore[arg-type]


def new_router(context: Context, silence_s: float, frame_bytes: int) -> Socket:
    socket = new_socket(context, zmq.ROUTER, silence_s)
    socket.set(zmq.ROUTER_MANDATORY, 1)
    socket.set(zmq.MAXMSGSIZE, frame_bytes)
    socket.set(zmq.BACKLOG, 4096)
    socket.set(zmq.ZAP_DOMAIN, _ZAP_DOMAIN)
    return socket


def secure(socket: Socket, secret: bytes | None) -> None:
    """Choose how the endpoints bound from now on check their peers: by CURVE, or without `secret` by password."""
    if secret is None:
        socket.set(zmq.PLAIN_SERVER, 1)
    else:
        socket.set(zmq.CURVE_SECRETKEY, secret)
        socket.set(zmq.CURVE_SERVER, 1)


def bind_tcp(socket: Socket, host: str, ports: tuple[int, int]) -> int:
    """Listen on a free port from the inclusive range `ports`, where (0, 0) means any.

    An empty `host` means every interface. Loopback is always included, for processes on this machine.
    """
    hosts = [host or "0.0.0.0"] if host in ("", "0.0.0.0", LOOPBACK) else [host, LOOPBACK]
    first, last = ports
    for port in candidates(ports):
        if port and is_promised(port):
            continue
        bound: list[str] = []
        try:
            for ip in hosts:
                socket.bind(f"tcp://{ip}:{port or '*'}")
                bound.append(socket.get_string(zmq.LAST_ENDPOINT))
                port = int(bound[-1].rpartition(":")[2])
        except zmq.ZMQError as error:
            for endpoint in bound:
                socket.unbind(endpoint)
            if error.errno != errno.EADDRINUSE:
                where = host if host and not is_loopback(host) else "this machine"
                raise ClusterError(f"cannot listen on port {port} of {where}: {error.strerror}") from None
        else:
            return port
    raise ClusterError(f"port {first} is in use" if first == last else f"every port in {first}-{last} is in use")
