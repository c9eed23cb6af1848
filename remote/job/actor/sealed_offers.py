"""Offers a sealed connection to a caller on another machine, once their calls have carried large values.

No call waits for this. Large values travel inside CURVE meanwhile, and for good if the connection cannot be made.
"""

from __future__ import annotations

import contextlib
import socket
import threading

from remote.calls import stream as s
from remote.job.actor import worker_requests
from remote.job.actor.call_server import CallServer
from remote.job.actor.caller import Caller
from remote.job_protocol import messages as job_messages
from remote.transport.sealing import SealedSocket, Secrets

_TIMEOUT_S = 10.0


def offer_soon(control: socket.socket, call_server: CallServer, caller: Caller) -> None:
    """`control` is the socket to the worker."""
    with contextlib.suppress(RuntimeError):  # The job may start no more threads.
        threading.Thread(target=_offer, args=(control, call_server, caller), name="xparl-seal", daemon=True).start()


def _offer(control: socket.socket, call_server: CallServer, caller: Caller) -> None:
    fds: list[int] = []
    with contextlib.suppress(OSError, ImportError), contextlib.ExitStack() as on_error:
        with worker_requests.request(control, job_messages.ExpectSealed()) as answers:
            expected = job_messages.receive(answers)
            if not isinstance(expected, job_messages.SealedExpected):
                return
            secrets = Secrets.fresh(expected.ticket)
            call_server.reply(caller, s.pack(s.SEAL, 0, "", secrets.encode()), now=True)
            job_messages.receive(answers, fds)
        if fds:
            sock = on_error.enter_context(socket.socket(fileno=fds[0]))
            call_server.attach_sealed(caller, SealedSocket.accept(sock, secrets, _TIMEOUT_S))
            on_error.pop_all()
