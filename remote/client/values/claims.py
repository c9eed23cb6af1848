"""An owner's connection to one worker, over which it claims and frees copies of its values. It runs on the I/O thread.

The worker frees an owner's values only once this connection has closed and the master no longer knows the owner.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Protocol

from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.records import WorkerSpec
from remote.transport.backoff import Backoff
from remote.transport.connection import Connection
from remote.transport.event_loop import EventLoop, Timer

OnMessage = Callable[[m.Message], object]
OnClose = Callable[[ClusterError], object]
Dialler = Callable[[WorkerSpec, OnMessage, OnClose], tuple[Connection, str]]
"""Gives a new connection to the worker, and its endpoint."""


class ClaimsOwner(Protocol):
    """What a connection needs of its `ValueOwner`, where these members are explained."""

    client_id: str

    def ids_on(self, worker: str) -> list[str]: ...
    def on_missing(self, worker: str, value_ids: list[str]) -> None: ...
    def on_move_asked(self, worker: WorkerSpec) -> None: ...
    def suspect(self, worker: str) -> None: ...


class Claims:
    def __init__(self, loop: EventLoop, dial: Dialler, worker: WorkerSpec, owner: ClaimsOwner) -> None:
        self._loop, self._dial, self._worker, self._owner = loop, dial, worker, owner
        self._connection: Connection | None = None
        self._backoff = Backoff()
        self._absent_s = 0.0
        """The delay before the next dial while there are only copies to free. It doubles, since few workers return."""
        self._late_dial: Timer | None = None
        self._to_claim: list[str] = []
        self._to_free: dict[str, bool] = {}
        """The copies whose release the worker has not confirmed, each with whether that has been sent."""
        self._flush_due = self._closed = False
        self._connect()

    @property
    def is_idle(self) -> bool:
        return not (self._to_free or self._owner.ids_on(self._worker.id))

    def claim(self, value_id: str) -> None:
        self._to_free.pop(value_id, None)
        self._to_claim.append(value_id)
        if self._late_dial:
            self._late_dial.cancel()
            self._connect()
        self._flush_soon()

    def free(self, value_id: str) -> None:
        self._to_free[value_id] = False
        self._flush_soon()

    def close(self, linger_ms: int = 0) -> None:
        self._flush()
        self._closed = True
        if self._connection:
            self._connection.close(linger_ms)

    def _connect(self) -> None:
        self._late_dial = None
        if not self._closed:
            self._connection, self.endpoint = self._dial(self._worker, self._on_message, self._on_close)
            self._to_claim, self._to_free = self._owner.ids_on(self._worker.id), dict.fromkeys(self._to_free, False)
            self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self._loop.soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if self._connection is None or self._closed:
            return
        to_claim, self._to_claim = self._to_claim, []
        for ids in _in_pieces(to_claim):
            self._connection.send(m.ClaimValues(self._owner.client_id, ids), self._on_claimed)
        for ids in _in_pieces([value_id for value_id, is_sent in self._to_free.items() if not is_sent]):
            self._to_free.update(dict.fromkeys(ids, True))
            self._connection.send(m.FreeValues(ids), partial(self._on_freed, ids))

    def _on_claimed(self, answer: m.Message | ClusterError) -> None:
        if isinstance(answer, m.MissingValues):
            self._backoff.reset()
            self._owner.on_missing(self._worker.id, answer.ids)

    def _on_freed(self, ids: list[str], answer: m.Message | ClusterError) -> None:
        if isinstance(answer, m.Message):
            self._absent_s = 0.0
            for value_id in filter(self._to_free.get, ids):
                del self._to_free[value_id]

    def _on_message(self, message: m.Message) -> None:
        if isinstance(message, m.MoveValues):
            self._owner.on_move_asked(self._worker)

    def _on_close(self, _: ClusterError) -> None:
        self._connection = None
        if self._owner.ids_on(self._worker.id):
            self._owner.suspect(self._worker.id)
            self._loop.later(self._backoff.next_delay_s(), self._connect)
        else:
            self._absent_s = max(2 * self._absent_s, 1.0)
            self._late_dial = self._loop.later(self._absent_s, self._connect)


def _in_pieces(ids: list[str]) -> list[list[str]]:
    return [ids[start : start + m.VALUES_PER_MESSAGE] for start in range(0, len(ids), m.VALUES_PER_MESSAGE)]
