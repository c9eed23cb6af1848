"""Notices when the worker's disk is full or hangs. `run` needs a thread, since a network disk can block for ever."""

from __future__ import annotations

import contextlib
import shutil
import threading
import time
from pathlib import Path

from remote.protocol.records import printable
from remote.resources import MIB, format_size

_PERIOD_S = 1.0
_SLOW_S = 3.0
_LEAST_BYTES = 16 * MIB


class DiskWatch:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._full = ""
        self._asked_at: float | None = None

    @property
    def trouble(self) -> str:
        """Why the worker should take no job now, or an empty text."""
        asked_at = self._asked_at
        if asked_at is not None and time.monotonic() - asked_at > _SLOW_S:
            return printable(f"has a disk that does not answer ({self._folder})")
        return printable(self._full)

    def run(self, stopped: threading.Event) -> None:
        while not stopped.wait(_PERIOD_S):
            self.check()

    def check(self) -> None:
        self._asked_at = time.monotonic()
        with contextlib.suppress(OSError):  # A job that cannot make its folder reports the error itself.
            usage = shutil.disk_usage(self._folder)
            is_full = usage.free < min(_LEAST_BYTES, usage.total // 16)
            self._full = f"has a full disk ({format_size(usage.free)} free in {self._folder})" if is_full else ""
        self._asked_at = None
