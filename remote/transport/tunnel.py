"""The client's end of the relay. For each pipe it opens a port on loopback, which accepts one connection."""

from __future__ import annotations

import itertools
import socket
from collections.abc import Callable

from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.system.host import LOOPBACK
from remote.transport import relay
from remote.transport.connection import Connection, TransportError
from remote.transport.event_loop import EventLoop, Timer
from remote.transport.relay import Pipe, Pipes, RelayDestination
from remote.transport.sockets import Context, Target

_STEP_S = 0.5
_PING_S = 1.0
_IDLE_S = 10.0


class Tunnel:
    """A connection to the master for relayed traffic only. It is made when a pipe needs it, and closed when idle.

    The kernel cannot tell whether the master is alive, since behind `ssh -L` the TCP connection ends on this machine.
    So the tunnel pings the master, and gives up after the target's `silence_s`.
    """

    def __init__(self, loop: EventLoop, context: Context, master: Target) -> None:
        self._loop, self._context, self._master = loop, context, master
        self.pipes = Pipes(loop, self._send)
        self._numbers = itertools.count(1)
        self._connection: Connection | None = None
        self._timer: Timer | None = None
        self._silent_s = self._idle_s = 0.0

    def open(self, destination: RelayDestination, on_close: Callable[[str], object]) -> tuple[str, Pipe]:
        """Open a pipe to `destination`, and return the local endpoint to dial and the pipe. Raises `OSError`."""
        listener = socket.create_server((LOOPBACK, 0))
        listener.setblocking(False)

        def close_listener() -> None:
            if listener.fileno() >= 0:
                self._loop.unwatch(listener.fileno())
                listener.close()

        def accept() -> None:
            try:
                sock = listener.accept()[0]
            except OSError as error:
                self.pipes.close(pipe, str(error))
            else:
                close_listener()
                self.pipes.attach(pipe, sock)

        def closed(why: str) -> None:
            close_listener()
            on_close(why)

        pipe = self.pipes.add(next(self._numbers), closed)
        self._loop.watch(listener.fileno(), accept)
        endpoint = f"tcp://{LOOPBACK}:{listener.getsockname()[1]}"
        self._connect()
        self._send(relay.pack(relay.OPEN, pipe.number, destination.attempt, destination.encode()))
        return endpoint, pipe

    def _connect(self) -> None:
        if self._connection is None:
            self._connection = Connection(
                self._loop, self._context, self._master, "the master", self._refused, self._broken
            )
            self._connection.on_relayed = self._take
            self._silent_s = self._idle_s = 0.0
            self._timer = self._loop.later(_STEP_S, self._step)

    def _send(self, frame: bytes | memoryview) -> None:
        if self._connection:
            self._connection.transmit(bytes(frame))

    def _take(self, raw: bytes) -> None:
        self._silent_s = 0.0
        try:
            if (frame := relay.unpack(raw)).kind != relay.PING:
                self.pipes.take(frame)
        except m.BadMessage as error:
            self._disconnect(str(error))

    def _step(self) -> None:
        """Count time in steps rather than by the clock, so that a stall of this process is not taken for silence."""
        self._timer = self._loop.later(_STEP_S, self._step)
        self._silent_s += _STEP_S
        self._idle_s = 0.0 if self.pipes.open else self._idle_s + _STEP_S
        if self._silent_s > self._master.silence_s or self._idle_s > _IDLE_S:
            self._disconnect(f"the master was silent for {self._master.silence_s:g} s")
        elif self._silent_s >= min(_PING_S, self._master.silence_s / 4):
            self._send(relay.pack(relay.PING))

    def _refused(self, message: m.Message) -> None:
        if isinstance(message, m.Refused):
            self._disconnect(message.text)

    def _broken(self, error: ClusterError) -> None:
        """An SSH tunnel to a master that is down breaks off the handshake, which must not be blamed on the token."""
        is_down = isinstance(error, TransportError) and error.kind in ("unreachable", "handshake")
        self._disconnect("the master is unreachable" if is_down else str(error))

    def _disconnect(self, why: str) -> None:
        connection, self._connection = self._connection, None
        if connection and self._timer:
            connection.close()
            self._timer.cancel()
            self.pipes.end_all(why)

    def close(self) -> None:
        for pipe in list(self.pipes.open.values()):
            self.pipes.close(pipe)
        self._disconnect("")
