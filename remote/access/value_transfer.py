"""Reads shared values from workers, and writes them there, for clients and jobs alike. Every method blocks."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from remote.access.find_master import Access
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import WorkerSpec
from remote.system import host
from remote.system.same_file import File
from remote.transport.connection import TransportError
from remote.transport.routing import Routing
from remote.transport.sealing import CHUNK_BYTES, SealedSocket, Secrets
from remote.transport.session import Session

_TIMEOUT_S = 10.0
_STORING_S = 600.0
"""A worker that is over its budget answers only when it has written enough to its disk."""
_IDLE_SESSIONS = 8
_UNSEALED_S = 600.0

Take = Callable[[memoryview, int], object]
"""Gets a chunk of a value, which is valid only during the call, and the chunk's offset."""


class ValueTransfer:
    """Any thread may use this. Without `routing`, workers are only dialled directly. Errors are `ClusterError`."""

    def __init__(self, access: Access, routing: Routing | None) -> None:
        self._access, self._routing = access, routing
        self._lock = threading.Lock()
        self._idle: list[tuple[str, Session]] = []
        self._unsealed_until: dict[str, float] = {}
        self._closed = False

    def open(self, worker: WorkerSpec, value_id: str) -> int | None:
        """Return a descriptor of the worker's own file, or None if this process cannot open that."""
        if not is_on_this_machine(worker):
            return None
        with self._session(worker) as session:
            return File(*session.ask(m.FindValue(value_id), m.ValueFile).file).open(os.O_RDONLY)

    def read(self, worker: WorkerSpec, value_id: str, span: range, take: Take) -> None:
        """Pass the bytes in `span` to `take`, in order."""
        with self._session(worker) as session:
            if sealed := self._open_stream(session, worker, value_id, span):
                with sealed.socket:
                    _read_stream(sealed, span, take)
                return
            offsets = span[:: limits.CHUNK_BYTES]
            chunks = session.ask_each((m.ReadValue(value_id, offset) for offset in offsets), m.FileChunk)
            for chunk, offset in zip(chunks, offsets, strict=True):
                take(memoryview(chunk.data)[: span.stop - offset], offset)

    def _open_stream(self, session: Session, worker: WorkerSpec, value_id: str, span: range) -> SealedSocket | None:
        """Return None if the bytes must come inside CURVE, as they do through the relay."""
        if not worker.sealed_port or time.monotonic() < self._unsealed_until.get(worker.id, 0.0):
            return None
        stream = session.ask(m.StreamValue(value_id, span.start, span.stop), m.ValueStream)
        if self._routing and self._routing.is_relayed(worker):
            return None
        address = host.worker_ip(worker, self._access.address.resolved()), worker.sealed_port
        try:
            return SealedSocket.dial(address, Secrets.decode(stream.secrets), _TIMEOUT_S)
        except (OSError, m.BadMessage, ImportError) as error:
            if isinstance(error, TimeoutError):  # A firewall may drop what is sent to that port.
                self._unsealed_until[worker.id] = time.monotonic() + _UNSEALED_S
            return None

    def store(self, worker: WorkerSpec, value_id: str, client: str, fd: int, offer: str = "") -> None:
        """Have the worker hold the file. If it can open the shared memory that `offer` names, nothing is copied."""
        with self._session(worker) as session:
            if offer and is_on_this_machine(worker):
                try:
                    session.ask(m.AdoptValue(value_id, client, offer), m.Done, _STORING_S)
                    return
                except Refusal as refusal:
                    if refusal.code != "not_found":
                        raise
            size, step = os.fstat(fd).st_size, limits.CHUNK_BYTES

            def chunk_at(offset: int) -> m.WriteValue:
                return m.WriteValue(value_id, client, size, offset, os.pread(fd, step, offset))

            offsets = range(0, size, step)
            for _ in session.ask_each(map(chunk_at, offsets[:-1]), m.Done):
                pass
            session.ask(chunk_at(offsets[-1]), m.Done, _STORING_S)

    def close(self) -> None:
        self._closed = True
        self._keep_at_most(0)

    @contextlib.contextmanager
    def _session(self, worker: WorkerSpec) -> Iterator[Session]:
        with self._lock:
            idle = next((each for each in self._idle if each[0] == worker.id), None)
            if idle:
                self._idle.remove(idle)
        session = idle[1] if idle else None
        if session and not session.is_open():
            session.close()
            session = None
        try:
            access = self._access
            session = session or Session.with_worker(
                worker, access.address, access.call_secret, _TIMEOUT_S, self._routing
            )
        except OSError as error:
            raise TransportError(f"the worker on {worker.hostname} cannot be dialled: {error}") from None
        try:
            yield session
        except BaseException:  # Answers may still be on their way.
            session.close()
            raise
        with self._lock:
            self._idle.append((worker.id, session))
        self._keep_at_most(0 if self._closed else _IDLE_SESSIONS)

    def _keep_at_most(self, count: int) -> None:
        with self._lock:
            surplus = self._idle[: max(len(self._idle) - count, 0)]
            del self._idle[: len(surplus)]
        for _, session in surplus:
            session.close()


def _read_stream(sealed: SealedSocket, span: range, take: Take) -> None:
    buffer = memoryview(bytearray(CHUNK_BYTES))
    for offset in span[::CHUNK_BYTES]:
        chunk = buffer[: span.stop - offset]
        try:
            sealed.receive_into(chunk)
        except (OSError, m.BadMessage) as error:
            raise TransportError(f"a value's transfer broke off: {error}") from None
        take(chunk, offset)


def is_on_this_machine(worker: WorkerSpec) -> bool:
    """`XPARL_TRANSPORT` makes every worker count as distant, as it does for calls."""
    return worker.machine == host.machine_id() and os.environ.get("XPARL_TRANSPORT") not in ("tcp", "relay")
