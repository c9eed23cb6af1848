"""The client's end of the relay. For each goal it opens a port on loopback, which takes one connection."""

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
from remote.transport.relay import Goal, Pipe, Pipes
from remote.transport.sockets import Context, Target

_STEP_S = 0.5
_PING_S = 1.0
_IDLE_S = 10.0


class Tunnel:
    """One connection to the master, made when a pipe needs it and apart from any that carries control messages.

    The kernel cannot tell whether this one lives: behind `ssh -L` it ends on this very machine. So it is pinged, and
    is given up after the target's `silence_s`.
    """

    def __init__(self, reactor: EventLoop, context: Context, master: Target) -> None:
        self._reactor, self._context, self._master = reactor, context, master
        self._pipes = Pipes(reactor, self._send)
        self._numbers = itertools.count(1)
        self._line: Connection | None = None
        self._timer: Timer | None = None
        self._silent_s = self._idle_s = 0.0

    def open(self, goal: Goal, on_close: Callable[[str], object]) -> tuple[str, Pipe]:
        """Gives the endpoint to dial. Raises `OSError`."""
        door = socket.create_server((LOOPBACK, 0))
        door.setblocking(False)

        def shut_door() -> None:
            if door.fileno() >= 0:
                self._reactor.unwatch(door.fileno())
                door.close()

        def accept() -> None:
            try:
                link = door.accept()[0]
            except OSError as error:
                self._pipes.close(pipe, str(error))
            else:
                shut_door()
                self._pipes.attach(pipe, link)

        def closed(why: str) -> None:
            shut_door()
            on_close(why)

        pipe = self._pipes.add(next(self._numbers), closed)
        self._reactor.watch(door.fileno(), accept)
        endpoint = f"tcp://{LOOPBACK}:{door.getsockname()[1]}"
        self._connect()
        self._send(relay.pack(relay.OPEN, pipe.number, goal.attempt, goal.encode()))
        return endpoint, pipe

    def close_pipe(self, pipe: Pipe) -> None:
        self._pipes.close(pipe)

    def _connect(self) -> None:
        if self._line is None:
            self._line = Connection(
                self._reactor, self._context, self._master, "the master", self._refused, self._broken
            )
            self._line.on_relayed = self._take
            self._silent_s = self._idle_s = 0.0
            self._timer = self._reactor.later(_STEP_S, self._step)

    def _send(self, frame: bytes | memoryview) -> None:
        if self._line:
            self._line.transmit(bytes(frame))

    def _take(self, raw: bytes) -> None:
        self._silent_s = 0.0
        try:
            if (frame := relay.unpack(raw)).kind != relay.PING:
                self._pipes.take(frame)
        except m.BadMessage as error:
            self._hang_up(str(error))

    def _step(self) -> None:
        """Time is counted in steps, so that a stall of our own counts for little."""
        self._timer = self._reactor.later(_STEP_S, self._step)
        self._silent_s += _STEP_S
        self._idle_s = 0.0 if self._pipes.open else self._idle_s + _STEP_S
        if self._silent_s > self._master.silence_s or self._idle_s > _IDLE_S:
            self._hang_up(f"the master was silent for {self._master.silence_s:g} s")
        elif self._silent_s >= min(_PING_S, self._master.silence_s / 4):
            self._send(relay.pack(relay.PING))

    def _refused(self, message: m.Message) -> None:
        if isinstance(message, m.Refused):
            self._hang_up(message.text)

    def _broken(self, error: ClusterError) -> None:
        """A tunnel to a master that is down breaks off the handshake, which must not be blamed on the token."""
        is_down = isinstance(error, TransportError) and error.failure in ("unreachable", "handshake")
        self._hang_up("the master is unreachable" if is_down else str(error))

    def _hang_up(self, why: str) -> None:
        line, self._line = self._line, None
        if line and self._timer:
            line.close()
            self._timer.cancel()
            self._pipes.end_all(why)

    def close(self) -> None:
        for pipe in list(self._pipes.open.values()):
            self._pipes.close(pipe)
        self._hang_up("")
