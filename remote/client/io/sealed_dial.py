"""Takes up an actor's offer of a sealed connection, by the same route as the calls take: direct or relayed.

No call waits for this. Large values travel inside CURVE meanwhile, and for good if the connection cannot be made.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from remote.protocol.messages import BadMessage
from remote.protocol.records import WorkerSpec
from remote.system.host import Address, worker_ip
from remote.transport.relay import SEALED_PORT, RelayDestination
from remote.transport.routing import Router
from remote.transport.sealing import SealedSocket, Secrets

_TIMEOUT_S = 20.0


def dial_sealed(
    router: Router,
    worker: WorkerSpec,
    master: Address,
    relayed: bool,
    offer: bytes,
    on_open: Callable[[SealedSocket], object],
) -> None:
    """Call this on the router's thread, on which `on_open` is called too."""

    def dial() -> None:
        with contextlib.suppress(OSError, BadMessage, ImportError):
            router.loop.post(on_open, SealedSocket.dial(address, Secrets.decode(offer), _TIMEOUT_S))

    address = worker_ip(worker, master), worker.sealed_port
    with contextlib.suppress(OSError, RuntimeError):  # The process may have no descriptor or thread to spare.
        if relayed:  # The pipe closes with the socket.
            endpoint, _ = router.tunnel.open(RelayDestination(worker.id, SEALED_PORT), lambda _: None)
            host, _, port = endpoint.removeprefix("tcp://").partition(":")
            address = host, int(port)
        threading.Thread(target=dial, name="xparl-seal", daemon=True).start()
