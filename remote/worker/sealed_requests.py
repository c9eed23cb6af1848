"""Passes the sealed connections of the worker's actors on to them. The worker never learns their keys."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Sequence

from remote.job_protocol import messages as job_messages
from remote.transport.sealed_port import SealedPort


def expect_for_job(port: SealedPort, asker: socket.socket) -> None:
    def on_connect(connection: socket.socket | None) -> None:
        with asker:
            if connection:
                with connection:
                    answer(asker, job_messages.SealedConnected(), [connection.fileno()])

    if port.number:
        answer(asker, job_messages.SealedExpected(port.expect(on_connect)))
    else:
        asker.close()


def answer(asker: socket.socket, message: job_messages.JobMessage, fds: Sequence[int] = ()) -> None:
    with contextlib.suppress(OSError):  # The job then sees only the socket close, and does without its worker.
        asker.setblocking(False)
        job_messages.send(asker, message, fds)
