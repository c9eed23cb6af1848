"""Admits to a listening socket only the peers that hold a known key."""

from collections.abc import Callable

import zmq

from remote.credentials import tokens
from remote.transport.event_loop import EventLoop
from remote.transport.sockets import Context, Socket, SocketReader, new_socket


class Authenticator(SocketReader):
    """Answers ZeroMQ's question, at each handshake in a context, whether the peer's key is known."""

    def __init__(self, loop: EventLoop, context: Context, admits: Callable[[bytes], bool]) -> None:
        self._admits = admits
        socket = new_socket(context, zmq.ROUTER)
        socket.bind("inproc://zeromq.zap.01")
        super().__init__(loop, socket, self._answer)

    def _answer(self, question: list[bytes]) -> None:
        sender, _, version, request, _, _, _, mechanism, *proof = question
        key = b""
        if mechanism == b"CURVE":
            key = proof[0]
        elif mechanism == b"PLAIN":
            key = tokens.password_key(proof[1])
        verdict = [b"200", b"OK", key.hex().encode()] if key and self._admits(key) else [b"400", b"unknown", b""]
        self._socket.send_multipart([sender, b"", version, request, *verdict, b""])


def key_of(frame: zmq.Frame) -> bytes:
    """Return the key with which the `Authenticator` admitted the frame's sender."""
    return bytes.fromhex(frame.get("User-Id"))  # type: ignore[arg-type]


def secure(socket: Socket, secret: bytes | None) -> None:
    """Choose how the endpoints bound from now on check their peers: by CURVE, or without `secret` by password."""
    if secret is None:
        socket.set(zmq.PLAIN_SERVER, 1)
    else:
        socket.set(zmq.CURVE_SECRETKEY, secret)
        socket.set(zmq.CURVE_SERVER, 1)
