"""The dialling end of a control connection, which carries messages and matches each answer to its question."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable
from functools import partial

import zmq

from remote.exceptions import ClusterError
from remote.protocol import limits, messages
from remote.protocol.messages import Message
from remote.transport import sockets
from remote.transport.dial import Dial, DialFunction
from remote.transport.event_loop import EventLoop
from remote.transport.relay import MARK
from remote.transport.sockets import NOBLOCK, Context, ErrorKind, Socket, Target

log = logging.getLogger(__name__)

_BATCH = 256
_ERROR_TEXTS = {
    "unreachable": "{} is unreachable: nothing answers there. Check the address and the firewall",
    "denied": "wrong token: {} does not know it. It may have been revoked",
    "handshake": (
        "wrong token: {} broke off the handshake. The token is for another cluster, or this is not xparl, "
        "or it is a tunnel with no master at its other end"
    ),
    "closed": "the connection to {} broke",
}


class TransportError(ClusterError):
    """A control connection could not be made, or ended."""

    def __init__(self, text: str, kind: ErrorKind = "closed") -> None:
        super().__init__(text)
        self.kind = kind


Answer = Callable[[Message | ClusterError], object]


class Connection:
    """One connection, run by an event loop. After a break, its owner makes a new one and sends its state again."""

    def __init__(
        self,
        loop: EventLoop,
        context: Context,
        target: Target,
        peer: str,
        on_message: Callable[[Message], object],
        on_close: Callable[[ClusterError], object],
        dial_function: DialFunction | None = None,
    ) -> None:
        self._loop, self._peer = loop, peer
        self._on_message, self._on_close = on_message, on_close
        self._socket: Socket | None = None
        self._unsent: list[bytes] = []
        self._answers: dict[int, Answer] = {}
        self._parts: dict[int, list[messages.StatusPart]] = {}
        self.part_count = 0
        self._refs = itertools.count(1)
        self._drain_due = False
        self.closed = self._lost = False
        self.on_relayed: Callable[[bytes], None] | None = None  # If set, this takes the relay's frames.
        self._dial = (dial_function or partial(Dial, loop, context))(target, self._opened, self._failed, self._on_lost)

    def send(self, message: Message, on_answer: Answer | None = None) -> None:
        """Send a message. `on_answer` gets the answer, or the error that ended the connection."""
        ref = next(self._refs) if on_answer else 0
        frame = messages.encode(message, ref)
        if len(frame) > limits.CONTROL_MESSAGE_BYTES:
            raise ClusterError(f"a message of {len(frame)} bytes is over the limit of {limits.CONTROL_MESSAGE_BYTES}")
        if not self.closed:
            if on_answer:
                self._answers[ref] = on_answer
            self.transmit(frame)
        elif on_answer:
            on_answer(TransportError(_ERROR_TEXTS["closed"].format(self._peer)))

    def transmit(self, frame: bytes) -> None:
        if self._socket is None:
            self._unsent.append(frame)
            return
        try:
            sockets.send(self._socket, frame, NOBLOCK)
        except zmq.Again:  # The connection is gone, which `_drain` will report.
            pass
        self._drain_soon()

    def _opened(self, socket: Socket) -> None:
        self._socket = socket
        self._loop.watch(socket.fileno(), self._drain)
        for frame in self._unsent:
            self.transmit(frame)
        self._unsent.clear()
        self._drain_soon()

    def _on_lost(self) -> None:
        self._lost = True
        self._drain_soon()

    def _drain_soon(self) -> None:
        if not self._drain_due:
            self._drain_due = True
            self._loop.soon(self._drain)

    def _drain(self) -> None:
        self._drain_due = True  # This drain also covers the sends that the handlers make meanwhile.
        socket = self._socket
        assert socket is not None
        for _ in range(_BATCH):
            if self.closed:
                return
            try:
                frame = socket.recv(NOBLOCK)
            except zmq.Again:
                self._drain_due = False
                if self._lost:
                    self._failed("closed")
                return
            try:
                if self.on_relayed and frame.startswith(MARK):
                    self.on_relayed(frame)
                elif frame:  # An empty frame is only the listener's probe.
                    self._dispatch(frame)
            except BaseException:
                self._loop.soon(self._drain)
                raise
        self._loop.soon(self._drain)

    def _dispatch(self, frame: bytes) -> None:
        try:
            ref, message = messages.decode(frame)
        except messages.VersionMismatch as error:
            self._end(messages.VersionMismatch(f"{self._peer}: {error}"))
        except messages.BadMessage as error:
            log.warning("ignored a bad message from %s: %s", self._peer, error)
        else:
            self._deliver(ref, message)

    def _deliver(self, ref: int, message: Message) -> None:
        if isinstance(message, messages.StatusPart):
            if ref in self._answers:
                self.part_count += 1
                self._parts.setdefault(ref, []).append(message)
            return
        if (parts := self._parts.pop(ref, None)) and isinstance(message, messages.Status):
            message.prepend(parts)
        self._answers.pop(ref, self._on_message)(message)

    def _failed(self, kind: ErrorKind) -> None:
        relay = f". Through the relay: {self._dial.trouble}" if self._dial.trouble else ""
        self._end(TransportError(_ERROR_TEXTS[kind].format(self._peer) + relay, kind))

    def _end(self, error: ClusterError) -> None:
        if not self.closed:
            self.close(error=error)
            self._on_close(error)

    def close(self, linger_ms: int = 0, error: ClusterError | None = None) -> None:
        if self.closed:
            return
        self.closed = True
        if self._socket is not None:
            self._loop.unwatch(self._socket.fileno())
        self._dial.cancel(0 if self._socket is None or self._lost else linger_ms)
        while self._answers:
            self._answers.popitem()[1](error or TransportError(_ERROR_TEXTS["closed"].format(self._peer)))
