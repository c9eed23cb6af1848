"""Runs the owner's state machine: feeds it what calls, workers and the master report, and carries out its actions."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from concurrent.futures import TimeoutError as NoAnswer
from functools import partial

from remote.calls.spare_files import SpareFiles
from remote.calls.value_files import OpenFile, Whereabouts
from remote.client.output import notice
from remote.client.threads.io_thread import IoThread
from remote.client.values.claims import Claims, Dialler
from remote.client.values.state import ClaimCopy, Recompute, ValueAction, ValueState
from remote.exceptions import ClusterError, ValueLostError
from remote.protocol import messages as m
from remote.protocol.records import WorkerSpec
from remote.resources import MIB

AskMaster = Callable[[m.Message, Callable[[m.Message | ClusterError], object]], object]

_LISTING_S = 5.0
_MOST_LISTED = 200
_SPARE_BYTES = 512 * MIB


class ValueOwner:
    """Any thread may use this, but for the methods that `Claims` calls. None of them waits for a worker."""

    on_move_asked: Callable[[WorkerSpec], None]
    """Set by `ValueMover`."""

    def __init__(self, io_thread: IoThread, client_id: str, dial: Dialler, ask_master: AskMaster) -> None:
        self._io_thread, self.client_id, self._dial, self._ask_master = io_thread, client_id, dial, ask_master
        self._changed = threading.Condition()
        self._state = ValueState()
        self.files: dict[str, OpenFile] = {}
        """The owner's own copies, by key. A file closes when it is dropped, by the last reader if not here."""
        self.spares = SpareFiles(io_thread.loop)
        self.recomputers: dict[str, Callable[[str], None]] = {}
        """For each value that may be computed again, what starts that. It keeps the call's arguments alive."""
        self._callbacks: dict[str, list[Callable[[], None]]] = {}
        self._claims: dict[str, Claims] = {}
        self._suspects: set[str] = set()
        self.is_closed = False

    @contextlib.contextmanager
    def changing(self) -> Iterator[ValueState]:
        """Lock the state for some events, and have the I/O thread carry out their actions."""
        with self._changed:
            try:
                yield self._state
            finally:
                if actions := self._state.take():
                    self._io_thread.loop.post(self._perform, actions)
                self._changed.notify_all()

    def await_change(self, timeout_s: float) -> None:
        with self._changed:
            self._changed.wait(timeout_s)

    def check_usable(self, title: str) -> None:
        if self._io_thread.orphaned:
            raise ClusterError(f"{title} was made before a fork, and only the parent process can use it")
        if self.is_closed:
            raise ClusterError(f"{title} was freed when its client disconnected. Read it before that")

    def locate(self, key: str) -> Whereabouts | None:
        """Return None while the value is being computed again. Raise `ValueLostError` if it is gone for good."""
        with self._changed:
            value = self._state.values.get(key)
            if value is None or self.is_closed:
                raise ValueLostError("a shared value was freed, since its future or its client has gone")
            if value.error:
                raise ValueLostError(value.error)
            if not value.id:
                return None
            return Whereabouts(value.id, value.size, list(value.holders.values()), value.is_here)

    def may_change(self, key: str) -> bool:
        with self._changed:
            value = self._state.values[key]
            return value.may_recompute or value.id != key

    def was_recomputed(self, key: str) -> bool:
        with self._changed:
            return self._state.values[key].id != key

    def workers_of(self, key: str) -> list[str]:
        with self._changed:
            return list(self._state.values[key].holders)

    def note_read(self, key: str, value_id: str) -> bool:
        with self.changing() as state:
            if may_use := state.read(key, value_id):
                self.recomputers.pop(key, None)
            return may_use

    def begin_fetch(self, key: str, value_id: str, worker: WorkerSpec) -> WorkerSpec | None:
        with self.changing() as state:
            return state.begin_fetch(key, value_id, worker)

    def note_copied(self, key: str, value_id: str, worker: WorkerSpec) -> None:
        with self.changing() as state:
            state.copied(key, value_id, worker)

    def call_when_computed(self, key: str, callback: Callable[[], None]) -> bool:
        with self._changed:
            value = self._state.values[key]
            is_computing = not (value.id or value.error or self.is_closed)
            if is_computing:
                self._callbacks.setdefault(key, []).append(callback)
            return is_computing

    def call_back(self, key: str) -> None:
        with self._changed:
            callbacks = self._callbacks.pop(key, [])
        for callback in callbacks:
            callback()

    def free_soon(self, key: str) -> None:
        """This takes no lock, so it is safe in `__del__`."""
        if not (self.is_closed or self._io_thread.orphaned):
            self._io_thread.loop.post(self._free, key)

    def list_workers(self, machine: str | None = None) -> list[WorkerSpec]:
        """Ask the master, and wait. The list is a sample if the cluster is large, and empty without a master."""
        answer: Future[m.Message | ClusterError] = Future()
        self._ask_master(m.GetWorkers(machine=machine, most=_MOST_LISTED), answer.set_result)
        with contextlib.suppress(NoAnswer):
            if isinstance(listing := answer.result(_LISTING_S), m.Workers):
                return listing.workers
        return []

    def suspect(self, worker: str) -> None:
        """A worker does not answer. Its copies count as lost only if the master has given up on it too."""
        with self._changed:
            if worker not in self._suspects:
                self._suspects.add(worker)
                self._ask_master(m.GetWorkers(ids=[worker]), partial(self._on_listed, worker))

    def ids_on(self, worker: str) -> list[str]:
        with self._changed:
            return list(self._state.on_worker.get(worker, ()))

    def on_missing(self, worker: str, value_ids: list[str]) -> None:
        with self.changing() as state:
            state.lose(worker, value_ids)

    def endpoints(self) -> set[str]:
        return {claims.endpoint for claims in list(self._claims.values())}

    # On the I/O thread

    def _free(self, key: str) -> None:
        with self.changing() as state:
            if key in state.values:
                state.free(key)
            if (file := self.files.pop(key, None)) and file.offer:
                self._keep_as_spare(file)
            self.recomputers.pop(key, None)

    def _keep_as_spare(self, file: OpenFile) -> None:
        from remote.system.linux import reopen  # This import works only on Linux, as does shared memory.

        with contextlib.suppress(OSError):
            self.spares.add(reopen(file.fd, os.O_RDWR), "", os.fstat(file.fd).st_size)
        self.spares.trim(_SPARE_BYTES)

    def _on_listed(self, worker: str, answer: m.Message | ClusterError) -> None:
        with self.changing() as state:
            self._suspects.remove(worker)
            if not (isinstance(answer, m.Workers) and answer.workers):
                state.lose(worker)

    def _perform(self, actions: list[ValueAction]) -> None:
        for action in () if self.is_closed else actions:
            if isinstance(action, Recompute):
                self._recompute(action.key)
                continue
            worker = action.worker
            if worker.id not in self._claims:
                self._claims[worker.id] = Claims(self._io_thread.loop, self._dial, worker, self)
            claims = self._claims[worker.id]
            (claims.claim if isinstance(action, ClaimCopy) else claims.free)(action.id)

    def _recompute(self, key: str) -> None:
        with self._changed:
            value, recompute = self._state.values.get(key), self.recomputers.pop(key, None)
        if value and recompute:
            notice(f"{value.title} was lost with {value.loss}, and is computed again")
            recompute(key)

    def close_unused(self) -> None:
        for worker in [worker for worker, claims in self._claims.items() if claims.is_idle]:
            self._claims.pop(worker).close()

    def close(self) -> None:
        with self.changing() as state:
            self.is_closed = True
            for worker, claims in self._claims.items():
                for value_id in state.on_worker.get(worker, ()):
                    claims.free(value_id)
                claims.close(linger_ms=200)
            self._claims, self.files, self.recomputers = {}, {}, {}
        self.spares.trim(0)
        for key in list(self._callbacks):
            self.call_back(key)
