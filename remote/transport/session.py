"""Blocking questions and answers over a control connection, for commands and for transfers."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from remote.credentials.tokens import Token
from remote.exceptions import ClusterError
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import WorkerSpec
from remote.system.host import Address, worker_ip
from remote.transport.connection import Connection, TransportError
from remote.transport.event_loop import EventLoop
from remote.transport.routing import Router, Routing
from remote.transport.sockets import Target, new_context

M = TypeVar("M", bound=m.Message)
_AHEAD = 4


def master_target(address: Address, token: Token, silence_s: float = 60.0) -> Target:
    return Target(f"tcp://{address}", token.master_key, token.secret, silence_s)


def worker_target(worker: WorkerSpec, master: Address, secret: bytes, silence_s: float = 60.0) -> Target:
    return Target(f"tcp://{worker_ip(worker, master)}:{worker.port}", worker.key, secret, silence_s)


def routing_for(
    address: Address, token: Token, warn: Callable[[str], object], welcome: m.Welcome | None = None
) -> Routing:
    routing = Routing(address, master_target(address, token), warn)
    if welcome:
        routing.learn(welcome)
    return routing


def expect(answer: m.Message | ClusterError, kind: type[M]) -> M:
    if isinstance(answer, kind):
        return answer
    if isinstance(answer, ClusterError):
        raise answer
    if isinstance(answer, m.Refused):
        raise Refusal(answer.code, answer.text)
    raise ClusterError(f"unexpected answer {type(answer).__name__}")


class Session:
    """A connection with its own event loop, for one thread at a time. Use it as a context manager."""

    def __init__(
        self, target: Target, peer: str, timeout_s: float = 20.0, to: tuple[WorkerSpec, Routing] | None = None
    ) -> None:
        self._peer, self._timeout_s = peer, timeout_s
        self._context = new_context()
        self._loop = EventLoop()
        self._router = dial_function = None
        if to:
            self._router = Router(self._loop, self._context, to[1])
            dial_function = self._router.dial_function_for(to[0])
        self._connection = Connection(
            self._loop, self._context, target, peer, lambda _: None, lambda _: None, dial_function
        )

    @classmethod
    def with_master(cls, address: Address, token: Token, timeout_s: float = 20.0) -> Session:
        return cls(master_target(address.resolved(), token), f"the master at {address}", timeout_s)

    @classmethod
    def with_worker(
        cls, worker: WorkerSpec, master: Address, secret: bytes, timeout_s: float = 20.0, routing: Routing | None = None
    ) -> Session:
        """Connect to a worker. With `routing`, go through the master's relay if a direct connection fails."""
        target = worker_target(worker, master.resolved(), secret)
        peer = f"the worker on {worker.hostname} ({target.endpoint.removeprefix('tcp://')})"
        return cls(target, peer, timeout_s, (worker, routing) if routing else None)

    def ask(self, question: m.Message, kind: type[M], timeout_s: float | None = None) -> M:
        """Return the answer. A refusal raises `Refusal`, and any other answer not of `kind` raises `ClusterError`."""
        return expect(self._await(self._send(question), timeout_s or self._timeout_s), kind)

    def ask_each(self, questions: Iterable[m.Message], kind: type[M]) -> Iterator[M]:
        """Yield the answers in order. A few questions are sent ahead, so that both ends work at the same time."""
        sent = map(self._send, questions)
        waiting = deque(islice(sent, _AHEAD))
        while waiting:
            answer = self._await(waiting.popleft(), self._timeout_s)
            waiting.extend(islice(sent, 1))
            yield expect(answer, kind)

    def is_open(self) -> bool:
        """Whether the connection has lasted while the session was not in use."""
        for _ in range(2):  # The loop notes a break in one step, and acts on it in the next.
            self._loop.step(0)
        return not self._connection.closed

    def _send(self, question: m.Message) -> list[m.Message | ClusterError]:
        """Return a list, into which the answer will be put."""
        answers: list[m.Message | ClusterError] = []
        self._connection.send(question, answers.append)
        return answers

    def _await(self, answers: list[m.Message | ClusterError], timeout_s: float) -> m.Message | ClusterError:
        left_s = timeout_s
        while not answers:
            if left_s <= 0:
                raise TransportError(f"{self._peer} is unreachable: no answer in {timeout_s:g} s", "unreachable")
            before, part_count = time.monotonic(), self._connection.part_count
            self._loop.step(min(left_s, 0.5))
            left_s -= min(time.monotonic() - before, 1.0)  # Time in which this process stalled does not count.
            if self._connection.part_count > part_count:  # A long answer is on its way.
                left_s = timeout_s
        return answers[0]

    def upload(self, digest: str, data: bytes) -> None:
        answer = self.ask(m.PutBlob(digest, len(data)), m.Message)
        for offset in range(0, len(data), limits.CHUNK_BYTES):
            if not isinstance(answer, m.BlobChunk):
                break
            chunk = data[offset : offset + limits.CHUNK_BYTES]
            answer = self.ask(m.PutBlob(digest, len(data), offset, chunk), m.Message)
        expect(answer, m.Done)

    def download(self, digest: str) -> Iterator[bytes]:
        offset = 0
        while True:
            chunk = self.ask(m.GetBlob(digest, offset), m.BlobChunk)
            yield chunk.data
            offset += len(chunk.data)
            if offset >= chunk.size or not chunk.data:
                return

    def close(self) -> None:
        self._connection.close()
        if self._router:
            self._router.close()
        self._loop.close()
        self._context.term()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
