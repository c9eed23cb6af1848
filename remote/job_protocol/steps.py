"""How a high job reports its speed: an actor writes `Spans`, and the worker reads a `StepsFile`.

`startup/xparl_steps.py` has the file's layout, and counts the steps.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from remote.job_protocol.startup import xparl_steps as layout

_STARTUP_FOLDER = os.fsencode(Path(layout.__file__).parent)
_WAKE_SUFFIX = ".wake"
_STALE_S = 30.0
"""Reported steps are preferred to optimizer steps, and those to calls, unless they lag by more than this."""


class Spans:
    """Notes when an actor is in a call, and wakes the worker at a change if the worker has asked for that."""

    def __init__(self, page: mmap.mmap) -> None:
        self._page, self._lock = page, threading.Lock()
        self._wake_fd = os.open(os.environ[layout.VARIABLE] + _WAKE_SUFFIX, os.O_RDWR | os.O_NONBLOCK)
        self._running = 0
        self._change(0)

    def begin(self) -> None:
        self._change(1)

    def end(self) -> None:
        self._change(-1)

    def _change(self, by: int) -> None:
        with self._lock:
            calls, ended_at, busy_s, changed_at, was_busy = layout.SPANS.unpack_from(self._page)
            now = time.monotonic()
            self._running += by
            busy_s += (now - changed_at) * was_busy
            done = (calls + 1, busy_s) if by < 0 else (calls, ended_at)
            # `pack_into` would first clear the bytes, which the worker may be reading.
            self._page[: layout.SPANS.size] = layout.SPANS.pack(*done, busy_s, now, self._running > 0)
            if self._page[layout.WAKE_WANTED] and was_busy != (self._running > 0):
                self._page[layout.WAKE_WANTED] = 0
                with contextlib.suppress(BlockingIOError):
                    os.write(self._wake_fd, b"!")


class Progress(NamedTuple):
    source: tuple[int, bool]
    """The kind of step, and whether the clock runs only in calls. Only readings of one source can be compared."""
    now: float
    worked_s: float
    """The time spent in calls, for an actor that works only in its calls. For other jobs it equals `now`."""
    work: float
    """The work done so far, in the job's own unit."""
    stepped_at: float
    idle_s: float | None
    """For how long such an actor has been between calls, or None if it is busy."""
    step_work: float = 1.0
    """The work in an average step."""


class StepsFile:
    """The worker's side of the file. It can be read for as long as this object lives, even after its removal."""

    def __init__(self, path: bytes) -> None:
        self.path, self._wake_path = path, path + _WAKE_SUFFIX.encode()
        with open(path, "w+b") as file:
            file.write(bytes(layout.SIZE))  # A sparse file would cause SIGBUS once the disk is full.
            file.flush()
            self._page = mmap.mmap(file.fileno(), layout.SIZE)
        os.mkfifo(self._wake_path, 0o600)
        self.wake_fd = os.open(self._wake_path, os.O_RDWR | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self.wake_fd)

    def request_wake(self) -> None:
        """Make `wake_fd` readable when the actor next begins or ends being busy."""
        with contextlib.suppress(BlockingIOError):
            os.read(self.wake_fd, 4096)
        self._page[layout.WAKE_WANTED] = 1

    def read(self) -> Progress:
        data, now = self._page[:], time.monotonic()
        calls, ended_at, busy_s, changed_at, busy = layout.SPANS.unpack_from(data)
        kinds = {kind: _total(data, kind) for kind in (layout.REPORTED, layout.OPTIMIZER)}
        # Calls are the last resort as a kind of step.
        kinds[0] = calls, calls, changed_at if calls else 0.0, ended_at
        latest = max(moment for _, _, moment, _ in kinds.values())
        fresh = [kind for kind, (steps, _, moment, _) in kinds.items() if steps and moment >= latest - _STALE_S]
        kind = fresh[0] if fresh else 0
        steps, work, moment, in_calls = kinds[kind]
        step_work = work / steps if steps else 1.0
        if not changed_at or (kind and data[layout.WORKS_BETWEEN_CALLS]):
            return Progress((kind, False), now, now, work, moment, None, step_work)
        since_s = now - changed_at
        idle_s = None if busy else since_s
        return Progress((kind, True), now, busy_s + since_s * busy, work, in_calls, idle_s, step_work)


def _total(data: bytes, kind: int) -> tuple[float, float, float, float]:
    counters = data[kind : kind + layout.COUNTERS * layout.COUNTER.size]
    steps, work, moments, in_calls = zip(*layout.COUNTER.iter_unpack(counters), strict=True)
    return sum(steps), sum(work), max(moments), max(in_calls)


def python_path(env: Mapping[bytes, bytes]) -> bytes:
    """Return the `PYTHONPATH` that makes a program count its optimizer steps."""
    return b":".join(filter(None, (_STARTUP_FOLDER, env.get(b"PYTHONPATH"))))


def path_for(ipc: bytes) -> bytes:
    return ipc + b".steps"


def remove(path: bytes) -> None:
    for name in (path, path + _WAKE_SUFFIX.encode()):
        with contextlib.suppress(OSError):
            os.unlink(name)
