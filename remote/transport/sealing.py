"""A sealed connection: TCP that carries only chunks under AES-GCM, which costs far less than CURVE.

It always belongs to a CURVE connection, over which its `Secrets` and the size of every chunk are agreed. A chunk on the
wire is therefore only its ciphertext and tag. Each direction has a key of its own, and a chunk's nonce is the number of
chunks before it. So a chunk that is changed, repeated, reordered or reflected fails its tag.

    worker:   GREETING
    dialler:  the ticket, by which the worker knows whose connection this is (`sealed_port.py`)
    acceptor: an empty chunk, which proves that it has the keys
"""

from __future__ import annotations

import contextlib
import mmap
import os
import socket
from typing import Annotated

import msgspec

from remote.protocol.messages import BadMessage
from remote.transport.sockets import CONNECT_TIMEOUT_S

CHUNK_BYTES = 256 * 1024
"""A chunk stays in the CPU's cache between the cipher and the socket, and the next is sealed while it travels."""
TICKET_BYTES = 16
GREETING = b"\xff"
"""ZeroMQ's listeners begin with this byte too. The relay leads only to ports that do."""

_KEY_BYTES, _NONCE_BYTES, _TAG_BYTES = 32, 12, 16
_NO_SIGPIPE = int(getattr(socket, "MSG_NOSIGNAL", 0))
_Key = Annotated[bytes, msgspec.Meta(min_length=_KEY_BYTES, max_length=_KEY_BYTES)]


class Secrets(msgspec.Struct, array_like=True):
    """What the acceptor tells the dialler inside CURVE. It serves for one connection only."""

    ticket: bytes
    dialler_key: _Key
    acceptor_key: _Key

    @classmethod
    def fresh(cls, ticket: bytes) -> Secrets:
        return cls(ticket, os.urandom(_KEY_BYTES), os.urandom(_KEY_BYTES))

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> Secrets:
        try:
            return msgspec.msgpack.decode(data, type=cls)
        except msgspec.DecodeError as error:
            raise BadMessage(str(error)) from None


class SealedSocket:
    """Works with a blocking socket, and with one that does not block. Errors are `OSError` and `BadMessage`.

    Making one raises `ImportError` where a job's own packages have replaced `cryptography` with an old version.
    """

    def __init__(self, sock: socket.socket, sending_key: bytes, receiving_key: bytes) -> None:
        from cryptography.exceptions import InvalidTag  # Most processes never seal anything.
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        if not hasattr(AESGCM, "encrypt_into"):
            raise ImportError("sealing needs cryptography 47 or later")
        self.socket, self._invalid_tag = sock, InvalidTag
        self._seal, self._unseal = AESGCM(sending_key).encrypt_into, AESGCM(receiving_key).decrypt_into
        self._chunks_sent = self._chunks_received = 0
        self._outgoing, self._incoming = (
            memoryview(mmap.mmap(-1, CHUNK_BYTES + _TAG_BYTES, mmap.MAP_PRIVATE)) for _ in range(2)
        )
        self._unsent = self._outgoing[:0]
        self._received = 0  # The bytes of the next chunk that are in `_incoming`.

    @classmethod
    def accept(cls, sock: socket.socket, secrets: Secrets, timeout_s: float) -> SealedSocket:
        """Take over a connection that has shown the ticket. `send_proof` must follow."""
        _set_up(sock, timeout_s)
        return cls(sock, secrets.acceptor_key, secrets.dialler_key)

    @classmethod
    def dial(cls, address: tuple[str, int], secrets: Secrets, timeout_s: float) -> SealedSocket:
        """Connect to a worker's sealed port, and wait for the acceptor's proof."""
        with contextlib.ExitStack() as on_error:
            sock = on_error.enter_context(socket.create_connection(address, CONNECT_TIMEOUT_S))
            _set_up(sock, timeout_s)
            if sock.recv(1) != GREETING:
                raise BadMessage("what listens there is not xparl")
            sock.sendall(secrets.ticket, _NO_SIGPIPE)
            sealed = cls(sock, secrets.dialler_key, secrets.acceptor_key)
            sealed.receive_into(memoryview(bytearray()))
            on_error.pop_all()
        return sealed

    def send_proof(self) -> None:
        self.send(b"")

    def send(self, chunk: bytes | memoryview) -> bool:
        """Seal a chunk of up to `CHUNK_BYTES`. If this returns False, `flush` must succeed before the next one."""
        assert not self._unsent
        nonce, self._chunks_sent = self._chunks_sent.to_bytes(_NONCE_BYTES, "big"), self._chunks_sent + 1
        sealed = self._outgoing[: len(chunk) + _TAG_BYTES]
        self._seal(nonce, chunk, None, sealed)
        self._unsent = sealed
        return self.flush()

    def flush(self) -> bool:
        """Say whether the kernel has taken all that was sent."""
        try:
            while self._unsent:
                self._unsent = self._unsent[self.socket.send(self._unsent, _NO_SIGPIPE) :]
        except BlockingIOError:
            return False
        return True

    def receive_into(self, target: memoryview) -> bool:
        """Fill `target` with the next chunk, which has its size. Return False if that has not all come yet."""
        sealed = self._incoming[: len(target) + _TAG_BYTES]
        while self._received < len(sealed):
            try:
                size = self.socket.recv_into(sealed[self._received :])
            except BlockingIOError:
                return False
            if not size:
                raise BadMessage("the connection was lost in the middle of a value")
            self._received += size
        try:
            self._unseal(self._chunks_received.to_bytes(_NONCE_BYTES, "big"), sealed, None, target)
        except self._invalid_tag:
            raise BadMessage("a sealed chunk was changed on its way") from None
        self._chunks_received, self._received = self._chunks_received + 1, 0
        return True


def _set_up(sock: socket.socket, timeout_s: float) -> None:
    sock.set_inheritable(False)  # A descriptor that another process has passed is inheritable.
    sock.settimeout(timeout_s)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
