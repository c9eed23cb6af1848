"""Moves the large buffers of calls over a sealed connection, without ever blocking.

Both ends cut each buffer into chunks in the same way, so no size is sent. A receiver reads only once a record has
announced the bytes (`stream.py`), which keeps the two connections in step.
"""

from __future__ import annotations

import selectors
from collections import deque

from remote.protocol.messages import BadMessage
from remote.transport.sealing import CHUNK_BYTES, SealedSocket

_CHUNKS_PER_TURN = 32
"""After this many, other connections and Ctrl-C get their turn."""


class SealedChunks:
    """`fd` is readable while `send` or `receive` has work to do. Each takes what it has moved off the given views."""

    def __init__(self, sealed: SealedSocket) -> None:
        self._sealed = sealed
        sealed.socket.setblocking(False)
        self._selector = selectors.DefaultSelector()  # Those who wait watch descriptors only for reading.
        self.fd: int = self._selector.fileno()
        self._events = 0
        self.is_flushed = True
        """The kernel has taken all of every chunk."""
        self._error = ""

    def send(self, pieces: deque[memoryview]) -> int:
        """Return the number of bytes that were taken. An error is left for `receive` to raise."""
        done = 0
        try:
            self.is_flushed = not self._error and self._sealed.flush()
            for _ in range(_CHUNKS_PER_TURN):
                if not (pieces and self.is_flushed):
                    break
                chunk = pop_front(pieces, CHUNK_BYTES)
                done += len(chunk)
                self.is_flushed = self._sealed.send(chunk)
        except OSError as error:
            self._note(error)
        self._watch(selectors.EVENT_WRITE, bool(pieces) or not self.is_flushed)
        return done

    def receive(self, targets: deque[memoryview]) -> int:
        """Return the number of bytes that were filled in. Raises `BadMessage`."""
        done = 0
        try:
            for _ in range(_CHUNKS_PER_TURN):
                if not (targets and self._sealed.receive_into(targets[0][:CHUNK_BYTES])):
                    break
                done += len(pop_front(targets, CHUNK_BYTES))
        except OSError as error:
            self._note(error)
        if self._error:
            raise BadMessage(f"the connection was lost in the middle of a value: {self._error}")
        self._watch(selectors.EVENT_READ, bool(targets))
        return done

    def start_receiving(self) -> None:
        self._watch(selectors.EVENT_READ, True)

    def stop_sending(self) -> None:
        self._watch(selectors.EVENT_WRITE, False)

    def close(self) -> None:
        self._selector.close()
        self._sealed.socket.close()

    def _note(self, error: OSError) -> None:
        if error.errno is None:  # A signal handler has raised this.
            raise error
        self._error, self.is_flushed = error.strerror or str(error), False

    def _watch(self, event: int, is_wanted: bool) -> None:
        events = self._events | event if is_wanted else self._events & ~event
        if events != self._events:
            if self._events:
                self._selector.unregister(self._sealed.socket)
            if events:
                self._selector.register(self._sealed.socket, events)
            self._events = events


def pop_front(pieces: deque[memoryview], limit: int) -> memoryview:
    piece = pieces[0]
    if len(piece) <= limit:
        return pieces.popleft()
    pieces[0] = piece[limit:]
    return piece[:limit]
