"""The one port of a worker at which all sealed connections to it and to its actors begin (see `sealing.py`)."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable
from functools import partial

from remote.system.ports import bind_addresses, candidates, is_reserved
from remote.transport.event_loop import EventLoop
from remote.transport.sealing import GREETING, TICKET_BYTES

LEAST_PORTS = 10
"""A narrower range of ports is left to the jobs. Large values then travel inside CURVE."""

_WAIT_S = 30.0
"""How long a ticket waits for its connection, and a connection for its ticket."""
_MOST_STRANGERS = 256
_PAUSE_S = 0.1

OnConnect = Callable[[socket.socket | None], object]
"""Takes the connection over. It gets None if none has come in time."""


class SealedPort:
    """Reads nothing but a ticket, and hands the connection to whoever expects it. `number` is 0 without a port."""

    def __init__(self, loop: EventLoop, host: str, ports: tuple[int, int]) -> None:
        self._loop = loop
        self._expected: dict[bytes, OnConnect] = {}
        self._strangers: dict[socket.socket, bytes] = {}
        """The connections that have not yet shown a whole ticket, oldest first, each with what it has sent."""
        self._listeners = _listen(host, ports) if not ports[0] or ports[1] - ports[0] + 1 >= LEAST_PORTS else []
        self.number: int = self._listeners[0].getsockname()[1] if self._listeners else 0
        for listener in self._listeners:
            listener.setblocking(False)
            self._watch(listener)

    def expect(self, on_connect: OnConnect) -> bytes:
        """Return a ticket, which admits one connection."""
        ticket = os.urandom(TICKET_BYTES)
        self._expected[ticket] = on_connect
        self._loop.later(_WAIT_S, partial(self._expire, ticket))
        return ticket

    def close(self) -> None:
        """The event loop must have stopped."""
        for sock in (*self._listeners, *self._strangers):
            sock.close()

    def _expire(self, ticket: bytes) -> None:
        if on_connect := self._expected.pop(ticket, None):
            on_connect(None)

    def _watch(self, listener: socket.socket) -> None:
        self._loop.watch(listener.fileno(), partial(self._accept, listener))

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock = listener.accept()[0]
        except OSError:  # With no descriptor left, the listener would stay readable and keep the loop busy.
            self._loop.unwatch(listener.fileno())
            self._loop.later(_PAUSE_S, partial(self._watch, listener))
            return
        if len(self._strangers) >= _MOST_STRANGERS:
            self._turn_away(next(iter(self._strangers)))
        self._strangers[sock] = b""
        self._loop.watch(sock.fileno(), partial(self._read, sock))
        self._loop.later(_WAIT_S, partial(self._turn_away, sock))
        sock.setblocking(False)
        with contextlib.suppress(OSError):  # `_read` finds the connection broken.
            sock.send(GREETING)

    def _read(self, sock: socket.socket) -> None:
        more = b""
        with contextlib.suppress(OSError):
            more = sock.recv(TICKET_BYTES - len(self._strangers[sock]))
        self._strangers[sock] = ticket = self._strangers[sock] + more
        if on_connect := self._expected.pop(ticket, None):
            self._forget(sock)
            on_connect(sock)
        elif not more or len(ticket) == TICKET_BYTES:
            self._turn_away(sock)

    def _turn_away(self, sock: socket.socket) -> None:
        if sock in self._strangers:
            self._forget(sock)
            sock.close()

    def _forget(self, sock: socket.socket) -> None:
        del self._strangers[sock]
        self._loop.unwatch(sock.fileno())


def _listen(host: str, ports: tuple[int, int]) -> list[socket.socket]:
    for port in candidates(ports):
        if port and is_reserved(port):
            continue
        with contextlib.suppress(OSError), contextlib.ExitStack() as made:
            listeners = []
            for ip in bind_addresses(host):
                listeners.append(made.enter_context(socket.create_server((ip, port), backlog=4096)))
                port = listeners[0].getsockname()[1]
            made.pop_all()
            return listeners
    return []
