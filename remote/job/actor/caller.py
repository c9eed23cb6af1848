"""What an actor holds for one connected caller."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from remote.calls import stream as s
from remote.calls.buffer_pool import BufferPool
from remote.calls.channel import ActorChannel
from remote.calls.local_socket import LocalSocket
from remote.calls.times import UnsentTimes
from remote.job.actor.interruption import CallRunner
from remote.job.actor.pool_batch import Batch
from remote.protocol import limits
from remote.resources import MIB

_SEALED_FROM_BYTES = MIB
"""A sealed connection is worth its making once the large values of one caller come to this."""


class Caller:
    def __init__(self, channel: ActorChannel, address: bytes, key: bytes, buffer_pool: BufferPool) -> None:
        self._channel, self.address, self.key = channel, address, key
        self.name = ""
        """Empty until the caller's HELLO. All connections from one process have the same name."""
        self.stream = s.Stream(self.send, buffer_pool.allocate)
        self.local_socket: LocalSocket | None = None
        self.iterators: dict[str, Any] = {}
        self.iterator_methods: dict[str, str] = {}
        """The method that returned each iterator."""
        self.kept: dict[str, Any] = {}
        """The objects that the caller's unfinished expressions have reached."""
        self.running: dict[int, CallRunner | None] = {}
        """The calls that have left the queue and not yet ended, by number, each with its runner once it has one."""
        self.batches: dict[str, Batch] = {}
        """The running batches, by the numbers of their records."""
        self.times = UnsentTimes()
        self.answers: dict[str, s.CallRecord | None] = {}
        """The open questions to the caller, each with its answer once that has come."""
        self.read_mapped: Callable[[bytes], Any] | None = None
        self.read_shared: Callable[[Any], Any] | None = None
        self.to_store: dict[str, None] = {}
        """The numbers of the calls whose results are inputs of other calls, oldest first."""
        self.update_error: Exception | None = None
        """Why the state that the caller's next call needs could not be loaded."""
        self.gone = self.is_relayed = False

    def method_of(self, record: s.CallRecord) -> str:
        """Return the method that the record runs. A generator's step counts as the method that returned it."""
        return self.iterator_methods.get(record.name, "") if record.kind in (s.NEXT, s.CLOSE) else record.name

    def note_to_store(self, number: str) -> None:
        self.to_store[number] = None
        if len(self.to_store) > 2 * limits.UNANSWERED_CALLS:  # The oldest of these calls have long been answered.
            self.to_store = dict.fromkeys(list(self.to_store)[limits.UNANSWERED_CALLS :])

    def welcome(self, local_socket: LocalSocket | None) -> None:
        self.stream.outbox.append(s.pack(s.WELCOME, 0, "local" if local_socket else ""))
        self.stream.flush()
        if local_socket:
            local_socket.note_own_detour()
            self.local_socket = local_socket
            self.stream.ring_in, self.stream.ring_out = local_socket.ring_in, local_socket.ring_out

    def call_when_worth_sealing(self, callback: Callable[[Caller], None]) -> None:
        def check() -> None:
            if self.stream.large_bytes >= _SEALED_FROM_BYTES:
                self.stream.on_large = bool
                callback(self)

        self.stream.on_large = check
        check()  # The first call may have come in one frame with the HELLO.

    def send(self, frame: bytes | memoryview) -> None:
        if not (self.gone or (self.local_socket is not None and self.local_socket.send(frame))):
            self.gone = not self._channel.send(self.address, frame)

    def close(self) -> None:
        if self.local_socket:
            self.local_socket.close()
        if self.stream.sealed_in:
            self.stream.sealed_in.close()
        self.gone, self.local_socket, self.stream = True, None, s.Stream(self.send)
