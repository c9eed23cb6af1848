"""An actor's end of its connections: it takes calls from every caller, in order, and carries the replies back.

The thread that runs the calls also does the socket's work, which saves a hand-over on every call. While that thread is
busy in a method, the I/O thread stands in for it: first on a short timer, which costs the calls nothing, and during a
long method by watching the socket. A *backed-up* caller is one whose replies could not all be sent yet.
"""

from __future__ import annotations

import math
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from remote.calls import stream as s
from remote.calls.buffer_pool import BufferPool
from remote.calls.channel import ActorChannel
from remote.calls.local_socket import LocalSocketListener
from remote.calls.pickling.values import Payload
from remote.calls.polling import AdaptivePoller
from remote.calls.sealed_chunks import SealedChunks
from remote.calls.stream import CallRecord, Outgoing, OutgoingRecord
from remote.job.actor import interruption, rank
from remote.job.actor.caller import Caller
from remote.job_protocol import messages as job_messages
from remote.protocol import limits
from remote.protocol.messages import BadMessage
from remote.transport.dead_peers import DeadPeerWatch
from remote.transport.event_loop import EventLoop, Waker
from remote.transport.sealing import SealedSocket

_TICK_S = 0.005
_HOLD_S = 0.001
"""A reply waits at most about this long to be sent with others, and only behind methods that have proved quick."""
_STALL_S = 0.02
_ROUTINE_PROBE_S = 10.0
_LAST_REPLIES_S = 30.0
_PROBE_S = 0.05
_INTERRUPT_AGAIN_S = 0.01
_EVENTS = 32

Call = tuple[Caller, CallRecord]
_Ready = Sequence[tuple[int, int]]


class CallServer:
    """`offer_sealed` is called when a caller's large values make a sealed connection worthwhile, and must not wait."""

    def __init__(
        self,
        loop: EventLoop,
        channel: ActorChannel,
        spawn: job_messages.Spawn,
        offer_sealed: Callable[[CallServer, Caller], None],
    ) -> None:
        self._offer_sealed, self._silence_s = offer_sealed, spawn.settings.connection_timeout_s
        self._loop, self._greeting = loop, f"{spawn.job}/{spawn.attempt}"
        self._client_timeout_s = spawn.settings.client_timeout_s
        self._ports = spawn.ports
        self._channel, channel.keys = channel, set(spawn.keys)
        secret = spawn.listener_secret if spawn.settings.encrypted else None
        self.port = channel.bind(spawn.ipc, spawn.bind_host, spawn.ports, secret, spawn.settings.connection_timeout_s)
        self._lock = threading.RLock()
        self._callers: dict[bytes, Caller] = {}
        self._calls: deque[Call] = deque()
        self._unflushed: set[Caller] = set()
        self._backed_up: set[Caller] = set()
        self._was_backed_up = False
        self._held_until = 0.0
        self.quick: dict[str, bool] = {}
        self._created = bool(spawn.constructor)
        """Whether the constructor has arrived. Other callers' calls can overtake it, and must then wait for it."""
        self.debugger: Caller | None = None
        """The latest `xparl debug` to attach, which may have gone since."""
        self._waker = Waker()
        self._local_listener = LocalSocketListener(self._greeting)
        self._local_sockets: dict[int, Caller] = {}
        self._sealed: dict[int, Caller] = {}
        self._buffer_pool = BufferPool(loop)
        self._poller = select.epoll()
        self._poller.register(self._channel.fd, select.EPOLLIN)
        self._poller.register(self._waker.fd, select.EPOLLIN)
        self._adaptive_poller = AdaptivePoller()
        self._idle = False
        self._activity = self._activity_at_tick = 0
        """Rises whenever a thread other than the I/O thread attends to the socket."""
        self._ticking = self._watching = False
        loop.every(_ROUTINE_PROBE_S, self._probe)
        self._start_ticking()

    def next_call(self, deadline: float = math.inf) -> Call | None:
        """Wait for a call, or return None at the deadline. Only one thread at a time may wait."""
        calls = self._calls
        ready: _Ready = ()
        while True:
            with self._lock:
                self._idle = False
                if ready or not calls:
                    self._service(ready)
                elif self._unflushed and not (
                    self._ticking and self.quick.get(calls[0][1].name) and time.monotonic() < self._held_until
                ):
                    self._service()
                if calls and self._created and not (self._backed_up and self._has_too_much_unsent()):
                    self._activity += 1
                    if not (self._ticking or self._watching):
                        self._start_ticking()
                    call = calls.popleft()
                    call[0].running[call[1].seq] = None
                    return call
                self._idle = True
                if self._watching:
                    self._loop.post(self._stop_watching)
            since = time.monotonic()
            if since >= deadline:
                return None
            if not (ready := self._adaptive_poller.poll_briefly(self._poller.poll, since)):
                ready = self._poller.poll(-1 if deadline == math.inf else 0.1, _EVENTS)
                self._adaptive_poller.note_woken(since)

    def reply(self, caller: Caller, item: Outgoing, now: bool = False) -> None:
        """Send a reply: at once if `now`, and otherwise in `next_call`. On return, the result's memory may change."""
        with self._lock:
            if caller.gone:
                return
            if caller.times.are_due:  # The times go first, so that a caller who has a result has its time too.
                caller.stream.outbox.append(caller.times.take())
            caller.stream.outbox.append(item)
            self._unflushed.add(caller)
            if type(item) is bytes:
                if now:
                    self._service(())
                return
        self._push(caller, item)  # type: ignore[arg-type]

    def finish_replies(self) -> None:
        """Send the remaining replies, for as long as the callers go on taking them."""
        with self._lock:
            for caller in [caller for caller in self._callers.values() if caller.times.calls]:
                caller.stream.outbox.append(caller.times.take())
                self._unflushed.add(caller)
        deadline, probed_at, progress = math.inf, 0.0, -1
        while (now := time.monotonic()) < deadline:
            with self._lock:
                self._service()
                streams = [caller.stream for caller in self._callers.values()]
                if not (self._backed_up or any(stream.awaits_ack for stream in streams)):
                    return
                acknowledged = sum(stream.acknowledged for stream in streams)
                if acknowledged != progress:
                    progress, deadline = acknowledged, now + _LAST_REPLIES_S
                if now - probed_at > _PROBE_S:
                    probed_at = now
                    self._probe()
            self._pause()

    def ask(self, caller: Caller, name: str, payload: Payload, give_up: Callable[[], bool]) -> CallRecord | None:
        """Ask a caller a question and wait for the answer. Return None if the caller has gone, or once `give_up()`."""
        caller.answers[name] = None
        try:
            self.reply(caller, s.pack(s.QUESTION, 0, name, *payload), now=True)
            self._serve_until(lambda: caller.answers[name] or caller.gone or give_up(), math.inf)
            return caller.answers[name]
        finally:
            del caller.answers[name]

    def is_to_be_stored(self, caller: Caller, seq: int) -> bool:
        """Whether the caller has said by now that this call's result is an input of another."""
        with self._lock:
            self._service()
            return str(seq) in caller.to_store

    def caller_named(self, name: str, deadline: float = 0.0) -> Caller | None:
        def find() -> Caller | None:
            return next((each for each in list(self._callers.values()) if each.name == name and not each.gone), None)

        if not find():
            self._serve_until(find, deadline)
        return find()

    def callers_being_served(self) -> list[Caller]:
        return [caller for caller in list(self._callers.values()) if caller.running]

    def _serve_until(self, ready: Callable[[], object], deadline: float) -> None:
        probed_at = time.monotonic()
        while True:
            with self._lock:
                self._activity += 1
                self._service()
                now = time.monotonic()
                if now - probed_at > 10 * _PROBE_S:
                    probed_at = now
                    self._probe()
            if ready() or now >= deadline:
                return
            self._pause()

    def attach_sealed(self, caller: Caller, sealed: SealedSocket) -> None:
        """Be ready for the caller's sealed chunks. Replies follow once the caller has said that it is ready too."""
        with self._lock:
            if caller.gone:
                raise ConnectionError("the caller has gone")
            sealed.send_proof()
            silence_s = self._client_timeout_s if caller.is_relayed else self._silence_s
            DeadPeerWatch(self._loop, sealed.socket.fileno(), silence_s).set_limit(silence_s)
            caller.stream.sealed_in = chunks = SealedChunks(sealed)
            self._sealed[chunks.fd] = caller
            self._poller.register(chunks.fd, select.EPOLLIN)

    def admit(self, keys: list[bytes]) -> None:
        with self._lock:
            self._channel.keys = set(keys)
            for caller in [caller for caller in self._callers.values() if caller.key not in self._channel.keys]:
                self._reject(caller, "wrong token: it has been revoked")
            self._service()

    def reject_waiting_callers(self, why: str, but_not: str) -> None:
        """Fail the calls that run or are queued, by breaking their callers' connections. `but_not` names a caller."""
        with self._lock:
            waiting = {*self.callers_being_served(), *(caller for caller, _ in self._calls)}
            rejected = {caller for caller in waiting if caller.name != but_not and not caller.gone}
            for call in [call for call in self._calls if call[0] in rejected]:
                self._calls.remove(call)
            for caller in rejected:
                self._reject(caller, why)

    def close(self, linger_ms: int) -> None:
        with self._lock:
            self._channel.close(linger_ms)

    # Sending

    def _push(self, caller: Caller, outgoing: OutgoingRecord) -> None:
        """Send straight from the result's memory while the caller keeps up. If it stalls, keep a copy and go on."""
        left, deadline = math.inf, 0.0
        while True:
            with self._lock:
                self._activity += 1
                self._service()
                if not outgoing.pieces or caller.gone:
                    return
                if outgoing.unsent < left:
                    left, deadline = outgoing.unsent, time.monotonic() + _STALL_S
                elif time.monotonic() > deadline:
                    outgoing.detach()
                    return
            self._pause()

    def _pause(self) -> None:
        poller = select.poll()
        poller.register(self._poller, select.POLLIN)
        poller.poll(2)

    def _has_too_much_unsent(self) -> bool:
        return sum(len(item) for caller in self._backed_up for item in caller.stream.outbox) > limits.UNSENT_REPLY_BYTES

    def _flush(self, caller: Caller) -> None:
        caller.stream.flush()
        if caller.gone:
            caller.stream.discard_unsent()  # The caller stays until a probe, since its last calls are still to be read.
        if caller.stream.outbox:
            self._backed_up.add(caller)
        elif self._backed_up:
            self._backed_up.discard(caller)

    # Receiving

    def _service(self, ready: _Ready | None = None) -> None:
        """Send and receive whatever can be without waiting. `ready` is the result of a fresh poll. Hold the lock."""
        while self._unflushed:
            self._flush(self._unflushed.pop())
        channel, count = self._channel, len(self._calls)
        for fd, _ in self._poller.poll(0, _EVENTS) if ready is None else ready:
            if caller := self._local_sockets.get(fd):
                self._read_local_socket(caller, everything=ready is None)
            elif fd == channel.fd:
                channel.needs_poll = True
            elif caller := self._sealed.get(fd):
                self._take(caller, None)
            elif not self._idle:  # While idle, the wake-up is meant for the thread in `next_call`.
                self._waker.clear()
        while channel.needs_poll and (address := channel.next_sender()) is not None:
            frame, key = channel.take(with_key=address not in self._callers)
            if key:
                self._callers[address] = Caller(channel, address, key, self._buffer_pool)
            caller = self._callers[address]
            self._read_local_socket(caller, everything=True)
            self._take(caller, frame)
            if caller.local_socket:
                caller.local_socket.count_detour()
        if self._calls:
            self._held_until = time.monotonic() + _HOLD_S
            if self._idle and (len(self._calls) > count or self._backed_up or self._was_backed_up):
                self._waker.wake()
        self._was_backed_up = bool(self._backed_up)

    def _read_local_socket(self, caller: Caller, everything: bool) -> None:
        while (local_socket := caller.local_socket) and not local_socket.ended:
            if frame := local_socket.receive():
                self._take(caller, frame)
            elif local_socket.ended:
                self._unwatch_local_socket(local_socket.fd)
                self._loop.post(self._loop.later, 0.1, self._probe)
            if not (frame and everything):
                return

    def _unwatch_local_socket(self, fd: int) -> None:
        if self._local_sockets.pop(fd, None):
            self._poller.unregister(fd)

    def _take(self, caller: Caller, frame: memoryview | None) -> None:
        """Take a frame or, without one, the sealed chunks that have come."""
        if caller.address not in self._callers:
            return
        stream = caller.stream
        try:
            for record in stream.feed_sealed() if frame is None else stream.feed(frame):
                if s.CALL <= record.kind <= s.CLOSE and caller.name:
                    self._calls.append((caller, record))
                else:
                    self._handle(caller, record)
        except (BadMessage, msgspec.DecodeError, UnicodeDecodeError) as error:
            self._reject(caller, str(error))
        else:
            if stream.ack_due or stream.outbox:
                self._flush(caller)

    def _handle(self, caller: Caller, record: CallRecord) -> None:
        if not caller.name:
            self._greet(caller, record)
        elif record.kind == s.CREATE and not self._created:
            self._created = True
            self._calls.appendleft((caller, record))
        elif record.kind in (s.CREATE, s.STOP, s.EACH, s.REACH, s.OPERATE, s.UPDATE):
            caller.stream.acks_every_record |= record.kind == s.STOP
            if record.kind == s.EACH:
                self._adaptive_poller.expect_batches()
            self._calls.append((caller, record))
        elif record.kind == s.ANSWER:
            if record.name in caller.answers:
                caller.answers[record.name] = record
        elif record.kind in (s.CANCEL, s.INTERRUPT):
            self._cancel(caller, record)
        elif record.kind == s.STORE:
            caller.note_to_store(record.name)
        elif record.kind == s.TIMES:
            caller.stream.outbox.extend((caller.times.take(), s.pack(s.END, record.seq)))
        elif record.kind == s.SEAL:
            caller.stream.sealed_out = caller.stream.sealed_in
        elif record.kind == s.DEBUG:
            self.debugger = caller
            caller.stream.outbox.append(s.pack(s.END, record.seq))
        elif record.kind == s.CLAIM_PORT and not self._created:
            caller.stream.outbox.append(s.pack(s.END, record.seq, rank.claim_port(self._ports)))
        elif record.kind == s.JOIN and not self._created:
            rank.join(record.body)
            caller.stream.outbox.append(s.pack(s.END, record.seq))
        else:
            raise BadMessage(f"unknown record {record.kind}")

    def _greet(self, caller: Caller, record: CallRecord) -> None:
        greeting, _, name = record.name.partition(" ")
        if record.kind != s.HELLO or greeting != self._greeting or not name or caller.key not in self._channel.keys:
            raise BadMessage("this is not the actor that was asked for")
        for earlier in [other for other in self._callers.values() if other.name == name]:
            # The caller was told that its old connection's calls failed, so they must not run after its new ones.
            self._drop(earlier)
            for call in [call for call in self._calls if call[0] is earlier and call[1].kind != s.CREATE]:
                self._calls.remove(call)
        caller.name, local_socket = name, None
        if record.body == s.RELAYED:
            caller.is_relayed = caller.stream.acks_every_record = True
            self._channel.set_newest_timeout(self._client_timeout_s)
        elif local_socket := self._local_listener.claim(bytes(record.body).decode(errors="replace")):
            self._local_sockets[local_socket.fd] = caller
            self._poller.register(local_socket.fd, select.EPOLLIN)
        caller.welcome(local_socket)
        if not local_socket:
            caller.call_when_worth_sealing(partial(self._offer_sealed, self))

    def _cancel(self, caller: Caller, record: CallRecord) -> None:
        if (batch := caller.batches.get(record.name)) and (so_far := batch.cut()):
            caller.stream.outbox.append(s.pack(s.VALUE, record.seq, "", *so_far))
            return
        for position, (sender, waiting) in enumerate(self._calls):
            if sender is caller and str(waiting.seq) == record.name:
                del self._calls[position]
                caller.stream.outbox.append(s.pack(s.CANCELLED, waiting.seq))
                break
        for seq in list(caller.running) if record.kind == s.INTERRUPT else ():
            if str(seq) == record.name:
                self._loop.post(self._interrupt, interruption.InterruptRequest(caller.running, seq))
        caller.stream.outbox.append(s.pack(s.END, record.seq))

    def _interrupt(self, request: interruption.InterruptRequest) -> None:
        with self._lock:
            if request.attempt():
                self._loop.later(_INTERRUPT_AGAIN_S, lambda: self._interrupt(request))

    def _reject(self, caller: Caller, why: str) -> None:
        caller.stream.outbox.clear()
        caller.stream.outbox.append(s.pack(s.REJECTED, 0, why[:1000]))
        caller.stream.flush()
        self._drop(caller)

    def _drop(self, caller: Caller) -> None:
        if caller.local_socket:
            self._unwatch_local_socket(caller.local_socket.fd)
        if sealed := caller.stream.sealed_in:
            del self._sealed[sealed.fd]
            self._poller.unregister(sealed.fd)
        caller.close()
        self._callers.pop(caller.address, None)
        self._backed_up.discard(caller)
        if self._idle:
            self._waker.wake()

    def _probe(self) -> None:
        """Find and drop the callers that have gone, by sending each one an empty frame."""
        with self._lock:
            self._service()
            for caller in list(self._callers.values()):
                caller.send(s.EMPTY_FRAME)
                if caller.gone:
                    self._read_local_socket(caller, everything=True)
                    self._drop(caller)
            self._service()

    # The I/O thread's part, while a method runs

    def _start_ticking(self) -> None:
        self._ticking = True
        self._loop.post(self._loop.later, _TICK_S, self._tick)

    def _tick(self) -> None:
        with self._lock:
            if not self._idle:
                self._service()
            if self._activity != self._activity_at_tick:
                self._activity_at_tick = self._activity
                self._loop.later(_TICK_S, self._tick)
                return
            self._ticking = False
            if not self._idle:
                self._watching = True
                self._loop.watch(self._poller.fileno(), self._serve_while_busy)

    def _serve_while_busy(self) -> None:
        with self._lock:
            if self._idle:
                self._stop_watching()
            else:
                self._service()

    def _stop_watching(self) -> None:
        with self._lock:
            if self._watching:
                self._watching = False
                self._loop.unwatch(self._poller.fileno())
                if not self._idle:
                    self._start_ticking()
