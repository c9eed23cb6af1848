"""An actor's end, which is like that of a Python program: its threads finish, and then its exit handlers run."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import sys
import threading
import time
from typing import Any

from remote.system.linux import libc

CALL_THREAD = "xparl-call"
GRACE_S = 10.0
"""How long the actor's threads may go on, unless whoever ends the actor gives another time."""


def unfinished() -> list[Any]:
    """Return the threads and the `multiprocessing` children that Python would wait for at its exit."""
    ours = (threading.main_thread().name, CALL_THREAD)
    threads = [thread for thread in threading.enumerate() if not thread.daemon and thread.name not in ours]
    processes = sys.modules.get("multiprocessing.process")
    return [*threads, *(child for child in (processes.active_children() if processes else ()) if not child.daemon)]


def finish_threads(grace_s: float) -> list[str]:
    """Wait for the threads and children, and return the names of those that outlast the grace period."""
    deadline = time.monotonic() + grace_s
    # These handlers make the standard executors end their idle threads and processes, and wait for the busy ones.
    for handler in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        threading.Thread(target=handler, daemon=True).start()
    while (left := unfinished()) and time.monotonic() < deadline:
        left[0].join(min(deadline - time.monotonic(), 1.0))
    return [each.name for each in left]


def run_exit_handlers() -> None:
    """Run the exit handlers and flush open files, as an interpreter's exit does, but without tearing down modules."""
    for child in unfinished():
        if hasattr(child, "kill"):  # The exit handler of `multiprocessing` would otherwise wait for this child.
            child.kill()
    atexit._run_exitfuncs()
    gc.collect()
    any_file: Any = io.IOBase.__base__  # Testing every object against the abstract class would take milliseconds.
    files = [thing for thing in gc.get_objects() if issubclass(type(thing), any_file)]
    for file in sorted(files, key=_depth):
        with contextlib.suppress(Exception):
            if file.writable():
                file.flush()
                if getattr(file, "name", None) not in (1, 2) and not isinstance(file, io.StringIO | io.BytesIO):
                    file.close()
    libc.fflush(None)


def _depth(file: io.IOBase) -> int:
    """Order files so that a wrapper closes before what it wraps: text, then gzip and its like, buffer, descriptor."""
    layers: Any = io.TextIOBase, (), (io.BufferedWriter, io.BufferedRandom), io.RawIOBase
    return next((depth for depth, kinds in enumerate(layers) if isinstance(file, kinds)), 1)
