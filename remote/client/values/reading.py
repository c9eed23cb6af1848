"""Reads a value's bytes in its owner: for the program itself, for a job that cannot reach it, or to move it."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from remote.access.value_transfer import Take, ValueTransfer
from remote.calls import value_files
from remote.calls.buffer_pool import allocate
from remote.calls.pickling.inputs import Pickled
from remote.calls.value_files import OpenFile, Whereabouts
from remote.client.threads import activity
from remote.client.values.owner import ValueOwner
from remote.exceptions import ClusterError
from remote.protocol.error_codes import Refusal
from remote.protocol.records import WorkerSpec

T = TypeVar("T")

_AGAIN_S = 0.1
_UNREACHABLE_S = 30.0
"""How long to try workers that do not answer, although the master has not given up on them."""


class ValueNotReady(Exception):
    """A reader's deadline has passed while the value was being computed again, or its worker did not answer."""


class ValueReader:
    """The methods block, and raise `ValueLostError` or `ClusterError`. Any thread but the I/O thread may call them."""

    def __init__(self, owner: ValueOwner, transfer: ValueTransfer) -> None:
        self._owner, self._transfer = owner, transfer

    def pickle_of(self, key: str, deadline: float, calls: activity.Awaited) -> Pickled:
        """Return a private copy of the value's pickle. The deadline ends waits, but no transfer that is under way."""
        while True:
            if (found := self._owner.locate(key)) is None:
                with activity.blocked((calls,), deadline):
                    found = self.await_whereabouts(key, deadline)
            memory = self._contents(key, found, deadline)
            if memory is not None and self._owner.note_read(key, found.id):
                return value_files.pieces(memory, found.id)

    def await_whereabouts(self, key: str, deadline: float = math.inf) -> Whereabouts:
        while (found := self._owner.locate(key)) is None:
            if time.monotonic() >= deadline:
                raise ValueNotReady("its result was lost with a worker, and is being computed again")
            self._owner.await_change(_AGAIN_S)
        return found

    def bytes_of(self, key: str, value_id: str, start: int, stop: int) -> memoryview | None:
        """Return part of the value's file, or None if that computation of the value has been lost."""
        if not self._own_file(key, value_id):
            memory = memoryview(allocate(stop - start))
            if self.copy(key, value_id, range(start, stop), partial(_put_into, memory, start)):
                return memory
        file = self._own_file(key, value_id)  # The value may just have been moved here.
        return value_files.part(file.fd, start, stop) if file else None

    def copy(self, key: str, value_id: str, span: range, take: Take) -> bool:
        def read_from(worker: WorkerSpec) -> bool:
            self._transfer.read(worker, value_id, span, take)
            return True

        return bool(self._from_a_holder(key, value_id, read_from))

    def _own_file(self, key: str, value_id: str) -> OpenFile | None:
        file, found = self._owner.files.get(key), self._owner.locate(key)
        return file if found and found.id == value_id else None

    def _contents(self, key: str, found: Whereabouts, deadline: float) -> Any:
        def read_from(worker: WorkerSpec) -> Any:
            if (fd := self._transfer.open(worker, found.id)) is not None:
                try:
                    return value_files.contents(fd, found.size)
                finally:
                    os.close(fd)
            memory = allocate(found.size)
            self._transfer.read(worker, found.id, range(found.size), partial(_put_into, memoryview(memory), 0))
            return memory

        if file := self._own_file(key, found.id):
            return value_files.contents(file.fd, found.size)
        return self._from_a_holder(key, found.id, read_from, deadline)

    def _from_a_holder(
        self, key: str, value_id: str, read_from: Callable[[WorkerSpec], T], deadline: float = math.inf
    ) -> T | None:
        """Return None once no worker has this computation of the value."""
        failing_since = None
        while (found := self._owner.locate(key)) and found.id == value_id and found.workers:
            for worker in found.workers:
                try:
                    return read_from(worker)
                except ClusterError as error:
                    if isinstance(error, Refusal) and error.code == "not_found":
                        self._owner.on_missing(worker.id, [value_id])
                        continue
                    failing_since = failing_since or time.monotonic()
                    if time.monotonic() - failing_since > _UNREACHABLE_S:
                        raise ClusterError(f"a shared value cannot be read: {error}") from None
                    self._owner.suspect(worker.id)
            if failing_since and time.monotonic() >= deadline:
                raise ValueNotReady("the worker that holds its result does not answer")
            time.sleep(_AGAIN_S)
        return None


def _put_into(memory: memoryview, start: int, chunk: memoryview, offset: int) -> None:
    memory[offset - start : offset - start + len(chunk)] = chunk
