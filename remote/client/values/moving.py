"""Moves an owner's values off a worker that drains or leaves: to another worker or, if none takes them, to the owner.

The bytes pass through the owner, since workers have no right to talk to each other.
"""

from __future__ import annotations

import contextlib
import os
import random
from functools import partial

from remote.access.value_transfer import ValueTransfer
from remote.calls import value_files
from remote.client.output import notice
from remote.client.threads.task_thread import TaskThread
from remote.client.values.owner import ValueOwner
from remote.client.values.reading import ValueReader
from remote.exceptions import ClusterError, ValueLostError
from remote.protocol.records import WorkerSpec
from remote.system.shared_memory import write_at

_TARGETS_TRIED = 3


class ValueMover:
    """Each value is a task of its own on `task_thread`, so that the thread's other work gets its turns."""

    def __init__(
        self, owner: ValueOwner, reader: ValueReader, transfer: ValueTransfer, task_thread: TaskThread
    ) -> None:
        self._owner, self._reader, self._transfer, self._task_thread = owner, reader, transfer, task_thread
        self._moving: set[str] = set()
        owner.on_move_asked = self._begin

    def _begin(self, worker: WorkerSpec) -> None:
        with self._owner.changing() as state:
            state.leaving.add(worker.id)
            if worker.id not in self._moving:
                self._moving.add(worker.id)
                self._task_thread.add(lambda: self._move_next(worker, self._owner.list_workers()))

    def _move_next(self, worker: WorkerSpec, workers: list[WorkerSpec]) -> None:
        with self._owner.changing() as state:
            there = state.on_worker.get(worker.id, {})
            while (value := next(iter(there.values()), None)) and state.vacate(value.key, worker.id):
                pass
            if value is None or self._owner.is_closed:
                self._moving.remove(worker.id)
                state.leaving.discard(worker.id)  # It may be resumed, and refuses values for as long as it is not.
                return
            targets = [each for each in workers if each.id not in state.leaving]
            key, value_id, size = value.key, value.id, value.size
        try:
            self._move(key, value_id, size, targets)
        except (ClusterError, OSError) as error:
            if not self._owner.is_closed:
                notice(f"shared values cannot be moved off the worker on {worker.hostname}: {error}")
            with self._owner.changing():
                self._moving.remove(worker.id)
            return
        except ValueLostError:  # Whoever needs the value will be told.
            pass
        self._task_thread.add(self._move_next, worker, workers)

    def _move(self, key: str, value_id: str, size: int, targets: list[WorkerSpec]) -> None:
        file = value_files.temporary_file()
        if not self._reader.copy(key, value_id, range(size), partial(write_at, file.fd)):
            return
        # A generator of its own leaves the program's random stream alone.
        for target in random.Random(os.urandom(8)).sample(targets, min(len(targets), _TARGETS_TRIED)):
            with contextlib.suppress(ClusterError):
                self._transfer.store(target, value_id, self._owner.client_id, file.fd)
                self._owner.note_copied(key, value_id, target)
                return
        with self._owner.changing() as state:
            if state.copied_here(key, value_id):
                self._owner.files[key] = file
