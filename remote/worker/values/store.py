"""The files that hold a worker's values: shared memory at first, and files on its disk once it is over its budget.

No file has a name, so the kernel frees them all however the worker ends.
"""

from __future__ import annotations

import errno
import logging
import os
import resource
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from remote.calls.spare_files import SpareFiles
from remote.system.linux import reopen
from remote.transport.event_loop import EventLoop
from remote.worker.value_ledger import ValueEntry, ValueLedger

log = logging.getLogger(__name__)

OnStored = Callable[[str], object]
"""Gets an empty text, or the reason why the value was not stored."""


class ValueStore:
    def __init__(self, loop: EventLoop, folder: Path, ledger: ValueLedger) -> None:
        self._loop, self._folder, self.ledger = loop, folder, ledger
        self._fds: dict[str, int] = {}
        self._unanswered: list[tuple[str, OnStored]] = []
        """Whoever stores a value waits until the memory is within the budget again, so nobody can outrun the disk."""
        self._spilling = False
        self.spares = SpareFiles(loop)

    def add(self, entry: ValueEntry, fd: int, on_stored: OnStored) -> None:
        """Take the descriptor over."""
        try:
            if entry.id not in self._fds:
                if len(self._fds) >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:  # Jobs need descriptors too.
                    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                self._fds[entry.id] = reopen(fd, os.O_RDWR)
                self.ledger.add(entry)
        except OSError as error:
            on_stored(f"the worker cannot hold another value: {error.strerror}")
        else:
            self._unanswered.append((entry.id, on_stored))
            self._keep_to_budget()
        finally:
            os.close(fd)

    def descriptor(self, value_id: str) -> int:
        """Return the value's descriptor, which stays valid until the event loop next runs."""
        self.ledger.note_used(value_id)
        return self._fds[value_id]

    def free(self, value_ids: list[str]) -> None:
        for value_id in value_ids:
            if value_id in self._fds:
                entry, fd = self.ledger.entries[value_id], self._fds.pop(value_id)
                if entry.on_disk or self._spilling:  # The file may be the one that is being written to the disk.
                    os.close(fd)
                else:
                    self.spares.add(fd, entry.user, entry.size)
                self.ledger.remove(value_id)
        self._keep_to_budget()

    def close(self) -> None:
        self._unanswered.clear()
        self._spilling = True
        self.free(list(self._fds))
        self.spares.trim(0)

    def _keep_to_budget(self) -> None:
        self.spares.trim(self.ledger.budget - self.ledger.memory)
        entry = self.ledger.next_to_spill()
        if entry is None:
            self._answer("")
        elif not self._spilling:
            arguments = entry, os.dup(self._fds[entry.id])
            self._spilling = True
            threading.Thread(target=self._spill, args=arguments, name="xparl-spill", daemon=True).start()

    def _spill(self, entry: ValueEntry, source: int) -> None:
        """This runs on a thread of its own."""
        try:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                done = 0
                while done < entry.size and (sent := os.sendfile(file.fileno(), source, done, entry.size - done)):
                    done += sent
                # A network file system reports a full disk only when a descriptor is closed.
                os.close(os.dup(file.fileno()))
                self._loop.post(self._on_spilled, entry, os.dup(file.fileno()))
        except OSError as error:
            self._loop.post(self._on_spill_error, error)
        finally:
            os.close(source)

    def _on_spilled(self, entry: ValueEntry, fd: int) -> None:
        self._spilling = False
        if self.ledger.entries.get(entry.id) is entry:
            self._fds[entry.id], fd = fd, self._fds[entry.id]
            self.ledger.note_spilled(entry)
        os.close(fd)
        self._keep_to_budget()

    def _on_spill_error(self, error: OSError) -> None:
        """Give the newest values back to their senders, who still have them."""
        log.warning("values cannot be written to %s: %s", self._folder, error)
        refused = [value_id for value_id, _ in self._unanswered]
        self._answer(f"the worker's memory for values is full, and so is its disk: {error.strerror}")
        self.free(refused)
        self._spilling = False

    def _answer(self, error: str) -> None:
        unanswered, self._unanswered = self._unanswered, []
        for _, on_stored in unanswered:
            on_stored(error)
