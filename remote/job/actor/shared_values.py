"""Shared values in an actor: storing a large result on its worker, and reading the inputs of a call.

An input comes from the first of these that has it: this worker, another worker, or the value's owner, which is the
caller. Only the owner decides that a value is lost. Whatever had to be copied is left with this worker, which
passes it on to the next worker while it is still arriving.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from remote.access import find_master
from remote.calls import value_files
from remote.calls.pickling.inputs import InputNotReady, Pickled, SharedInput
from remote.calls.pickling.values import Payload, size_of
from remote.calls.value_files import StoredResult, Whereabouts
from remote.exceptions import ClusterError
from remote.job.actor.call_server import CallServer
from remote.job.actor.caller import Caller
from remote.job.actor.mapping_cache import MappingCache
from remote.job.actor.questions import Questions
from remote.job.actor.worker_requests import request
from remote.job_protocol import messages as job_messages
from remote.protocol.records import WorkerSpec
from remote.resources import MIB
from remote.shipping.state.pickling import needs_of
from remote.system.linux import memory_file, reopen
from remote.system.shared_memory import open_offered, write_at
from remote.transport.event_loop import EventLoop

if TYPE_CHECKING:
    from remote.access.value_transfer import ValueTransfer

T = TypeVar("T")

_OWNER_CHUNK_BYTES = 4 * MIB
_NOTED_BYTES = MIB
"""A copy's progress is noted in steps of this size, which is how far each worker of a chain lags behind the last."""
_ASK_AGAIN_S = 0.1
_SHUNNED_S = 60.0
"""A worker that could not be reached is passed over for this long, since each try costs a timeout."""


class SharedValues:
    """Any thread may use this. `control` is the socket to the worker."""

    def __init__(self, loop: EventLoop, control: socket.socket, call_server: CallServer, questions: Questions) -> None:
        self._control, self._call_server, self._questions = control, call_server, questions
        self._mappings = MappingCache(loop)
        self._access = find_master.job_access()
        self._transfer: ValueTransfer | None = None
        self._shunned_until: dict[str, float] = {}

    def is_to_be_stored(self, caller: Caller, seq: int) -> bool:
        return self._call_server.is_to_be_stored(caller, seq)

    def store(self, caller: Caller, result: Payload) -> Payload:
        """Return the reply for a large result. That is the result itself if the worker does not take it."""
        if getattr(result[1], "pins", None):  # It refers to memory that lasts only as long as this process.
            return result
        value_id = value_files.new_value_id()
        with contextlib.suppress(OSError), _closing(self._empty_file(size_of(result))) as fd:
            size = value_files.write(fd, value_id, *result)
            if worker := self._give_to_worker(caller, value_id, fd):
                needs: list[Any] = list(needs_of(result))
                return StoredResult(value_id, size, worker, needs).encode(), ()
        return result

    def read(self, caller: Caller | None, value: SharedInput) -> Pickled:
        """`caller` is None for the actor's creator."""
        ask = partial(self._questions.ask, of=caller)
        while True:
            found = ask("value_locate", value.key) if value.may_change else Whereabouts(value.key, value.size, [])
            memory = found and self._memory_of(caller, value, found)
            if memory is not None and (not value.may_change or ask("value_read", value.key, found.id)):
                return value_files.pieces(memory, found.id)
            if not value.may_wait:
                raise InputNotReady
            time.sleep(_ASK_AGAIN_S)

    def _memory_of(self, caller: Caller | None, value: SharedInput, found: Whereabouts) -> Any:
        if value.is_read_once:  # A cached mapping would only keep the file from being reused.
            return self._map(caller, value, found)
        return self._mappings.get(found.id, partial(self._map, caller, value, found))

    def _map(self, caller: Caller | None, value: SharedInput, wanted: Whereabouts) -> Any:
        fd = open_offered(value.offer) if caller and caller.local_socket else None
        if fd is None and (fd := self._open(caller, value.key, wanted)) is None:
            return None
        with _closing(fd):
            return value_files.contents(fd, wanted.size)

    def _empty_file(self, size: int) -> int:
        """Return shared memory to overwrite. Pages that have been used before are much quicker to fill."""
        fds: list[int] = []
        with request(self._control, job_messages.TakeSpareFile(size)) as answers:
            job_messages.receive(answers, fds)
        return fds[0] if fds else memory_file("xparl-value")

    def _open(self, caller: Caller | None, key: str, wanted: Whereabouts) -> int | None:
        """Return a descriptor of the value's file, or None if the value is being computed again."""
        fds: list[int] = []
        with request(self._control, job_messages.OpenValue(wanted.id)) as answers:  # Other jobs wait until it closes.
            if isinstance(job_messages.receive(answers, fds), job_messages.ValueOpened) and fds:
                return fds[0]
            found: Whereabouts | None = self._questions.ask("value_locate", key, of=caller)
            if found is None or found.id != wanted.id:
                return None
            for worker in found.workers:
                if (fd := self._try(worker, partial(self._transfers().open, worker, found.id))) is not None:
                    return fd
            with _closing(self._empty_file(found.size)) as fd:
                os.ftruncate(fd, found.size)
                if not self._copy(caller, key, found, fd, answers):
                    return None
                if holder := self._give_to_worker(caller, found.id, fd):
                    self._questions.ask("value_copied", key, found.id, holder, of=caller)
                return reopen(fd, os.O_RDONLY)  # The worker must see that the file is in use.

    def _copy(self, caller: Caller | None, key: str, found: Whereabouts, fd: int, answers: socket.socket) -> bool:
        """Each source goes on where the one before it broke off. `answers` is the socket of the `OpenValue`."""
        with _closing(reopen(fd, os.O_RDONLY)) as to_read:
            job_messages.send(answers, job_messages.BeginArrival(), [to_read])
        begun, source, done = job_messages.receive(answers), None, 0
        if isinstance(begun, job_messages.ArrivalBegun):
            source = self._questions.ask("value_source", key, found.id, begun.worker, of=caller)

        def take(chunk: memoryview, offset: int) -> None:
            nonlocal done
            write_at(fd, chunk, offset)
            done = offset + len(chunk)
            if done == found.size or done // _NOTED_BYTES > offset // _NOTED_BYTES:
                job_messages.send(answers, job_messages.Arrived(done))

        for worker in self._sources(found, source):
            if done < found.size:
                self._try(worker, partial(self._transfers().read, worker, found.id, range(done, found.size), take))
        while done < found.size:
            stop = min(done + _OWNER_CHUNK_BYTES, found.size)
            chunk = self._questions.ask("value_bytes", key, found.id, done, stop, of=caller)
            if chunk is None:
                return False
            take(chunk, done)
        return True

    def _sources(self, found: Whereabouts, first: WorkerSpec | None) -> list[WorkerSpec]:
        if not found.is_with_owner:
            return [first, *(each for each in found.workers if each.id != first.id)] if first else found.workers
        # Where workers cannot reach each other, trying one after another would take far longer than asking the owner.
        return [first] if first and time.monotonic() > max(self._shunned_until.values(), default=0.0) else []

    def _try(self, worker: WorkerSpec, transfer: Callable[[], T]) -> T | None:
        """Return the outcome of a transfer from another worker, or None if it failed."""
        if time.monotonic() < self._shunned_until.get(worker.id, 0.0):
            return None
        try:
            return transfer()
        except ClusterError as error:
            if getattr(error, "kind", "") == "unreachable":
                self._shunned_until[worker.id] = time.monotonic() + _SHUNNED_S
            return None

    def _transfers(self) -> ValueTransfer:
        from remote.access.value_transfer import ValueTransfer  # Most actors never read from another worker.

        assert self._access
        self._transfer = self._transfer or ValueTransfer(self._access, None)
        return self._transfer

    def _give_to_worker(self, caller: Caller | None, value_id: str, fd: int) -> WorkerSpec | None:
        owner = caller.name if caller else self._questions.creator
        with request(self._control, job_messages.StoreValue(value_id, owner), fd) as answers:
            answer = job_messages.receive(answers)
        return answer.worker if isinstance(answer, job_messages.ValueStored) else None


@contextlib.contextmanager
def _closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)
