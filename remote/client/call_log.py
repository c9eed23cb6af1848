"""When the program's latest calls ran, as their processes measured it. `remote.timeline` is made from this.

An entry holds many calls, in the form in which they arrived, so that a program that writes no timeline pays little.
"""

from __future__ import annotations

import functools
import os
import threading
import time
from collections import deque
from typing import Literal, NamedTuple

from remote.calls.stream import CallRecord
from remote.protocol.records import Route
from remote.resources import MIB

Outcome = Literal["done", "failed", "cancelled", "lost"]
"""A lost call's process ended without a reply. Its times are when it was sent and given up, by this program's clock."""

_ENTRY_BYTES = 200
"""What an entry takes beside its data."""


class Process(NamedTuple):
    job: str
    label: str
    attempt: int
    pid: int
    worker: str
    hostname: str


class Entry(NamedTuple):
    process: Process
    received_at: float
    """By this program's monotonic clock. The times in `data` go by the process's."""
    calls: int
    data: bytes
    """A batch's `Items.times`, or the body of a TIMES record if there is no `name`."""
    name: str = ""
    last_outcome: Outcome = "done"
    """A batch stops at its first error, so all its other items are done."""


class CallLog:
    """Any thread may use it. It drops its oldest entries to stay within `limit_bytes`."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.clear()

    def clear(self) -> None:
        self._lock = threading.RLock()
        self._entries: deque[Entry] = deque()
        self._bytes = self._dropped = 0

    def add(self, entry: Entry) -> None:
        with self._lock:
            self._entries.append(entry)
            self._bytes += _ENTRY_BYTES + len(entry.data)
            while self._bytes > self.limit_bytes and self._entries:
                oldest = self._entries.popleft()
                self._bytes -= _ENTRY_BYTES + len(oldest.data)
                self._dropped += oldest.calls

    def read(self) -> tuple[list[Entry], int]:
        """Return the entries, and how many calls have been dropped."""
        with self._lock:
            return list(self._entries), self._dropped


def process_of(job: str, label: str, route: Route) -> Process:
    return _shared_process(job, label, route.attempt, route.place.pid, route.worker.id, route.worker.hostname)


def add_methods(process: Process, record: CallRecord) -> None:
    """Log the calls of a TIMES record."""
    if record.name.isdecimal():
        methods.add(Entry(process, time.monotonic(), int(record.name), bytes(record.body)))


_shared_process = functools.lru_cache(maxsize=1024)(Process)

batches = CallLog(8 * MIB)
"""The calls of functions, pools and executors."""
methods = CallLog(4 * MIB)
"""The calls of actors' methods. They are kept apart, since one busy actor would soon push out everything else."""

os.register_at_fork(after_in_child=batches.clear)
os.register_at_fork(after_in_child=methods.clear)
