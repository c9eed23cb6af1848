"""One attempt to connect to a peer and complete the handshake."""

from collections.abc import Callable
from typing import Protocol

import zmq

from remote.credentials import tokens
from remote.transport import sockets
from remote.transport.dead_peers import DeadPeerWatch
from remote.transport.event_loop import EventLoop, Timer
from remote.transport.sockets import Context, ErrorKind, Socket, Target

_NEVER_MS = 1_000_000_000

OnOpen = Callable[[Socket], None]
OnError = Callable[[ErrorKind], None]
OnLost = Callable[[], None]


class DialAttempt(Protocol):
    trouble: str

    def cancel(self, linger_ms: int = 0) -> None: ...


DialFunction = Callable[[Target, OnOpen, OnError, OnLost], DialAttempt]  # Like `Dial`, but without loop and context.


class Dial:
    """Connects a socket and passes it to `on_open`. The socket never reconnects, so nothing is ever sent twice.

    `on_lost` reports a break, and messages that arrived before the break stay readable. With ZeroMQ's `IMMEDIATE`, the
    socket itself would show the break, but would drop those messages. Only `cancel` may close the socket.
    """

    trouble = ""  # The relay's reason for an error. A direct connection has none.

    _ERRORS: dict[int, ErrorKind] = {
        zmq.EVENT_CONNECT_RETRIED: "unreachable",
        zmq.EVENT_HANDSHAKE_FAILED_AUTH: "denied",
        zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "handshake",
        zmq.EVENT_DISCONNECTED: "handshake",
    }
    _EVENTS = int(sum(_ERRORS) | zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED)

    def __init__(
        self, loop: EventLoop, context: Context, target: Target, on_open: OnOpen, on_error: OnError, on_lost: OnLost
    ) -> None:
        self._on_open, self._on_error, self._on_lost = on_open, on_error, on_lost
        self._loop, self._silence_s = loop, target.silence_s
        self._opened = False
        self.connected = False
        """Something has accepted the connection. Only the handshake shows whether it is the peer."""
        self._error_timer: Timer | None = None
        self._socket = socket = sockets.new_socket(context, zmq.DEALER, target.silence_s)
        socket.set(zmq.RECONNECT_IVL, _NEVER_MS)  # ZeroMQ's own "never", -1, would drop unread replies at a break.
        socket.set(zmq.CONNECT_TIMEOUT, sockets.CONNECT_TIMEOUT_S * 1000)
        if target.server_key is None:
            socket.set(zmq.PLAIN_USERNAME, b"xparl")
            socket.set(zmq.PLAIN_PASSWORD, tokens.password(target.secret))
        else:
            socket.set(zmq.CURVE_SERVERKEY, target.server_key)
            socket.set(zmq.CURVE_PUBLICKEY, tokens.public_key(target.secret))
            socket.set(zmq.CURVE_SECRETKEY, target.secret)
        self._monitor = sockets.SocketMonitor(loop, socket, self._EVENTS, self._on_event)
        try:
            socket.connect(target.endpoint)
        except zmq.ZMQError:
            self.cancel()
            self._error_timer = loop.later(0, lambda: on_error("unreachable"))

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
        if self._error_timer:
            self._error_timer.cancel()
        self._monitor.close()
        self._socket.close(linger_ms)
