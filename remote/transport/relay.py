"""Carries many TCP connections (pipes) inside one connection to the master. Each end of the relay is a `Pipes`.

The relay does not read the bytes. The client's handshake with the worker or the actor passes through the pipe, so the
far end checks the token as usual, and the master cannot read encrypted traffic.
"""

from __future__ import annotations

import contextlib
import socket
import struct
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from remote.protocol.messages import PROTOCOL, BadMessage
from remote.resources import MIB
from remote.transport.event_loop import EventLoop, Timer

MARK = bytes([PROTOCOL, 0xC1])
"""Every frame of the relay starts with this. No control message can, since MessagePack never uses the byte 0xC1."""

# These are the kinds of frame. OPEN names a `RelayDestination`. ACK counts the bytes that the receiver has written to
# its socket. CLOSE follows a pipe's last byte, and may give a reason. The master sends a PING back unchanged.
OPEN, DATA, ACK, CLOSE, PING = range(5)

PIECE_BYTES = 128 * 1024
PIPE_WINDOW_BYTES = 2 * MIB
SHARED_WINDOW_BYTES = 4 * MIB
"""The limits on unacknowledged bytes in each direction, for one pipe and for all. Any pipe may send one piece."""
MOST_PIPES = 4096

SEALED_PORT = "/sealed"
"""In place of a job's id, this makes a `RelayDestination` the worker's port for sealed connections."""

_HEADER = struct.Struct(">2sBII")
_MOST_HELD_BYTES = SHARED_WINDOW_BYTES + MOST_PIPES * PIECE_BYTES
_LINGER_S = 30.0


class RelayDestination(NamedTuple):
    """Where a pipe leads: to a worker or, with `job`, to an attempt of an actor there. The master finds the address."""

    worker: str
    job: str = ""
    attempt: int = 0

    def encode(self) -> bytes:
        return f"{self.worker}/{self.job}".encode()


class Frame(NamedTuple):
    kind: int
    pipe: int
    number: int
    data: memoryview

    @property
    def text(self) -> str:
        return bytes(self.data[:1000]).decode(errors="replace")

    @property
    def destination(self) -> RelayDestination:
        worker, _, job = self.text.partition("/")
        return RelayDestination(worker, job, self.number)


def pack(kind: int, pipe: int = 0, number: int = 0, data: bytes = b"") -> bytes:
    return _HEADER.pack(MARK, kind, pipe, number) + data


def unpack(frame: bytes | memoryview) -> Frame:
    if not _HEADER.size <= len(frame) <= _HEADER.size + PIECE_BYTES:
        raise BadMessage("a frame of the relay has an impossible size")
    _, kind, pipe, number = _HEADER.unpack_from(frame)
    return Frame(kind, pipe, number, memoryview(frame)[_HEADER.size :])


class Pipe:
    """This end of one relayed connection. Data that arrives before the pipe has a socket waits in `backlog`."""

    def __init__(self, number: int, on_close: Callable[[str], object]) -> None:
        self.number, self.on_close = number, on_close
        self.socket: socket.socket | None = None
        self.backlog: deque[memoryview] = deque()
        self.held = self.unacked = 0  # The bytes in `backlog`, and those that were sent but not acknowledged.
        self.ending = False  # The other end has closed. What it sent before that is still delivered.
        self.interest = False, False  # Whether the event loop watches the socket for reading, and for writing.
        self.linger: Timer | None = None


class Pipes:
    """All the pipes of one connection to the master. A frame's memory is reused as soon as `send` returns."""

    def __init__(self, loop: EventLoop, send: Callable[[bytes | memoryview], object]) -> None:
        self._loop, self._send = loop, send
        self.open: dict[int, Pipe] = {}
        self._held = self._unacked = 0
        self._buffer = memoryview(bytearray(_HEADER.size + PIECE_BYTES))

    def add(self, number: int, on_close: Callable[[str], object]) -> Pipe:
        """Make a pipe. `on_close` is called once, when either end closes the pipe, with the reason if there is one."""
        self.open[number] = pipe = Pipe(number, on_close)
        return pipe

    def attach(self, pipe: Pipe, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        pipe.socket = sock
        self._write(pipe)

    def take(self, frame: Frame) -> None:
        """Handle a frame from the other end. Raises `BadMessage`."""
        if frame.kind not in (DATA, ACK, CLOSE):
            raise BadMessage("a frame of the relay is of no known kind")
        pipe = self.open.get(frame.pipe)
        if pipe is None or pipe.ending:  # The other end sent the frame before it saw this end's CLOSE.
            return
        if frame.kind == DATA:
            if pipe.held >= PIPE_WINDOW_BYTES or self._held >= _MOST_HELD_BYTES or not frame.data:
                raise BadMessage("the relay was sent more than it has room for")
            pipe.backlog.append(frame.data)
            pipe.held += len(frame.data)
            self._held += len(frame.data)
            self._write(pipe)
        elif frame.kind == ACK:
            self._count_sent(pipe, -min(frame.number, pipe.unacked))
            self._watch(pipe)
        else:
            self._end(pipe, frame.text)

    def close(self, pipe: Pipe, why: str = "") -> None:
        if self.open.pop(pipe.number, None) is None:
            return
        self._count_sent(pipe, -pipe.unacked)
        self._held -= pipe.held
        pipe.backlog.clear()
        if pipe.linger:
            pipe.linger.cancel()
        if pipe.socket:
            self._set_interest(pipe, (False, False))
            with contextlib.suppress(OSError):  # A forked child may have the socket open too, so `close` is not enough.
                pipe.socket.shutdown(socket.SHUT_RDWR)
            pipe.socket.close()
        if not pipe.ending:
            self._send(pack(CLOSE, pipe.number, data=why.encode()))
            pipe.on_close(why)

    def end_all(self, why: str) -> None:
        """End every pipe, because the connection to the other end is gone."""
        for pipe in list(self.open.values()):
            if not pipe.ending:
                self._end(pipe, why)

    def _end(self, pipe: Pipe, why: str) -> None:
        pipe.ending = True
        self._count_sent(pipe, -pipe.unacked)
        if pipe.socket:
            self._write(pipe)
        else:
            self.close(pipe)
        pipe.on_close(why)

    def _count_sent(self, pipe: Pipe, size: int) -> None:
        pipe.unacked += size
        self._unacked += size

    def _has_credit(self, pipe: Pipe) -> bool:
        """Whether the pipe may send. A pipe that may not is owed an ACK, so it never waits for a stalled neighbour."""
        return not pipe.unacked or (pipe.unacked < PIPE_WINDOW_BYTES and self._unacked < SHARED_WINDOW_BYTES)

    def _on_ready(self, pipe: Pipe) -> None:
        if pipe.backlog:
            self._write(pipe)
        if self._has_credit(pipe):
            self._read(pipe)
        if pipe.number in self.open:
            self._watch(pipe)

    def _read(self, pipe: Pipe) -> None:
        assert pipe.socket
        try:
            size = pipe.socket.recv_into(self._buffer[_HEADER.size :])
        except BlockingIOError:
            return
        except OSError as error:
            self.close(pipe, error.strerror or "")
            return
        if not size:
            self.close(pipe)
        elif not pipe.ending:
            self._count_sent(pipe, size)
            _HEADER.pack_into(self._buffer, 0, MARK, DATA, pipe.number, 0)
            self._send(self._buffer[: _HEADER.size + size])

    def _write(self, pipe: Pipe) -> None:
        if pipe.socket is None:
            return
        backlog, done = pipe.backlog, 0
        while backlog:
            try:
                size = pipe.socket.send(backlog[0])
            except BlockingIOError:
                break
            except OSError:  # `_read` reports the break, after the data that arrived before it.
                size = len(backlog[0])
            done += size
            backlog[0] = backlog[0][size:]
            if not backlog[0]:
                backlog.popleft()
        pipe.held -= done
        self._held -= done
        if done and not pipe.ending:
            self._send(pack(ACK, pipe.number, done))
        if pipe.ending and not (backlog or pipe.linger):
            # Closing a socket with unread input would reset it, and lose the output that is still in flight.
            with contextlib.suppress(OSError):
                pipe.socket.shutdown(socket.SHUT_WR)
            pipe.linger = self._loop.later(_LINGER_S, lambda: self.close(pipe))
        self._watch(pipe)

    def _watch(self, pipe: Pipe) -> None:
        if pipe.socket:
            self._set_interest(pipe, (self._has_credit(pipe), bool(pipe.backlog)))

    def _set_interest(self, pipe: Pipe, interest: tuple[bool, bool]) -> None:
        assert pipe.socket
        if interest != pipe.interest:
            if any(pipe.interest):
                self._loop.unwatch(pipe.socket.fileno())
            if any(interest):
                self._loop.watch(pipe.socket.fileno(), lambda: self._on_ready(pipe), *interest)
            pipe.interest = interest
