"""xparl: turn a class into a remote actor with one decorator.

    import remote

    @remote.remote_class
    class Counter:
        def add(self, a, b):
            return a + b

    remote.connect()
    print(Counter().add(1, 2))

Public are the names in `__all__`, `remote.exceptions`, `remote.client.get_global_client` and
`remote.client.disconnect`. All else is internal.
"""

from remote import client, exceptions
from remote._version import VERSION as __version__
from remote.client.actors import call, destroy, get_actor, info
from remote.client.broadcasting import broadcast
from remote.client.connection import connect, disconnect
from remote.client.decorator import remote_class
from remote.client.futures import FutureObject
from remote.client.gathering import as_completed, gather, wait
from remote.client.progress import report_progress

__all__ = [
    "FutureObject",
    "__version__",
    "as_completed",
    "broadcast",
    "call",
    "client",
    "connect",
    "destroy",
    "disconnect",
    "exceptions",
    "gather",
    "get_actor",
    "info",
    "remote_class",
    "report_progress",
    "wait",
]
