"""Makes ZeroMQ contexts and sockets with the options that xparl relies on, binds them, and reads their events."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import resource
import struct
from collections.abc import Callable, Container
from socket import AF_INET
from typing import Literal, NamedTuple

import zmq
import zmq.backend

from remote.exceptions import ClusterError
from remote.system.host import is_loopback
from remote.system.ports import bind_addresses, candidates, is_reserved
from remote.transport.dead_peers import borrowed, keepalive
from remote.transport.event_loop import EventLoop

Context = zmq.Context[zmq.Socket[bytes]]
Socket = zmq.Socket[bytes]
ErrorKind = Literal["unreachable", "denied", "handshake", "closed"]

# These are plain integers, since arithmetic on pyzmq's enums costs more than the calls that take them.
EVENTS, POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
NOBLOCK, SEND_MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)

CONNECT_TIMEOUT_S = 4
HANDSHAKE_TIMEOUT_S = 30

# These are the compiled methods, without the slower Python wrappers that pyzmq puts around them.
send, receive = zmq.backend.Socket.send, zmq.backend.Socket.recv

_READ_AT_ONCE = 200  # Thousands of peers can come or go together, and must not hold up the event loop.
_monitor_ids = itertools.count()


class Target(NamedTuple):
    """Where to connect, and with which secret. Without `server_key`, the connection is not encrypted."""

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
    """Make a socket that never drops a message or blocks on a send. Its users limit what they queue themselves.

    The kernel breaks an idle TCP connection after `silence_s` without an answer; a busy one needs a `DeadPeerWatch`.
    Unlike a heartbeat from Python, neither mistakes a process that holds the GIL, or is stopped, for a dead one.
    """
    socket = context.socket(kind)
    socket.set(zmq.LINGER, 0)
    socket.set(zmq.SNDHWM, 0)
    socket.set(zmq.RCVHWM, 0)
    socket.set(zmq.HANDSHAKE_IVL, HANDSHAKE_TIMEOUT_S * 1000)
    if silence_s is not None:
        set_keepalive(socket, silence_s)
    return socket


def set_keepalive(socket: Socket, silence_s: float) -> None:
    """This affects only the endpoints that are bound or connected afterwards."""
    probe_s, count = keepalive(silence_s)
    socket.set(zmq.TCP_KEEPALIVE, 1)
    socket.set(zmq.TCP_KEEPALIVE_IDLE, probe_s)
    socket.set(zmq.TCP_KEEPALIVE_INTVL, probe_s)
    socket.set(zmq.TCP_KEEPALIVE_CNT, count)


def ready_to_send(data: bytes | memoryview) -> zmq.Frame:
    """Return a copy that another thread can send without copying it again."""
    return zmq.Frame(data, copy=True)


def close_inherited(endpoints: Container[str]) -> None:
    """In a forked child, close the inherited descriptor of every connection to these TCP endpoints.

    ZeroMQ reports a descriptor only some time after connecting, and a fork can come first, so all are examined.
    """
    with open(os.devnull) as nothing:
        for fd in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError), borrowed(fd) as inherited:
                if inherited.family == AF_INET and "tcp://{}:{}".format(*inherited.getpeername()) in endpoints:
                    os.dup2(nothing.fileno(), fd, inheritable=False)


class SocketReader:
    """Passes each message of a socket to `on_message`, on the event loop. It owns the socket."""

    def __init__(self, loop: EventLoop, socket: Socket, on_message: Callable[[list[bytes]], None]) -> None:
        self._loop, self._socket, self._on_message = loop, socket, on_message
        loop.watch(socket.fileno(), self._drain)
        loop.soon(self._drain)  # The descriptor signals only changes, and any use of the socket can consume a signal.

    def _drain(self) -> None:
        for _ in range(_READ_AT_ONCE):
            if self._socket.closed or not self._socket.get(EVENTS) & POLLIN:  # type: ignore[operator]
                return
            self._on_message(self._socket.recv_multipart())
        self._loop.soon(self._drain)

    def close(self) -> None:
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()


class SocketMonitor(SocketReader):
    """Passes a socket's connection events to `on_event(event, value)`."""

    def __init__(self, loop: EventLoop, socket: Socket, events: int, on_event: Callable[[int, int], None]) -> None:
        self._monitored = socket
        endpoint = f"inproc://monitor-{next(_monitor_ids)}"
        socket.monitor(endpoint, events)
        reader = new_socket(socket.context, zmq.PAIR)
        reader.connect(endpoint)
        super().__init__(loop, reader, lambda message: on_event(*struct.unpack("=HI", message[0])))

    def close(self) -> None:
        if not self._socket.closed:
            self._monitored.monitor(None, 0)  # Otherwise ZeroMQ's thread would block on an event that nobody reads.
            super().close()


def new_router(context: Context, silence_s: float | None, frame_bytes: int) -> Socket:
    socket = new_socket(context, zmq.ROUTER, silence_s)
    socket.set(zmq.ROUTER_MANDATORY, 1)
    socket.set(zmq.MAXMSGSIZE, frame_bytes)
    socket.set(zmq.BACKLOG, 4096)
    socket.set(zmq.ZAP_DOMAIN, b"xparl")
    return socket


def bind_tcp(socket: Socket, host: str, ports: tuple[int, int]) -> int:
    """Listen on a free port from the inclusive range `ports`, where (0, 0) means any."""
    first, last = ports
    for port in candidates(ports):
        if port and is_reserved(port):
            continue
        bound: list[str] = []
        try:
            for ip in bind_addresses(host):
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
