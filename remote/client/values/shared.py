"""What the rest of the client sees of shared values: making them, and the objects that keep them alive."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from remote.access.value_transfer import ValueTransfer, is_on_this_machine
from remote.calls import value_files
from remote.calls.pickling.inputs import Pickled, SharedInput, out_of_band
from remote.calls.pickling.values import Payload, size_of
from remote.calls.value_files import OpenFile, StoredResult
from remote.client.threads.activity import Awaited
from remote.client.threads.task_thread import TaskThread
from remote.client.values.moving import ValueMover
from remote.client.values.owner import ValueOwner
from remote.client.values.reading import ValueReader
from remote.exceptions import ClusterError
from remote.protocol.records import WorkerSpec
from remote.shipping.state.pickling import NO_NEEDS, Needs, needs_of
from remote.system import host
from remote.system.shared_memory import Segment, offer_of

_LISTED_S = 5.0
"""How long the list of this machine's workers is trusted."""


class SharedValue:
    """A value lives as long as this object, which its future and the calls that still need it refer to."""

    __slots__ = ("_values", "key", "needs", "pins", "size", "title")

    def __init__(self, values: OwnedValues, key: str, size: int, title: str, needs: Needs) -> None:
        self._values, self.key, self.size, self.title, self.needs = values, key, size, title, needs
        self.pins: object = None

    def __del__(self) -> None:
        self._values.owner.free_soon(self.key)

    def read(self, deadline: float, calls: Awaited) -> Pickled:
        """`calls` are those of the function that would compute the value again, which may need this job's CPUs."""
        self._values.owner.check_usable(self.title)
        return self._values.reader.pickle_of(self.key, deadline, calls)

    def as_input(self, may_wait: bool) -> SharedInput:
        """Raises `ClusterError` or `ValueLostError` if no call can have the value."""
        owner = self._values.owner
        owner.check_usable(self.title)
        owner.locate(self.key)
        return SharedInput(self.key, self.size, owner.may_change(self.key), may_wait)

    def workers(self) -> list[str]:
        return self._values.owner.workers_of(self.key)

    def count_as_read(self) -> None:
        """Wait if the value is being computed again, and let that never happen afterwards."""
        owner = self._values.owner
        owner.check_usable(self.title)
        while not owner.note_read(self.key, self._values.reader.await_whereabouts(self.key).id):
            pass

    @property
    def was_recomputed(self) -> bool:
        return self._values.owner.was_recomputed(self.key)

    def call_when_computed(self, callback: Callable[[], None]) -> bool:
        """If the value is being computed again, call back once that is over, on any thread. Say whether it is."""
        return self._values.owner.call_when_computed(self.key, callback)


class OwnedValues:
    """`task_thread` does the transfers that the program's own threads do not wait for."""

    def __init__(self, owner: ValueOwner, transfer: ValueTransfer, task_thread: TaskThread) -> None:
        self.owner, self.reader, self._transfer = owner, ValueReader(owner, transfer), transfer
        self._mover = ValueMover(owner, self.reader, transfer, task_thread)
        self._local_workers: tuple[float, list[WorkerSpec]] = -_LISTED_S, []

    def of_result(self, body: bytes, title: str, recompute: Callable[[str], None] | None = None) -> SharedValue:
        """Take on a result that an actor has stored. `recompute` gets its key, and must lead to `recomputed`."""
        stored = StoredResult.decode(body)
        with self.owner.changing() as state:
            state.add(stored.id, title)
            self.recomputed(stored.id, (body, ()), recompute)
        return SharedValue(self, stored.id, stored.size, title, frozenset(stored.needs))

    def recomputed(self, key: str, outcome: Payload | str, recompute: Callable[[str], None] | None) -> None:
        """`outcome` is the call's reply, or says why it failed."""
        owner, file = self.owner, None
        if not isinstance(outcome, str) and not value_files.is_stored(outcome[0]):
            try:
                file, value_id = value_files.temporary_file(), value_files.new_value_id()
                size = value_files.write(file.fd, value_id, *outcome)
            except OSError as error:
                outcome = str(error)
        with owner.changing() as state:
            if isinstance(outcome, str):
                state.not_computed(key, outcome)
            elif file:
                if state.computed(key, value_id, size, None, may_recompute=False):
                    owner.files[key] = file
            else:
                stored = StoredResult.decode(outcome[0])
                if state.computed(key, stored.id, stored.size, stored.worker, recompute is not None) and recompute:
                    owner.recomputers[key] = recompute
        owner.call_back(key)

    def put(self, payload: Payload, title: str) -> SharedValue:
        """Give the value to a worker on this machine. If none takes it, keep it in a file until a worker needs it."""
        key = value_files.new_value_id()
        value = SharedValue(self, key, 0, title, needs_of(payload))
        value.pins, workers = getattr(payload[1], "pins", None), self._workers_here()
        if workers:
            with contextlib.closing(Segment(0)) as segment:
                value.size = value_files.write(segment.fileno(), key, *payload)
                for worker in workers:
                    with contextlib.suppress(ClusterError):
                        self._give(value, worker, segment)
                        return value
            self._local_workers = -_LISTED_S, []
        self._keep(value, value_files.temporary_file(), payload)
        return value

    def keep_for_calls(self, payload: Payload, title: str) -> tuple[SharedValue, SharedInput]:
        """Make a value that each reader needs once. This process keeps a copy, so no master or worker is waited for."""
        value = SharedValue(self, value_files.new_value_id(), 0, title, NO_NEEDS)
        value.pins = getattr(payload[1], "pins", None)
        file = self._memory_for(size_of(payload)) if sys.platform == "linux" else value_files.temporary_file()
        self._keep(value, file, payload)
        return value, SharedInput(value.key, value.size, False, True, is_read_once=True, offer=file.offer)

    def _memory_for(self, size: int) -> OpenFile:
        if (fd := self.owner.spares.take("", size)) is None:
            with contextlib.closing(Segment(0)) as segment:
                fd = os.dup(segment.fileno())
        return OpenFile(fd, offer_of(fd))

    def _keep(self, value: SharedValue, file: OpenFile, payload: Payload) -> None:
        value.size = value_files.write(file.fd, value.key, *payload)
        with self.owner.changing() as state:
            state.add(value.key, value.title)
            state.computed(value.key, value.key, value.size, None, may_recompute=False)
            self.owner.files[value.key] = file

    def _give(self, value: SharedValue, worker: WorkerSpec, segment: Segment) -> None:
        try:
            self._transfer.store(worker, value.key, self.owner.client_id, segment.fileno(), segment.offer)
        except BaseException:  # The worker may have the value all the same, and is now told to free it.
            self.owner.note_copied(value.key, value.key, worker)
            raise
        with self.owner.changing() as state:
            state.add(value.key, value.title)
            state.computed(value.key, value.key, value.size, worker, may_recompute=False)

    def _workers_here(self) -> list[WorkerSpec]:
        listed_at, workers = self._local_workers
        if time.monotonic() > listed_at + _LISTED_S:
            workers = list(filter(is_on_this_machine, self.owner.list_workers(host.machine_id())))
            self._local_workers = time.monotonic(), workers
        return workers

    def answer(self, question: str, args: tuple[Any, ...]) -> Any:
        """Answer a job that needs a value (see `job/actor/shared_values.py`). Only "value_bytes" can take long."""
        answers: dict[str, Callable[..., Any]] = {
            "value_locate": self.owner.locate,
            "value_read": self.owner.note_read,
            "value_source": self.owner.begin_fetch,
            "value_copied": self.owner.note_copied,
            "value_bytes": self._bytes_of,
        }
        return answers[question](*args)

    def _bytes_of(self, key: str, value_id: str, start: int, stop: int) -> Any:
        view = self.reader.bytes_of(key, value_id, start, stop)
        return None if view is None else out_of_band(view)

    def close(self) -> None:
        self.owner.close()
        self._transfer.close()
