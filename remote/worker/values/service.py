"""Ties the worker's values to its life: their budget, their owners' ends, and handing them over before it leaves."""

from __future__ import annotations

from collections.abc import Callable, Container
from pathlib import Path

from remote.transport.event_loop import EventLoop
from remote.transport.listener import Listener
from remote.transport.sealed_port import SealedPort
from remote.worker.state import WorkerState
from remote.worker.values.job_requests import JobValueRequests
from remote.worker.values.peer_requests import PeerValueRequests
from remote.worker.values.store import ValueStore
from remote.worker.values.streams import ValueStreams

_MEMORY_SHARE = 0.3
_LOOK_S = 0.05
_STALLED_S = 30.0
"""A leaving worker waits for as long as owners move their values, but only this long for the next sign of that."""
_UNCONNECTED_S = 1.0
"""The same, while no owner is connected. One that has just been sent a result is about to connect."""


class ValueService:
    """`on_moved` is called once a leaving worker need no longer wait."""

    def __init__(
        self,
        loop: EventLoop,
        listener: Listener,
        sealed_port: SealedPort,
        state: WorkerState,
        folder: Path,
        budget: int | None,
        on_moved: Callable[[], None],
    ) -> None:
        self._loop, self._state, self._on_moved = loop, state, on_moved
        state.values.budget = budget or int(state.spec.memory * _MEMORY_SHARE)
        self.store = ValueStore(loop, folder, state.values)
        self.jobs = JobValueRequests(loop, self.store, state.spec, lambda: self.peers.why_closed)
        self._streams = ValueStreams(sealed_port)
        self.peers = PeerValueRequests(self.store, listener, self._streams, self.jobs.arrivals)
        self._is_leaving = False

    def follow_state(self) -> None:
        """Call this after each event of the worker's state machine."""
        self.peers.set_closed(self._state.why_closed)
        if self._state.is_leaving and not self._is_leaving:
            self._is_leaving = True
            self._await_move((-1, -1), 0.0)

    def tick(self, elapsed_s: float, running_jobs: Container[str]) -> None:
        self.store.free(self.store.ledger.orphans(elapsed_s, running_jobs, self._state.settings.client_timeout_s))

    def _await_move(self, before: tuple[int, int], stalled_s: float) -> None:
        progress = len(self.store.ledger.entries), self.peers.chunks_read + self._streams.chunks_sent
        stalled_s = stalled_s + _LOOK_S if progress == before else 0.0
        if progress[0] and stalled_s < (_STALLED_S if self.peers.has_connected_owner() else _UNCONNECTED_S):
            self._loop.later(_LOOK_S, lambda: self._await_move(progress, stalled_s))
        else:
            self._loop.soon(self._on_moved)
