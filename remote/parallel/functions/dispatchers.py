"""The program's function dispatchers, one for each set of options, and what becomes of their calls at its exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Hashable

from remote.client import connect
from remote.client.actor_definition import ActorDefinition
from remote.client.futures import ErrorFactory
from remote.client.output import notice
from remote.client.threads import activity
from remote.exceptions import ClusterError
from remote.options import actor_options as opts
from remote.parallel.functions.dispatcher import FunctionDispatcher
from remote.parallel.functions.process import Functions
from remote.parallel.functions.reporter import start_reporting
from remote.shipping import project

_EXIT_NOTICE_S = 2.0
_EXIT_POLL_S = 0.01

_dispatchers: dict[Hashable, FunctionDispatcher] = {}
_parents: list[FunctionDispatcher] = []
"""In a forked child, the parent's dispatchers. Collecting them would touch the parent's sockets."""
_lock = threading.RLock()


def key_of(options: opts.Checked) -> str:
    """Return a text that is the same for options that may share processes."""
    return repr(sorted(({"n_cpu": opts.resources(options).cpu} | options).items()))


def dispatcher_for(options: opts.Checked, options_key: str) -> FunctionDispatcher:
    """A process keeps the folder and the `setup` that it started with, so a change of those needs new processes."""
    client = connect.current_core()
    key = client, client.file_selection, project.working_folder(), options_key
    found = _dispatchers.get(key)
    if found and not found.error:
        return found
    if client.error:
        raise ClusterError(f"a remote function cannot be called: {client.error}")
    made = FunctionDispatcher(ActorDefinition(Functions, options, (), {}, keeps=False), _all)
    with _lock:
        start_reporting(client, _all)
        for ended in [each for each, dispatcher in _dispatchers.items() if dispatcher.error]:
            del _dispatchers[ended]
        atexit.unregister(_finish_all)
        atexit.register(_finish_all)  # registered after the client's handler, so as to run before it
        return _dispatchers.setdefault(key, made)


def _all() -> list[FunctionDispatcher]:
    return list(_dispatchers.values())


def _finish_all() -> None:
    """As with an executor, a program does not exit before its calls are done, unless an exception has ended it."""
    try:
        if getattr(sys, "last_value", None) is None:
            with activity.blocked(_all()):
                _wait_for_calls()
    finally:
        closed = ErrorFactory.saying(ClusterError, "the program has ended")
        closed.told = True
        dispatchers = _all()
        for dispatcher in dispatchers:
            dispatcher.error = dispatcher.error or closed
            dispatcher.wake()
        for dispatcher in dispatchers:
            dispatcher.join()


def _wait_for_calls() -> None:
    notice_at = time.monotonic() + _EXIT_NOTICE_S
    while count := sum(dispatcher.unfinished for dispatcher in _all()):
        if time.monotonic() > notice_at:
            notice(f"the program waits for {count} call(s) of remote functions before it exits. Ctrl-C ends them")
            notice_at = float("inf")
        time.sleep(_EXIT_POLL_S)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _parents.extend(_dispatchers.values())
    _dispatchers.clear()


os.register_at_fork(after_in_child=_after_fork)
