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

from remote import exceptions
from remote import pickle_migration as _pickle_migration
from remote._version import VERSION as __version__
from remote.shipping import watch_imports as _watch_imports

_watch_imports()
_pickle_migration.install()

if TYPE_CHECKING:
    from remote import client
    from remote.client.actors import call, destroy, get_actor, info
    from remote.client.broadcasting import broadcast
    from remote.client.cancelling import cancel
    from remote.client.connect import connect, disconnect
    from remote.client.decorator import remote_class
    from remote.client.futures import FutureObject
    from remote.client.gathering import as_completed, gather, wait
    from remote.client.progress import report_progress
    from remote.client.putting import put
    from remote.client.timeline.trace import timeline
    from remote.parallel.functions.decorator import remote_function
    from remote.parallel.group import group
    from remote.parallel.iteration.iterate import iterate
    from remote.parallel.pools.executor import Executor
    from remote.parallel.pools.pool import Pool
    from remote.parallel.vector.vector_env import VectorEnv
else:
    _MODULES = {
        **dict.fromkeys(("call", "destroy", "get_actor", "info"), "client.actors"),
        "broadcast": "client.broadcasting",
        "cancel": "client.cancelling",
        **dict.fromkeys(("connect", "disconnect"), "client.connect"),
        "remote_class": "client.decorator",
        "FutureObject": "client.futures",
        **dict.fromkeys(("as_completed", "gather", "wait"), "client.gathering"),
        "report_progress": "client.progress",
        "put": "client.putting",
        "timeline": "client.timeline.trace",
        "remote_function": "parallel.functions.decorator",
        "Executor": "parallel.pools.executor",
        "Pool": "parallel.pools.pool",
        "group": "parallel.group",
        "iterate": "parallel.iteration.iterate",
        "VectorEnv": "parallel.vector.optional",
    }

    def __getattr__(name):
        """Import a public name when it is first used, since daemons and most commands never need the client."""
        if name not in __all__:
            raise AttributeError(f"module 'remote' has no attribute {name!r}")
        # The client comes first, or threads that ask for different names could deadlock on each other's imports.
        client = importlib.import_module("remote.client")
        if name == "client":
            return client
        globals()[name] = found = getattr(importlib.import_module(f"remote.{_MODULES[name]}"), name)
        return found

    def __dir__():
        return sorted(__all__)


__all__ = [
    "Executor",
    "FutureObject",
    "Pool",
    "VectorEnv",
    "__version__",
    "as_completed",
    "broadcast",
    "call",
    "cancel",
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
    "put",
    "remote_class",
    "remote_function",
    "report_progress",
    "timeline",
    "wait",
]
