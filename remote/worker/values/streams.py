"""Sends values over sealed connections, each on a thread of its own, so that the event loop never waits for one."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable

from remote.calls.value_files import OpenFile
from remote.protocol.error_codes import Refusal
from remote.protocol.messages import BadMessage
from remote.transport.sealed_port import SealedPort
from remote.transport.sealing import CHUNK_BYTES, SealedSocket, Secrets
from remote.worker.values.arrivals import Arrival

_MOST_THREADS = 64
_STALLED_S = 60.0

Source = OpenFile | Arrival


class ValueStreams:
    def __init__(self, port: SealedPort) -> None:
        self._port = port
        self._threads = threading.Semaphore(_MOST_THREADS)
        self.chunks_sent = 0

    def offer(self, find: Callable[[], Source], span: range) -> Secrets:
        """`find` may raise `Refusal`. It is called when the connection comes, so a ticket keeps no value alive."""

        def on_connect(sock: socket.socket | None) -> None:
            if sock is None:
                return
            with contextlib.suppress(Refusal, OSError, RuntimeError):
                arguments = sock, secrets, find(), span
                threading.Thread(target=self._serve, args=arguments, name="xparl-stream", daemon=True).start()
                return
            sock.close()

        secrets = Secrets.fresh(self._port.expect(on_connect))
        return secrets

    def _serve(self, sock: socket.socket, secrets: Secrets, source: Source, span: range) -> None:
        """A reader that sees the connection close too early tries something else."""
        with sock, contextlib.suppress(OSError, BadMessage, ImportError):
            if self._threads.acquire(blocking=False):
                try:
                    self._send(SealedSocket.accept(sock, secrets, _STALLED_S), source, span)
                finally:
                    self._threads.release()

    def _send(self, sealed: SealedSocket, source: Source, span: range) -> None:
        sealed.send_proof()
        file, buffer = source.file if isinstance(source, Arrival) else source, memoryview(bytearray(CHUNK_BYTES))
        for offset in span[::CHUNK_BYTES]:
            chunk = buffer[: span.stop - offset]
            if isinstance(source, Arrival) and not source.await_size(offset + len(chunk), _STALLED_S):
                return
            if os.preadv(file.fd, [chunk], offset) < len(chunk):
                return
            sealed.send(chunk)
            self.chunks_sent += 1
