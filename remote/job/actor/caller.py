"""What an actor holds for one connected caller."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec

from remote.calls import stream as s
from remote.calls.buffer_pool import BufferPool
from remote.calls.channel import ActorChannel
from remote.calls.local_socket import LocalSocket
from remote.calls.stream import CallRecord, Stream
from remote.job.actor.pool_batch import Batch
from remote.protocol.messages import BadMessage
from remote.resources import Amount
from remote.system import shared_memory


class Caller:
    def __init__(self, channel: ActorChannel, address: bytes, key: bytes, buffer_pool: BufferPool) -> None:
        self._channel, self.address, self.key = channel, address, key
        self.name = ""
        """Empty until its HELLO. It is the same across one process's connections."""
        self.stream = Stream(self.send, buffer_pool.allocate)
        self.local_socket: LocalSocket | None = None
        self.iterators: dict[str, Any] = {}
        self.iterator_methods: dict[str, str] = {}
        """The method that gave each of them."""
        self.kept: dict[str, Any] = {}
        """The objects that its expressions are in the middle of."""
        self.batches: dict[str, Batch] = {}
        """Those that are running, by their records' numbers."""
        self.answers: dict[str, CallRecord | None] = {}
        """To the questions that are open."""
        self.read_mapped: Callable[[bytes], Any] | None = None
        self.update_error: Exception | None = None
        """Why the state that its next call needs could not be loaded."""
        self.gone = False
        self._shared: dict[str, shared_memory.Segment] = {}
        self._mapped: dict[str, list[Any]] = {}

    def method_of(self, record: CallRecord) -> str:
        """A generator's step runs the method that made it."""
        return self.iterator_methods.get(record.name, "") if record.kind in (s.NEXT, s.CLOSE) else record.name

    def welcome(self, local_socket: LocalSocket | None) -> None:
        self.stream.outbox.append(s.pack(s.WELCOME, 0, "local" if local_socket else ""))
        self.stream.flush()
        if local_socket:
            local_socket.note_own_detour()
            self.local_socket, self.stream.ring_in, self.stream.ring_out = (
                local_socket,
                local_socket.ring_in,
                local_socket.ring_out,
            )

    def send(self, frame: bytes | memoryview) -> None:
        if not (self.gone or (self.local_socket is not None and self.local_socket.send(frame))):
            self.gone = not self._channel.send(self.address, frame)

    def close(self) -> None:
        if self.local_socket:
            self.local_socket.close()
        for segment in self._shared.values():
            segment.close()
        self.gone, self.local_socket, self.stream = True, None, Stream(self.send)
        self._shared, self._mapped = {}, {}

    # A broadcast's records are named by the caller's id for it.

    def handle_sharing(self, record: CallRecord) -> None:
        answer = ""
        if record.kind == s.SHARE:
            try:
                self._shared[record.name] = segment = shared_memory.Segment.holding([record.body, *record.buffers])
                answer = segment.offer
            except OSError:  # the caller sends to each actor instead
                pass
        elif record.kind == s.MAP:
            try:
                offer, sizes = msgspec.msgpack.decode(record.body, type=tuple[str, list[Amount]])
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise BadMessage(str(error)) from None
            if views := shared_memory.private_views(offer, sizes):
                self._mapped[record.name], answer = views, offer
        else:
            self._mapped.pop(record.name, None)
            if record.name in self._shared:
                self._shared.pop(record.name).close()
        self.stream.outbox.append(s.pack(s.END, record.seq, answer))

    def mapped_call(self, record: CallRecord) -> CallRecord:
        views = self._mapped.pop(bytes(record.body).decode(errors="replace"), None)
        if views is None:
            raise BadMessage("a call names arguments that were never mapped")
        return CallRecord(s.CALL, record.seq, record.name, views[0], (), views[1:])
