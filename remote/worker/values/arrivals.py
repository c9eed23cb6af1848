"""A value that one of the worker's jobs is still fetching. Other workers' jobs can read as much as has arrived."""

from __future__ import annotations

import threading

from remote.calls.value_files import OpenFile


class Arrival:
    """The event loop notes the progress, and the threads that send the value wait for it."""

    def __init__(self, file: OpenFile) -> None:
        self.file = file
        self._changed = threading.Condition()
        self._size = 0
        self._is_over = False

    def note_size(self, size: int) -> None:
        with self._changed:
            self._size = size
            self._changed.notify_all()

    def end(self) -> None:
        with self._changed:
            self._is_over = True
            self._changed.notify_all()

    def await_size(self, size: int, timeout_s: float) -> bool:
        """Say whether the value's first `size` bytes have arrived."""
        with self._changed:
            self._changed.wait_for(lambda: self._size >= size or self._is_over, timeout_s)
            return self._size >= size
