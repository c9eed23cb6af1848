"""A high job's word to its worker on how fast it goes: an actor's side, which notes its calls, and the worker's."""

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
_WAKE_SUFFIX = ".bell"
_STALE_S = 30.0
"""A better kind of step gives way to a lesser one that has gone on for this long without it."""


class Spans:
    """Notes when an actor is in a call, and rings the worker at a change if it has asked for that."""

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
            # Not `pack_into`, which first clears what the worker may be reading.
            self._page[: layout.SPANS.size] = layout.SPANS.pack(*done, busy_s, now, self._running > 0)
            if self._page[layout.WAKE_WANTED] and was_busy != (self._running > 0):
                self._page[layout.WAKE_WANTED] = 0
                with contextlib.suppress(BlockingIOError):
                    os.write(self._wake_fd, b"!")


class Progress(NamedTuple):
    source: tuple[int, bool]
    """Two of these can be compared only if they have the same."""
    now: float
    worked_s: float
    """For an actor that works only in its calls, its time in them. Else the same as `now`."""
    work: float
    """In the job's own unit."""
    stepped_at: float
    idle_s: float | None
    """For how long such an actor has been between calls, if it is."""
    step_work: float = 1.0
    """The work in an average step."""


class StepsFile:
    """Made by the worker. It can be read until the last reference to it goes, even once it is removed."""

    def __init__(self, path: bytes) -> None:
        self.path, self._wake_path = path, path + _WAKE_SUFFIX.encode()
        with open(path, "w+b") as file:
            file.write(bytes(layout.SIZE))  # a hole would mean SIGBUS once the disk is full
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
        kinds[0] = calls, calls, changed_at if calls else 0.0, ended_at
        latest = max(moment for _, _, moment, _ in kinds.values())
        kind = next((kind for kind, (steps, _, at, _) in kinds.items() if steps and at >= latest - _STALE_S), 0)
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
    """The `PYTHONPATH` under which a program counts its optimizer steps."""
    return b":".join(filter(None, (_STARTUP_FOLDER, env.get(b"PYTHONPATH"))))


def path_for(ipc: bytes) -> bytes:
    return ipc + b".steps"


def remove(path: bytes) -> None:
    for name in (path, path + _WAKE_SUFFIX.encode()):
        with contextlib.suppress(OSError):
            os.unlink(name)
