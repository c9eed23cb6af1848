"""The format of the connection between a caller and an actor.

Each side sends *records*, which arrive in order. A record is the MessagePack array `[kind, seq, name, body, sizes]`.
The caller numbers its requests in `seq`, and a reply repeats that number. The sockets (`channel.py`) carry *frames*.
A frame is an array of records, so that many small calls cost one send. `actor.add(1, 2)` on a new connection is:

    caller: [[HELLO, 0, "JOB/ATTEMPT CLIENT", ...]]
    actor:  [[WELCOME, 0, ...]]
    caller: [[CALL, 1, "add", <pickled arguments>]]
    actor:  [[VALUE, 1, "", <pickled result>]]

Large data stays outside its record, to save copies. The record's `sizes` then lists the size of the body (0 if the body
is inside the record) and of each of the pickle's out-of-band buffers. The receiver allocates buffers of those sizes,
and the *chunks* that follow fill the buffers in order. Until they are full, only CHUNK and ACK records may come:

    [CALL, 2, "fit", <pickle>, [0, 3000000]]    The pickle needs one buffer of 3,000,000 bytes.
    [CHUNK, length]                             Over a socket: the next frame is `length` raw bytes.
    [CHUNK, length, "", b"", [offset]]          On one machine: the bytes are in the shared ring buffer, at `offset`.
    [ACK, length]                               From the receiver: it has copied `length` more bytes.

A sender has at most `RING_BYTES` unacknowledged. So it never overwrites unread bytes in the ring buffer
(`local_socket.py`), and a slow receiver never makes the socket's queue grow by more than that.

Between machines, an actor offers a sealed connection (`sealed_chunks.py`) once the calls have carried large data. The
caller dials, and says so. From then on all chunks go there, and TCP holds back a sender that is too fast:

    actor:  [SEAL, 0, "", <the connection's secrets>]
    caller: [SEAL, 0]
    [CHUNK, length, "sealed"]                   All the `length` bytes that the buffers lack come sealed. This ends its
                                                frame, and later frames wait in the receiver until the bytes are in.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from remote.calls.buffer_pool import allocate
from remote.calls.local_socket import RING_BYTES
from remote.calls.sealed_chunks import SealedChunks, pop_front
from remote.protocol import limits
from remote.protocol.messages import BadMessage
from remote.resources import MIB, Amount

CHUNK, ACK = 0, 1
# A caller sends these. CALL runs a method, GET, SET and DELETE act on an attribute, and NEXT and CLOSE on an iterator.
HELLO, CREATE, CALL, GET, SET, DELETE, NEXT, CLOSE, CANCEL, STOP = range(2, 12)
# An actor replies with these. ITERATOR says that the result is an iterator, which the caller reads with NEXT until END.
WELCOME, REJECTED, VALUE, ERROR, CALLABLE, ITERATOR, END, CANCELLED = range(12, 20)
# EACH calls a method on a pool's batch (`items.py`). CLAIM_PORT and JOIN set up a group's rank before its CREATE.
EACH, CLAIM_PORT, JOIN = range(30, 33)
# REACH runs one step of an expression (`chains.py`). The actor may reply that it has KEPT the outcome, or that it keeps
# an AWAITABLE. CLOSE releases either.
REACH, KEPT, AWAITABLE = range(40, 43)
# OPERATE runs the special method behind an operator or a `with`. SELF says that it returned the actor's own object.
OPERATE, SELF = range(43, 45)
# CANCEL drops the call that it names if that has not started. INTERRUPT does the same, and interrupts it if it has.
INTERRUPT = 45
# STORE names a call whose result is an input of another, and has no reply. If that result is large, the actor leaves it
# with its worker, and replies STORED (`value_files.py`).
STORE, STORED = range(60, 62)
# UPDATE carries changes to the script's state for the call that follows, and has no reply. An actor sends a QUESTION to
# ask its caller for something, such as a file, and the ANSWER repeats the question's name.
UPDATE, QUESTION, ANSWER = range(50, 53)
# DEBUG makes the caller the first to be asked for a terminal when the actor stops in its debugger (`debugging.py`).
DEBUG = 53
# An actor sends TIMES to say when the caller's calls ran (`times.py`). A caller sends it to get those not yet sent.
TIMES = 54
SEAL = 70

INLINE_BYTES = 64 * 1024  # A body or buffer that is smaller than this travels inside its record.
FRAME_BYTES = 4 * MIB
EMPTY_FRAME = b"\x90"  # MessagePack's empty array, with which an actor tests whether a caller is still there.
RELAYED = b"relayed"
"""The body of a HELLO that comes through the master's relay, which reads no faster than its client does."""

_BATCH_BYTES = 64 * 1024
_RING_CHUNK_BYTES = 2 * MIB
_SOCKET_CHUNK_BYTES = MIB
_ACK_BYTES = RING_BYTES // 4
_SEALED = "sealed"


class CallRecord(msgspec.Struct, array_like=True, gc=False):
    kind: int
    seq: Amount
    name: str = ""
    body: bytes = b""
    sizes: tuple[Amount, ...] = ()
    buffers: Any = ()  # The receiver puts the filled buffers here. This field is never sent.


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[CallRecord]).decode


class OutgoingRecord:
    """A record with large buffers that is being sent. Until `detach`, the pieces are views of the user's memory."""

    __slots__ = ("borrowed", "head", "is_sealed", "pieces", "size", "unsent")

    def __init__(self, head: bytes, pieces: Sequence[memoryview], size: int) -> None:
        self.head, self.pieces, self.size = head, deque(pieces), size
        self.unsent = size
        self.borrowed = True
        self.is_sealed = False  # The receiver has been told that the rest comes sealed.

    def __len__(self) -> int:
        return self.size

    def detach(self) -> None:
        """Copy what is still unsent, so that the user's code may change the original."""
        if self.borrowed:
            self.pieces = deque(_copy_of(piece) for piece in self.pieces)
            self.borrowed = False


def _copy_of(piece: memoryview) -> memoryview:
    if type(piece.obj) is bytes:
        return piece
    copy = memoryview(allocate(len(piece)))
    copy[:] = piece
    return copy


Outgoing = bytes | OutgoingRecord


def pack(kind: int, seq: int, name: str = "", body: bytes = b"", buffers: Sequence[memoryview] = ()) -> Outgoing:
    """Encode a record for a stream's `outbox`. A small record becomes plain bytes, which is the fast path."""
    if not buffers and len(body) < INLINE_BYTES:
        return _encode((kind, seq, name, body))
    inline = len(body) < INLINE_BYTES
    pieces = [memoryview(b"" if inline else body), *buffers]
    sizes = [len(piece) for piece in pieces]
    head = _encode((kind, seq, name, body if inline else b"", sizes))
    return OutgoingRecord(head, [piece for piece in pieces if piece], sum(sizes))


def seq_of(item: Outgoing) -> int:
    """Return the number of a record of which nothing has been sent yet."""
    return msgspec.msgpack.decode(item if isinstance(item, bytes) else item.head, type=CallRecord).seq


class Stream:
    """One end of a connection. Append to `outbox` and `flush`; pass arriving frames to `feed`. Not thread-safe."""

    def __init__(self, send: Callable[[bytes | memoryview], None], allocate: Callable[[int], Any] = allocate) -> None:
        self._send, self._allocate = send, allocate
        self.outbox: deque[Outgoing] = deque()
        self.ring_out: memoryview | None = None
        self.ring_in: memoryview | None = None
        self.sealed_out: SealedChunks | None = None
        self.sealed_in: SealedChunks | None = None
        self.expects_sealed = False  # The record that is being filled waits for `feed_sealed`.
        self.large_bytes = 0  # The size of all the records with chunks that have begun, in either direction.
        self.on_large: Callable[[], object] = bool  # This is called whenever that grows.
        self.ack_due = False  # The peer may be waiting for an ACK, so the owner must flush even an empty outbox.
        self.acks_every_record = False  # If both ends set this, the last chunk of every record is acknowledged at once.
        self.acknowledged = 0
        self._unacked = 0  # Bytes that were sent, and that the peer has not acknowledged.
        self._position = 0  # Where in `ring_out` the next chunk goes.
        self._taken = 0  # Bytes that were received, and that this end has not acknowledged.
        self._raw_bytes = 0  # If not zero, the next frame is a chunk of this size.
        self._filling: CallRecord | None = None  # The record whose chunks are arriving.
        self._targets: deque[memoryview] = deque()  # The parts of that record's buffers that are still empty.
        self._early_frames: deque[bytes] = deque()  # These have overtaken sealed chunks.

    @property
    def awaits_ack(self) -> bool:
        """Whether closing could lose chunks: the kernel drops unsent data if an ACK arrives on a closed socket."""
        return self.acks_every_record and self._unacked > 0 and self.ring_out is None

    def flush(self) -> None:
        """Send the outbox, up to the first chunk that must wait for an ACK."""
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

    def discard_unsent(self) -> None:
        """The peer has gone, though what it has sent may still be read."""
        self.outbox.clear()
        if self.sealed_out:
            self.sealed_out.stop_sending()
            self.sealed_out = None

    def _send_batch(self, batch: list[bytes]) -> None:
        self._send(b"\xdd" + len(batch).to_bytes(4, "big") + b"".join(batch))  # MessagePack's "array 32"
        batch.clear()

    def _flush_outgoing(self, outgoing: OutgoingRecord, batch: list[bytes]) -> bool:
        if outgoing.head:
            batch.append(outgoing.head)
            outgoing.head = b""
            self.large_bytes += outgoing.size
            self.on_large()
        if self.sealed_out:
            return self._flush_sealed(outgoing, batch, self.sealed_out)
        pieces, ring = outgoing.pieces, self.ring_out
        while pieces:
            room = RING_BYTES - self._unacked
            if not room:
                return False
            if ring is None:
                piece = pop_front(pieces, min(room, _SOCKET_CHUNK_BYTES))
                self._unacked += len(piece)
                outgoing.unsent -= len(piece)
                batch.append(_encode((CHUNK, len(piece))))
                self._send_batch(batch)
                self._send(piece)
                continue
            # An empty ring buffer is used from its start again, since those pages are already mapped and cached.
            start = end = self._position if self._unacked else 0
            limit = min(start + min(room, _RING_CHUNK_BYTES), RING_BYTES)
            while pieces and end < limit:
                piece = pop_front(pieces, limit - end)
                ring[end : end + len(piece)] = piece
                end += len(piece)
            self._position = end % RING_BYTES
            self._unacked += end - start
            outgoing.unsent -= end - start
            batch.append(_encode((CHUNK, end - start, "", b"", (start,))))
            self._send_batch(batch)
        return True

    def _flush_sealed(self, outgoing: OutgoingRecord, batch: list[bytes], sealed: SealedChunks) -> bool:
        if not outgoing.is_sealed:
            outgoing.is_sealed = True
            self._unacked += outgoing.unsent
            batch.append(_encode((CHUNK, outgoing.unsent, _SEALED)))
            self._send_batch(batch)
        outgoing.unsent -= sealed.send(outgoing.pieces)
        return sealed.is_flushed and not outgoing.pieces

    def feed(self, frame: bytes | memoryview) -> list[CallRecord]:
        """Take one frame, and return the records that are now complete. Raises `BadMessage`."""
        if self.expects_sealed:
            self._early_frames.append(bytes(frame))
            return []
        if self._raw_bytes:
            if len(frame) != self._raw_bytes:
                raise BadMessage("a chunk has the wrong size")
            self._raw_bytes = 0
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
            elif record.name == _SEALED:
                if not (self.sealed_in and record is records[-1] and 0 < record.seq == sum(map(len, self._targets))):
                    raise BadMessage("sealed chunks were announced that cannot come")
                self.expects_sealed = True
                self.sealed_in.start_receiving()
            elif not record.sizes:
                self._raw_bytes = record.seq
            elif self.ring_in is not None and record.sizes[0] + record.seq <= RING_BYTES:
                whole += self._fill(self.ring_in[record.sizes[0] : record.sizes[0] + record.seq])
            else:
                raise BadMessage("a chunk lies outside the ring")
        return whole

    def feed_sealed(self) -> Iterator[CallRecord]:
        """Yield the records that sealed chunks complete. Call this when their descriptor is ready."""
        while self.sealed_in:
            done = self.sealed_in.receive(self._targets if self.expects_sealed else deque())
            if done:
                yield from self._note_filled(done)
            if self._targets or not done:
                return
            self.expects_sealed = False
            while self._early_frames and not self.expects_sealed:
                yield from self.feed(self._early_frames.popleft())
            if not self.expects_sealed:
                return

    def _begin(self, record: CallRecord) -> None:
        if not 0 < sum(record.sizes) <= limits.VALUE_BYTES:
            raise BadMessage("a record has an impossible size")
        try:
            record.buffers = [self._allocate(size) for size in record.sizes]
        except MemoryError:
            raise BadMessage(f"there is no memory for a value of {sum(record.sizes)} bytes") from None
        self._targets = deque(memoryview(buffer) for buffer in record.buffers if len(buffer))
        self._filling = record
        self.large_bytes += sum(record.sizes)
        self.on_large()

    def _fill(self, chunk: memoryview) -> list[CallRecord]:
        targets, done = self._targets, 0
        while done < len(chunk) and targets:
            target = pop_front(targets, len(chunk) - done)
            target[:] = chunk[done : done + len(target)]
            done += len(target)
        if self._filling is None or done < len(chunk):
            raise BadMessage("a chunk belongs to no record")
        return self._note_filled(done)

    def _note_filled(self, size: int) -> list[CallRecord]:
        record, targets = self._filling, self._targets
        assert record
        self._taken += size
        self.ack_due = self._taken >= _ACK_BYTES or (self.acks_every_record and not targets)
        if targets:
            return []
        self._filling = None
        body = record.buffers.pop(0)
        if len(body):
            record.body = body
        return [record]
