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

import importlib
from typing import TYPE_CHECKING

from remote import client, exceptions
from remote._version import VERSION as __version__
from remote.client.actors import call, destroy, get_actor, info
from remote.client.broadcasting import broadcast
from remote.client.connection import connect, disconnect
from remote.client.decorator import remote_class
from remote.client.futures import FutureObject
from remote.client.gathering import as_completed, gather, wait
from remote.client.progress import report_progress

if TYPE_CHECKING:
    from remote.many.executor import Executor
    from remote.many.group import group
    from remote.many.iterate import iterate
    from remote.many.pool import Pool
else:

    def __getattr__(name):
        """Every job's process imports this package, and few need these."""
        if name not in ("Executor", "Pool", "group", "iterate"):
            raise AttributeError(f"module 'remote' has no attribute {name!r}")
        globals()[name] = found = getattr(importlib.import_module(f"remote.many.{name.lower()}"), name)
        return found

    def __dir__():
        return sorted(__all__)


__all__ = [
    "Executor",
    "FutureObject",
    "Pool",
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
    "group",
    "info",
    "iterate",
    "remote_class",
    "report_progress",
    "wait",
]
