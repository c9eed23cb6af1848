"""Calls to all of a pool's actors, and the record of the `set_state` calls that a new actor must get first."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

from remote.calls.pickling.values import Payload, captured
from remote.client.broadcasting import submit_to_all
from remote.client.futures import ErrorFactory, FutureObject, error_of, is_settled
from remote.parallel.pools.pool_actor import PoolActor, is_death
from remote.parallel.pools.work_queue import with_note

TRIES = 3
"""How many actors in a row may be lost to a constructor, or to a state, before that is taken for the cause."""


class PoolState(NamedTuple):
    version: int
    method: str
    payload: Payload


class Broadcast:
    """A `set_state`, which is `repeated` on later actors, or a `broadcast`, which is not."""

    def __init__(self, method: str, payload: Payload, repeated: bool) -> None:
        self.method, self.payload, self.repeated = method, captured(payload), repeated
        self.sent: list[tuple[PoolActor, FutureObject[Any]]] = []
        self.tries = 0
        self.answer: SimpleQueue[list[FutureObject[Any]] | ErrorFactory] = SimpleQueue()

    def fail(self, error: ErrorFactory) -> None:
        self.answer.put(error)


class Broadcasts:
    """Sends broadcasts one at a time, in order. Only the dispatcher's thread uses it."""

    def __init__(self) -> None:
        self.waiting: deque[Broadcast] = deque()
        self._states: dict[str, PoolState] = {}
        self._version = 0
        self.unrepeated = ""
        """The method whose effect a new actor would lack, until the next `set_state`."""
        self.loss: ErrorFactory | None = None
        """The error from the death of an actor that had received the `unrepeated` call."""

    def state_after(self, version: int) -> PoolState | None:
        return next((state for state in self._states.values() if state.version > version), None)

    @property
    def under_way(self) -> bool:
        return bool(self.waiting and self.waiting[0].sent)

    @property
    def holds_work(self) -> bool:
        """Whether items must wait, since an item must not overtake a broadcast that was made before it."""
        return bool(self.loss or (self.waiting and not self.waiting[-1].sent))

    @property
    def refusal(self) -> ErrorFactory | None:
        """Why no work can be done, unless a `set_state` is about to mend that."""
        return None if any(broadcast.repeated for broadcast in self.waiting) else self.loss

    def note_death(self, error: ErrorFactory) -> None:
        if self.unrepeated and not self.loss:
            self.loss = with_note(
                error,
                f"\nThe pool cannot go on, since a replacement would lack the effect of {self.unrepeated!r}, which is "
                "never repeated. Call set_state, whose latest call of each method is repeated on new actors.",
            )

    def advance(self, members: list[PoolActor], is_starting: Callable[[PoolActor], bool]) -> bool:
        """Send or conclude the first broadcast, if its time has come, and say whether anything changed."""
        if not self.waiting:
            return False
        first = self.waiting[0]
        if first.sent:
            # read first, since a call may fail meanwhile
            answered = all(is_settled(future) for _, future in first.sent)
            # An actor whose connection broke may be alive without the call. A failed prerequisite has it replaced.
            any_lost = False
            for member, future in first.sent:
                if member.prerequisite is not future and is_death(error_of(future)):
                    member.prerequisite, any_lost = future, True
            return self._conclude(first) if answered else any_lost
        if first.repeated:
            targets = [member for member in members if member.working or not member.prerequisite]
        elif self.loss:
            self.waiting.popleft().fail(self.loss)
            return True
        elif not self.unrepeated and any(map(is_starting, members)):
            return False  # actors that are about to start should not miss the call
        else:
            targets = [member for member in members if member.working]
        if targets:
            futures = submit_to_all([member.handle for member in targets], first.method, first.payload)
            first.sent = [(member, member.watch(future)) for member, future in zip(targets, futures, strict=True)]
            first.tries += 1
            if not first.repeated:
                self.unrepeated = first.method
        return bool(targets)

    def _conclude(self, first: Broadcast) -> bool:
        sent, first.sent = first.sent, []
        futures = [future for _, future in sent]
        if first.repeated:
            survivors = [future for future in futures if not is_death(error_of(future))]
            if not survivors and first.tries < TRIES:
                return True  # the call is sent again, to the dead actors' replacements
            futures = survivors or futures
            if not any(error_of(future) for future in futures):
                self._record(first, [member for member, _ in sent])
            elif not all(error_of(future) for future in futures):
                self.unrepeated = first.method  # some actors took the call, but it may fail on new ones too
        self.waiting.popleft().answer.put(futures)
        return True

    def _record(self, first: Broadcast, members: list[PoolActor]) -> None:
        self._version += 1
        self._states.pop(first.method, None)
        self._states[first.method] = PoolState(self._version, first.method, first.payload)
        self.unrepeated, self.loss = "", None
        for member in members:
            member.version = self._version

    def fail(self, error: ErrorFactory) -> None:
        while self.waiting:
            self.waiting.popleft().fail(error)
