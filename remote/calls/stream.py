"""The format of a link between a caller and an actor: records in order, batched, with large buffers in chunks.

A frame is a MessagePack array of records. A record with `sizes` is followed by chunks that fill buffers of those
sizes: first its body, then the body's out-of-band buffers. A chunk lies in the shared ring or, if its record has no
offset, in the next frame. The receiver acknowledges chunks, which bounds what is under way.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from remote.calls.buffer_pool import allocate
from remote.calls.local_socket import RING_BYTES
from remote.protocol import limits
from remote.protocol.messages import BadMessage
from remote.resources import MIB, Amount

# The stream's own records
CHUNK, ACK = 0, 1
# From a caller. CALL runs a method; NEXT and CLOSE name a remote iterator.
HELLO, CREATE, CALL, GET, SET, DELETE, NEXT, CLOSE, CANCEL, STOP = range(2, 12)
# From a caller that broadcasts: one actor on each worker puts the arguments in shared memory, and all map them.
SHARE, MAP, UNSHARE, CALL_MAPPED = range(20, 24)
# From a pool: EACH calls a method on several items (`calls.items`). To a group's rank, before its CREATE:
# `job.actor.rank`.
EACH, CLAIM_PORT, JOIN = range(30, 33)
# REACH takes one step of an expression (`calls.chains`). The actor may answer that it has kept the outcome, or kept a
# coroutine to be awaited. CLOSE releases either.
REACH, KEPT, AWAITABLE = range(40, 43)
# UPDATE brings the script's state up to date for the call that follows it (`shipping.state.updates`), and has no
# answer.
# An actor asks its caller a QUESTION, such as for a file. The record's name is repeated in the ANSWER.
UPDATE, QUESTION, ANSWER = range(50, 53)
# From an actor. ITERATOR says that more follows, to be pulled with NEXT until END.
WELCOME, REJECTED, VALUE, ERROR, CALLABLE, ITERATOR, END, CANCELLED = range(12, 20)

INLINE_BYTES = 64 * 1024
"""Anything smaller travels inside its record."""
FRAME_BYTES = 4 * MIB
EMPTY_FRAME = b"\x90"
RELAYED = b"relayed"
"""The body of a HELLO that comes through the master's relay, which reads no faster than its client does."""

_BATCH_BYTES = 64 * 1024
_RING_CHUNK_BYTES = 2 * MIB
_SOCKET_CHUNK_BYTES = MIB
_ACK_BYTES = RING_BYTES // 4


class CallRecord(msgspec.Struct, array_like=True, gc=False):
    kind: int
    seq: Amount
    name: str = ""
    body: bytes = b""
    sizes: tuple[Amount, ...] = ()
    buffers: Any = ()
    """Filled in by the receiver; never sent."""


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[CallRecord]).decode


class OutgoingRecord:
    """A record with large buffers, on its way out. Until `detach`, the buffers are their owner's own memory."""

    __slots__ = ("borrowed", "head", "pieces", "size", "unsent")

    def __init__(self, head: bytes, pieces: Sequence[memoryview], size: int) -> None:
        self.head, self.pieces, self.size = head, deque(pieces), size
        self.unsent = size
        self.borrowed = True

    def __len__(self) -> int:
        return self.size

    def detach(self) -> None:
        """Copy what is still unsent, so that the owner may change its memory."""
        if self.borrowed:
            self.pieces = deque(copy_of(piece) for piece in self.pieces)
            self.borrowed = False


def copy_of(piece: memoryview) -> memoryview:
    if type(piece.obj) is bytes:
        return piece
    copy = memoryview(allocate(len(piece)))
    copy[:] = piece
    return copy


Outgoing = bytes | OutgoingRecord


def pack(kind: int, seq: int, name: str = "", body: bytes = b"", buffers: Sequence[memoryview] = ()) -> Outgoing:
    if not buffers and len(body) < INLINE_BYTES:
        return _encode((kind, seq, name, body))
    inline = len(body) < INLINE_BYTES
    pieces = [memoryview(b"" if inline else body), *buffers]
    sizes = [len(piece) for piece in pieces]
    head = _encode((kind, seq, name, body if inline else b"", sizes))
    return OutgoingRecord(head, [piece for piece in pieces if piece], sum(sizes))


def seq_of(item: Outgoing) -> int:
    """Of a record that has not begun to be sent."""
    return msgspec.msgpack.decode(item if isinstance(item, bytes) else item.head, type=CallRecord).seq


class Stream:
    """One end of a link. Append to `outbox` and `flush`; pass arriving frames to `feed`. Not thread-safe."""

    def __init__(self, send: Callable[[bytes | memoryview], None], allocate: Callable[[int], Any] = allocate) -> None:
        self._send, self._allocate = send, allocate
        self.outbox: deque[Outgoing] = deque()
        self.ring_out: memoryview | None = None
        self.ring_in: memoryview | None = None
        self.raw_bytes = 0
        """If not zero, the next frame is a chunk of this size."""
        self.ack_due = False
        """The peer may be waiting for room: flush even with nothing to send."""
        self.prompt = False
        """Set on both ends. Each record is then acknowledged to its last chunk, not only when room runs short."""
        self.acknowledged = 0
        self._unacked = 0
        self._position = 0
        self._taken = 0
        self._filling: CallRecord | None = None
        self._targets: deque[memoryview] = deque()

    @property
    def awaits_ack(self) -> bool:
        """Chunks may still be in our kernel, which drops them if an ACK arrives after we have closed the connection."""
        return self.prompt and self._unacked > 0 and self.ring_out is None

    def flush(self) -> None:
        """Send all that the peer has room for."""
        outbox = self.outbox
        if len(outbox) == 1 and not self._taken and type(outbox[0]) is bytes:
            self._send(b"\x91" + outbox.popleft())  # type: ignore[operator] # MessagePack's "array of one"
            return
        batch: list[bytes] = []
        if self._taken:
            batch.append(_encode((ACK, self._taken)))
            self._taken, self.ack_due = 0, False
        size = 0
        while outbox:
            item = outbox[0]
            if type(item) is bytes:
                batch.append(item)
                size += len(item)
            elif not self._flush_outgoing(item, batch):  # type: ignore[arg-type]
                break
            outbox.popleft()
            if size > _BATCH_BYTES:
                self._send_batch(batch)
                size = 0
        if batch:
            self._send_batch(batch)

    def _send_batch(self, batch: list[bytes]) -> None:
        self._send(b"\xdd" + len(batch).to_bytes(4, "big") + b"".join(batch))  # MessagePack's "array 32"
        batch.clear()

    def _flush_outgoing(self, outgoing: OutgoingRecord, batch: list[bytes]) -> bool:
        if outgoing.head:
            batch.append(outgoing.head)
            outgoing.head = b""
        pieces, ring = outgoing.pieces, self.ring_out
        while pieces:
            room = RING_BYTES - self._unacked
            if not room:
                return False
            if ring is None:
                piece = _take(pieces, min(room, _SOCKET_CHUNK_BYTES))
                self._unacked += len(piece)
                outgoing.unsent -= len(piece)
                batch.append(_encode((CHUNK, len(piece))))
                self._send_batch(batch)
                self._send(piece)
                continue
            # Starting over whenever the ring is empty keeps to pages that are mapped and in cache.
            start = end = self._position if self._unacked else 0
            limit = min(start + min(room, _RING_CHUNK_BYTES), RING_BYTES)
            while pieces and end < limit:
                piece = _take(pieces, limit - end)
                ring[end : end + len(piece)] = piece
                end += len(piece)
            self._position = end % RING_BYTES
            self._unacked += end - start
            outgoing.unsent -= end - start
            batch.append(_encode((CHUNK, end - start, "", b"", (start,))))
            self._send_batch(batch)
        return True

    def feed(self, frame: bytes | memoryview) -> list[CallRecord]:
        """Take one frame, and give the records that are now whole. Raises `BadMessage`."""
        if self.raw_bytes:
            if len(frame) != self.raw_bytes:
                raise BadMessage("a chunk has the wrong size")
            self.raw_bytes = 0
            return self._fill(memoryview(frame))
        try:
            records = _decode(frame)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadMessage(str(error)) from None
        whole: list[CallRecord] = []
        for record in records:
            if record.kind > ACK:
                if self._filling is not None:
                    raise BadMessage("a record came in the middle of another")
                if record.sizes:
                    self._begin(record)
                else:
                    whole.append(record)
            elif record.kind == ACK:
                self._unacked = max(self._unacked - record.seq, 0)
                self.acknowledged += record.seq
            elif not record.sizes:
                self.raw_bytes = record.seq
            elif self.ring_in is not None and record.sizes[0] + record.seq <= RING_BYTES:
                whole += self._fill(self.ring_in[record.sizes[0] : record.sizes[0] + record.seq])
            else:
                raise BadMessage("a chunk lies outside the ring")
        return whole

    def _begin(self, record: CallRecord) -> None:
        if not 0 < sum(record.sizes) <= limits.VALUE_BYTES:
            raise BadMessage("a record has an impossible size")
        try:
            record.buffers = [self._allocate(size) for size in record.sizes]
        except MemoryError:
            raise BadMessage(f"there is no memory for a value of {sum(record.sizes)} bytes") from None
        self._targets = deque(memoryview(buffer) for buffer in record.buffers if len(buffer))
        self._filling = record

    def _fill(self, chunk: memoryview) -> list[CallRecord]:
        record, targets, done = self._filling, self._targets, 0
        while done < len(chunk) and targets:
            target = _take(targets, len(chunk) - done)
            target[:] = chunk[done : done + len(target)]
            done += len(target)
        if record is None or done < len(chunk):
            raise BadMessage("a chunk belongs to no record")
        self._taken += done
        self.ack_due = self._taken >= _ACK_BYTES or (self.prompt and not targets)
        if targets:
            return []
        self._filling = None
        body = record.buffers.pop(0)
        if len(body):
            record.body = body
        return [record]


def _take(pieces: deque[memoryview], limit: int) -> memoryview:
    piece = pieces[0]
    if len(piece) <= limit:
        return pieces.popleft()
    pieces[0] = piece[limit:]
    return piece[:limit]
