"""The calls from this process to one actor. They are sent in order and at most once, and each gets one outcome."""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from remote.calls import stream as s
from remote.calls.channel import CallerChannel
from remote.calls.pickling.values import Attached, Payload
from remote.calls.sealed_chunks import SealedChunks
from remote.calls.stream import CallRecord, Outgoing, OutgoingRecord, Stream
from remote.client import hosted_actor
from remote.client.futures import ErrorFactory, FutureObject, UnreadError, abandon, cancel_key, listen
from remote.client.io import dependent_calls
from remote.client.io.held_calls import HeldCall, HeldCalls
from remote.client.io.state_sender import StateSender
from remote.client.payloads import NOTHING
from remote.client.threads.interrupts import uninterrupted
from remote.client.threads.io_thread import IoThread
from remote.client.threads.waiting import wait_until
from remote.protocol import limits
from remote.protocol.messages import BadMessage
from remote.shipping.state.pickling import Needs
from remote.shipping.state.views import View
from remote.transport.event_loop import Waker

_BATCH_CALLS = 64
_STALL_S = 0.01
_RUN_USER_CODE = frozenset({s.CALL, s.GET, s.SET, s.DELETE, s.REACH, s.EACH, s.OPERATE})
"""The kinds of record that run the user's code, and so need the program's state to be sent first."""


class CallQueueOwner(Protocol):
    """What a queue needs of its `ActorDriver`, where these methods are explained."""

    def wait_reason(self) -> str: ...
    def on_connection_needed(self) -> None: ...
    def on_broken(self, channel: CallerChannel, why: str) -> None: ...
    def on_question(self, record: CallRecord, connection: object) -> None: ...
    def on_times(self, record: CallRecord) -> None: ...
    def on_seal_offered(self, offer: bytes, channel: CallerChannel) -> None: ...
    def new_iterator(self, seq: int) -> object: ...
    def new_value(self, body: bytes) -> object: ...


class CallQueue:
    """Any thread may use a queue. Its lock is held only for work that cannot block."""

    def __init__(self, io_thread: IoThread, owner: CallQueueOwner, job: str, title: str, concurrency: int) -> None:
        self.io_thread, self._owner, self.title, self.concurrency = io_thread, owner, title, concurrency
        self._job = job
        self._calls_itself = concurrency == 1 and hosted_actor.is_this_process(job)
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self.pending: dict[int, FutureObject[Any]] = {}
        """The calls without an outcome, by number. Those that are not yet sent are in `outbox` too."""
        self._pending_bytes = 0
        self.outbox: deque[Outgoing] = deque()
        self.held = HeldCalls()
        self.in_doubt: list[FutureObject[Any]] = []
        """Calls on a connection that is gone. They may or may not have run, and are never sent again."""
        self.error: ErrorFactory | None = None
        """Set once the actor is gone for good."""
        self.fds: tuple[int, ...] = ()
        """The descriptors to wait on. There are none while there is no connection."""
        self.waiters: dict[int, Waker] = {}
        """The threads that are waiting on this queue, and so do its I/O."""
        self.touched = False
        """A caller has used the queue since the I/O thread's last tick."""
        self.expects_questions = False
        """The actor may ask for a file at any time, so the connection is watched even while no call is under way."""
        self.sender = StateSender.of_guest(hosted_actor.hosted is not None)
        self.channel: CallerChannel | None = None
        self._stream: Stream | None = None
        self._connection_requested = self._stopped = False

    # For callers

    def call(self, kind: int, name: str, payload: Payload) -> Any:
        """Send, wait, and return the result. Large buffers go straight from the caller's memory."""
        if self._calls_itself:
            self.refuse_deadlock()
        view = self.sender.view(name, payload) if kind in _RUN_USER_CODE else None
        future: FutureObject[Any] = FutureObject(self, next(self._numbers))
        item = s.pack(kind, future._seq, name, payload[0], payload[1])
        try:
            self._enqueue(future, item, view, kind, name)
            wait_until((self,), future._is_settled)
        except BaseException:
            abandon(future)
            raise
        finally:
            if type(item) is OutgoingRecord:
                self.take_back(item)
        return future._read()

    def submit(
        self, kind: int, name: str, payload: Payload, make: Callable[[CallQueue, int], FutureObject[Any]] = FutureObject
    ) -> FutureObject[Any]:
        """Send without waiting for the result. On return the arguments' memory is free to change."""
        if type(payload[1]) is Attached and payload[1].inputs:
            self._wait_for_room()
            future = make(self, next(self._numbers))
            dependent_calls.submit(self, future, kind, name, payload)
            return future
        view = self.sender.view(name, payload) if kind in _RUN_USER_CODE else None
        future = make(self, next(self._numbers))
        if type(payload[1]) is Attached:
            future._pins = payload[1].pins
        item = s.pack(kind, future._seq, name, payload[0], payload[1])
        if type(item) is bytes:
            self._enqueue(future, item, view, kind, name)
            self.touched = True
            self.io_thread.attend(self)
            if len(self.pending) <= self.concurrency or not len(self.outbox) % _BATCH_CALLS:
                self.flush()
            return future
        assert isinstance(item, OutgoingRecord)
        try:
            self._enqueue(future, item, view, kind, name)
            self._push(item)
        finally:
            self.take_back(item)
            self.io_thread.attend(self)
        return future

    def new_future(self) -> FutureObject[Any]:
        return FutureObject(self, next(self._numbers))

    def add_held(self, call: HeldCall) -> bool:
        """Hold the call back, and all later ones. Returns False, and fails the call, if the actor is gone for good."""
        assert call.future
        with self._lock:
            if self.error:
                call.future._settle(UnreadError(self.error))
            else:
                self.held.add(call.future._seq, call)
            return not self.error

    def drop_held(self, future: FutureObject[Any], outcome: CallRecord | UnreadError) -> None:
        """Settle the call without sending it, if it is held."""
        with self._lock:
            if future._seq not in self.held:
                return
            self.held.remove(future._seq)
            future._settle(outcome)
        self.send_ready()

    def send_ready(self) -> None:
        """Send the held calls that no longer wait for their own inputs, or for those of an earlier call."""
        with self._lock:
            for call in self.held.take_ready():
                assert call.item
                if call.future:
                    self._queue_call(call.future, call.item, call.view, call.kind, call.name)
                else:
                    self._queue_note(call.kind, call.item)
            self._wake()
        self.flush()
        self.io_thread.attend(self)

    def ask_to_store(self, future: FutureObject[Any]) -> None:
        """Have the actor leave the call's result with its worker if that is large, since another call will need it."""
        with self._lock:
            if future._seq in self.pending or future._seq in self.held:
                self.outbox.append(s.pack(s.STORE, 0, cancel_key(future)))
        self.flush()

    def result_needs(self) -> Needs:
        return self.sender.tracker.result_needs() | self.held.input_needs

    def take_back(self, outgoing: OutgoingRecord) -> None:
        """Copy whatever of the record is still unsent, so that it no longer depends on the caller's memory."""
        with self._lock:
            outgoing.detach()

    def note_stored_arguments(self, future: FutureObject[Any], size: int) -> None:
        """The call's arguments are a shared value. They count as its size, and are let go with its outcome."""
        with self._lock:
            if future._seq in self.pending:
                future._size += size
                self._pending_bytes += size
            listen(future, dependent_calls.unpin)

    def release(self, key: str) -> None:
        """Let the actor drop the iterator or object that it keeps under `key`. A closed connection has dropped it."""
        if self.fds:
            abandon(self.submit(s.CLOSE, key, NOTHING))

    def answer(self, name: str, payload: Payload, connection: object) -> None:
        with self._lock:
            if connection is self.channel:
                self.outbox.append(s.pack(s.ANSWER, 0, name, *payload))
        self.service()
        self.io_thread.attend(self)

    def tell(self, kind: int, name: str = "") -> None:
        """Send a record that has no answer, after the calls so far."""
        with self._lock:
            if self.held and kind == s.STOP:
                self.held.add(next(self._numbers), HeldCall(None, kind, name, s.pack(kind, 0, name), None, 0))
            elif self.error is None:
                self._queue_note(kind, s.pack(kind, 0, name))
        self.service()
        self.io_thread.attend(self)

    def _queue_note(self, kind: int, item: Outgoing) -> None:
        self.outbox.append(item)
        self._request_connection()
        if kind == s.STOP:
            self._stopped = True
            if self._stream:
                self._stream.acks_every_record = True

    def ask_to_cancel(self, future: FutureObject[Any], interrupt: bool) -> FutureObject[Any] | None:
        """Drop the call if it has not started and, with `interrupt`, interrupt it if it has.

        Returns a future that is settled once the actor has seen the request, or None if the actor need not be asked.
        """
        with self._lock:
            self.drop_held(future, CallRecord(s.CANCELLED, future._seq))
            if future._seq not in self.pending:
                return None
            if self.channel is None:
                self.outbox.remove(next(item for item in self.outbox if s.seq_of(item) == future._seq))
                self.mark_cancelled(future)
                return None
            return self.ask_at_once(s.INTERRUPT if interrupt else s.CANCEL, cancel_key(future))

    def ask_at_once(self, kind: int, name: str = "") -> FutureObject[Any] | None:
        """Send a request that waits for no call. Returns the future of its answer, or None without a connection."""
        with self._lock:
            if self.channel is None:
                return None
            answer = self.new_future()
            abandon(answer)
            self.outbox.append(s.pack(kind, answer._seq, name))
            self.pending[answer._seq] = answer
            return answer

    def mark_cancelled(self, future: FutureObject[Any]) -> bool:
        """Settle the call as cancelled without the actor's word, and say whether it was still without an outcome."""
        with self._lock:
            if future._seq not in self.pending:
                return False
            self._accept(CallRecord(s.CANCELLED, future._seq))
            self._wake()
            return True

    def is_under_way(self, future: FutureObject[Any]) -> bool:
        """Whether the call is among the oldest unanswered ones, of which the actor runs `concurrency` at a time."""
        with self._lock:
            return self.channel is not None and future._seq in itertools.islice(self.pending, self.concurrency)

    def refuse_deadlock(self) -> None:
        if self._calls_itself and threading.current_thread() is threading.main_thread():
            raise RuntimeError(
                f"this program's own actor {self.title} waits on a call to itself, which cannot start until the "
                "present call ends. Call the method on `self`, do not wait for it, or raise max_concurrency"
            )

    def _enqueue(
        self, future: FutureObject[Any], item: Outgoing, view: View | None = None, kind: int = 0, method: str = ""
    ) -> None:
        if self.held or len(self.pending) >= limits.UNANSWERED_CALLS or self._pending_bytes >= limits.UNANSWERED_BYTES:
            self._wait_for_room()
        with self._lock:
            if self.held:
                self.held.add(future._seq, HeldCall(future, kind, method, item, view, len(item)))
            elif view is self.sender.sent.view:
                self._add(future, item, len(item))
            else:
                self._queue_call(future, item, view, kind, method)

    def _queue_call(self, future: FutureObject[Any], item: Outgoing, view: View | None, kind: int, method: str) -> None:
        size = 0 if view is None or view is self.sender.sent.view else self._update(view, kind, method)
        self._add(future, item, size + len(item))

    def _update(self, view: View, kind: int, method: str) -> int:
        """Queue the part of the program's state that the actor lacks, and return its size."""
        try:
            record = None if self.error else self.sender.update(view, kind, method)
            if record is None:
                return 0
            self.outbox.append(record)
        except BaseException:  # as from Ctrl-C, between noting the record as sent and queueing it
            self.sender.sent.forget()
            raise
        return len(record)

    def _add(self, future: FutureObject[Any], item: Outgoing, size: int) -> None:
        if self.error:
            future._settle(UnreadError(self.error))
            return
        if self.channel is None:
            self._request_connection()
        future._size = size
        if self.expects_questions:
            future._made_at_ns = time.time_ns()
        # In this order, an interrupt can leave a reply without a future, but no future without a reply.
        self.outbox.append(item)
        self.pending[future._seq] = future
        self._pending_bytes += size

    def _wait_for_room(self) -> None:
        if not self._has_room():
            self.refuse_deadlock()
            wait_until((self,), self._has_room)

    def _has_room(self) -> bool:
        count, size = len(self.pending) + len(self.held), self._pending_bytes + self.held.size
        return not count or (count < limits.UNANSWERED_CALLS and size < limits.UNANSWERED_BYTES)

    def _request_connection(self) -> None:
        if self.channel is None and not self._connection_requested:
            self.io_thread.loop.post(self._owner.on_connection_needed)
            self._connection_requested = True

    def _push(self, outgoing: OutgoingRecord) -> None:
        """Send a large record for as long as the actor keeps up, which is no slower than copying it aside."""
        self.service()
        while outgoing.pieces and self.has_local_socket:
            has_moved = partial(_is_below, outgoing, outgoing.unsent)
            if not wait_until((self,), has_moved, time.monotonic() + _STALL_S, lends=False):
                return

    # The socket

    def service(self, ready_fd: int = -1, defers: bool | None = None) -> None:
        """Send what is waiting, and take in what has come. `ready_fd` is the descriptor that was seen readable."""
        uninterrupted(self._service, ready_fd, defers)

    def flush(self, defers: bool | None = None) -> None:
        """Send what is waiting. It reads replies only if sending has hidden their arrival from `poll`."""
        uninterrupted(self._service, None, defers)

    def _service(self, ready_fd: int | None) -> None:
        with self._lock:
            channel, stream = self.channel, self._stream
            if channel is None or stream is None:
                return
            try:
                if self.outbox:
                    stream.flush()
                if ready_fd is None and not channel.needs_poll:
                    return
                channel.receive(-1 if ready_fd is None else ready_fd, self._take)
                if channel.sealed:
                    self._take_sealed(channel, stream)
                self.fds = channel.fds
                if channel.broken and not stream.expects_sealed:  # Sealed chunks can arrive after the break.
                    self._break("the connection was lost")
            except BadMessage as error:
                self._break(str(error))
            except BaseException as error:  # as from a signal's handler; what was sent or read is now unknown
                self._break(f"{type(error).__name__} struck in the middle of a transfer")
                raise

    def _take(self, frame: bytes | memoryview) -> None:
        stream = self._stream
        assert stream
        for record in stream.feed(frame):
            self._accept(record)
        if stream.ack_due or self.outbox:
            stream.flush()
        if self.waiters:
            self._wake()

    def _take_sealed(self, channel: CallerChannel, stream: Stream) -> None:
        for record in stream.feed_sealed():
            self._accept(record)
            self._wake()
        if stream.ack_due or self.outbox:
            stream.flush()
        if channel.needs_poll:
            channel.receive(-1, self._take)

    def _accept(self, record: CallRecord) -> None:
        future = self.pending.pop(record.seq, None)
        if future:
            self._pending_bytes = self._pending_bytes - future._size if self.pending else 0
            if record.kind == s.VALUE:
                future._settle(record)
            elif record.kind == s.ITERATOR:  # at once, so that dropping the future closes the actor's generator
                future._settle((self._owner.new_iterator(record.seq),))
            elif record.kind == s.STORED:
                future._settle(CallRecord(s.STORED, record.seq, buffers=self._owner.new_value(record.body)))
            else:
                future._settle(UnreadError(ErrorFactory.of_reply(record)) if record.kind == s.ERROR else record)
        elif record.kind == s.TIMES:
            self._owner.on_times(record)
        elif record.kind == s.STORED:  # The call was given up on. Its value is dropped here, which frees it.
            self._owner.new_value(record.body)
        elif record.kind == s.QUESTION:
            self._owner.on_question(record, self.channel)
        elif record.kind == s.SEAL and self.channel:
            self._owner.on_seal_offered(record.body, self.channel)
        elif record.kind == s.REJECTED:
            raise BadMessage(record.name)
        elif record.kind == s.WELCOME and self.channel and self._stream:
            self.channel.settle_local_socket(accepted=record.name == "local")
            if local_socket := self.channel.local_socket:
                self._stream.ring_in, self._stream.ring_out = local_socket.ring_in, local_socket.ring_out
                self.fds = self.channel.fds
                self.io_thread.attend(self)

    def _wake(self) -> None:
        me = threading.get_ident()
        if len(self.waiters) == 1 and me in self.waiters:
            return
        for thread, waker in list(self.waiters.items()):
            if thread != me:
                waker.wake()

    def _break(self, why: str) -> None:
        if channel := self.detach():
            self.io_thread.loop.post(self._owner.on_broken, channel, why)

    # For the owner

    def open(self, channel: CallerChannel, greeting: str, shares_memory: bool, relayed: bool = False) -> None:
        with self._lock:
            self.channel, self.fds = channel, channel.fds
            self._stream = Stream(channel.send, self.io_thread.buffer_pool.allocate)
            self._stream.outbox, self._stream.acks_every_record = self.outbox, relayed or self._stopped
            offer = channel.offer_local_socket(greeting.partition(" ")[0]) if shares_memory else ""
            self.outbox.appendleft(s.pack(s.HELLO, 0, greeting, s.RELAYED if relayed else offer.encode()))
            self._service(-1)
            self._wake()
        self.io_thread.attend(self)

    def attach_sealed(self, sealed: SealedChunks) -> None:
        """Send and receive large buffers over this from now on. It must belong to the latest connection."""
        with self._lock:
            if not (self.channel and self._stream):
                sealed.close()
                return
            self.channel.attach_sealed(sealed)
            self._stream.sealed_in = self._stream.sealed_out = sealed
            self.outbox.append(s.pack(s.SEAL, 0))
            self._service(-1)
            self._wake()
        self.io_thread.attend(self)

    def detach(self) -> CallerChannel | None:
        """Stop using the connection, and return it to be closed. Later calls wait for the next one."""
        with self._lock:
            channel = self.channel
            if channel:
                self.channel, self._stream, self.fds, self._connection_requested = None, None, (), False
                self.in_doubt += self._take_pending()
                self._wake()
            return channel

    def repeat_construction(self, future: FutureObject[Any]) -> None:
        """Ask the next attempt how its constructor went. That attempt is built from what the master has stored."""
        with self._lock:
            self.in_doubt.remove(future)
            self.outbox.appendleft(s.pack(s.CREATE, future._seq))
            self.pending[future._seq] = future
            self._pending_bytes += future._size
            self._request_connection()

    def fail_sent(self, error: ErrorFactory) -> None:
        with self._lock:
            futures, self.in_doubt = self.in_doubt, []
            self._fail(futures, error)

    def fail_unsent(self, error: ErrorFactory, for_good: bool) -> None:
        """Fail the calls that wait for a connection, and with `for_good` all later ones. No connection may be open."""
        with self._lock:
            if for_good:
                self.error = self.error or error
            self._connection_requested = False
            self._fail(self._take_pending() + (self.held.take_futures() if for_good else []), self.error or error)

    def _take_pending(self) -> list[FutureObject[Any]]:
        futures = list(self.pending.values())
        self.pending, self._pending_bytes, self.outbox = {}, 0, deque()
        self.sender.sent.forget()
        return futures

    def _fail(self, futures: list[FutureObject[Any]], error: ErrorFactory) -> None:
        for future in futures:
            future._settle(UnreadError(error))
        self._wake()

    @property
    def has_local_socket(self) -> bool:
        channel = self.channel
        return len(self.fds) > 1 and channel is not None and channel.sealed is None

    @property
    def oldest_call_ns(self) -> int:
        """When the first of the unanswered calls was made. It is known only for an actor that asks questions."""
        with self._lock:
            return getattr(next(iter(self.pending.values()), None), "_made_at_ns", 0)

    def awaited_jobs(self) -> list[str]:
        return [self._job] if self.pending or self.in_doubt else []

    def wait_reason(self) -> str:
        return "it waits for its inputs, or for those of an earlier call" if self.held else self._owner.wait_reason()

    @property
    def is_idle(self) -> bool:
        return not (self.pending or self.in_doubt or self.held)


def _is_below(outgoing: OutgoingRecord, unsent: int) -> bool:
    return outgoing.unsent < unsent
