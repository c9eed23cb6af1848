"""Manage the actors of one run of `iterate`: which holds which shards, and rebuilding those that are lost.

A run takes the actors for which there are resources now, and waits for resources only while it has no actor. So it
never waits for what it holds itself, and two runs never wait for each other.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from remote.calls.pickling.values import Payload, size_of
from remote.client import handle as handles
from remote.client.actor_definition import ActorDefinition
from remote.client.broadcasting import submit_to_all
from remote.client.futures import FutureObject, abandon
from remote.client.gathering import as_completed, wait
from remote.client.output import notice
from remote.client.payloads import pickle_arguments
from remote.exceptions import ActorDiedError, ClusterError
from remote.options import actor_options as opts
from remote.parallel.grants import is_granted
from remote.parallel.iteration.shard_actor import ShardActor
from remote.parallel.iteration.shards import PIECE_BYTES, Piece
from remote.parallel.shutdown import end_all
from remote.protocol.retries import Policy

_RESTARTS = 3
_UNDER_WAY_BYTES = 4 * PIECE_BYTES


class _ActorRecord:
    def __init__(self, handle: Any) -> None:
        self.handle, self.lease = handle, handles.lease_of(handle)
        self.shards: list[int] = []
        self.loss: Exception | None = None


class Coordinator:
    """A context manager. However its block ends, the actors have ended by then."""

    parts: Callable[[int], Iterator[Piece]]
    """Gives a shard's part. It is set before the first step."""

    def __init__(self, shard_class: type, options: opts.Checked, shards: int) -> None:
        self._class = type(shard_class.__name__, (ShardActor,), {"shard_class": staticmethod(shard_class)})
        self._policy = Policy(options.get("max_restarts", _RESTARTS))
        self._options = options | {"wait": False, "max_restarts": 0, "max_concurrency": 1}
        self._count = shards
        self._unplaced = list(range(shards))
        self._members: list[_ActorRecord] = []

    def __enter__(self) -> Coordinator:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _end_actors(self._members, force=kind is not None)

    def run(self, function: Callable[..., Any], calls: list[tuple[Any, ...]]) -> list[Any]:
        """`function(*arguments)` for each of the calls, spread over the actors."""
        results: dict[int, Any] = {}
        for _ in self._attempts():
            left = (number for number in range(len(calls)) if number not in results)
            futures = {
                member.handle.run(function, *calls[number]): (member, number)
                for number, member in zip(left, itertools.cycle(self._members))
            }
            for future in _finishing(list(futures)):
                member, number = futures[future]
                if _succeeded(member, future):
                    results[number] = future.get()
        return [results[number] for number in range(len(calls))]

    def step(self, state: Any) -> list[Any]:
        """Every shard's answer, in order. Only the shards that are lost before they answer are asked again."""
        answers: dict[int, Any] = {}
        for _ in self._attempts():
            if self._unplaced:
                self._load()
            wanted = set(range(self._count)) - set(answers) if answers else None
            asked = [member for member in self._members if wanted is None or wanted.intersection(member.shards)]
            payload = pickle_arguments("step", (state, wanted), {})
            asked = [member for member in asked if not member.loss]
            futures = submit_to_all([member.handle for member in asked], "step", payload)
            members = dict(zip(futures, asked, strict=True))
            for future in _finishing(futures):
                if _succeeded(members[future], future):
                    answers |= future.get()
        return [answers[shard] for shard in range(self._count)]

    # Actors

    def _attempts(self) -> Iterator[None]:
        """Yields again, with the lost actors replaced, until an attempt has lost none."""
        for attempt in itertools.count():
            if self._unplaced:
                self._add_actors()
            yield
            lost = [member for member in self._members if member.loss]
            if not lost:
                return
            loss, shards = lost[0].loss, sorted(shard for member in lost for shard in member.shards)
            assert loss
            if self._policy.decide("crashed", retries_used=attempt) == "stop":
                text = f"iterate lost {_named(shards)}, and gives up, as max_restarts is {attempt} for a round: {loss}"
                raise type(loss)(text) from None
            notice(f"iterate lost {_named(shards)}, and rebuilds: {loss}")
            _end_actors(lost, force=True)  # this waits, so that their resources can be had again
            self._members = [member for member in self._members if not member.loss]
            self._unplaced += shards

    def _add_actors(self) -> None:
        """Add an actor for each shard that has none, as far as there is room."""
        while sum(not member.shards for member in self._members) < len(self._unplaced):
            member = _ActorRecord(ActorDefinition(self._class, self._options, (), {}).request())
            self._members.append(member)
            construction = member.lease.driver.construction
            assert construction
            abandon(construction)  # if the constructor fails, so does the first call
            if is_granted(member.lease):
                continue
            if len(self._members) > 1:
                _end_actors([self._members.pop()], force=True)
                return
            if not _succeeded(member, construction):
                return

    # Shards

    def _load(self) -> None:
        """Build the shards that have no actor, side by side. Few pieces are sent at once, since each may be a copy."""
        given: dict[_ActorRecord, list[int]] = {}
        for shard in self._unplaced:
            member = min(self._members, key=lambda member: len(member.shards))
            member.shards.append(shard)
            given.setdefault(member, []).append(shard)
        self._unplaced = []
        if any(len(member.shards) > 1 for member in given):
            room = "1 actor" if len(self._members) == 1 else f"{len(self._members)} actors"
            notice(f"iterate found room for {room}, so its {self._count} shards take turns")
        ready = deque((member, self._calls(shards)) for member, shards in given.items())
        under_way: dict[FutureObject[Any], tuple[_ActorRecord, Iterator[tuple[str, Payload]], int]] = {}
        try:
            while ready or under_way:
                while ready and sum(size for _, _, size in under_way.values()) < _UNDER_WAY_BYTES:
                    member, calls = ready.popleft()
                    for method, payload in itertools.islice(calls, 1):
                        size = size_of(payload)
                        under_way[handles.submit(member.handle, method, payload)] = member, calls, size
                        del payload
                for future in wait(under_way)[0]:
                    member, calls, _ = under_way.pop(future)
                    if _succeeded(member, future):
                        ready.append((member, calls))
        finally:
            for future in under_way:
                abandon(future)

    def _calls(self, shards: list[int]) -> Iterator[tuple[str, Payload]]:
        for shard in shards:
            for piece in self.parts(shard):
                yield "receive", pickle_arguments(self._class.__name__, tuple(piece), {})
            yield "build", pickle_arguments("build", (shard,), {})


def _end_actors(members: list[_ActorRecord], force: bool) -> None:
    if members:
        drivers = [member.lease.driver for member in members]
        killed, stopped = (drivers, []) if force else ([], drivers)
        end_all(members[0].lease.client, killed, stopped, "was no longer needed by iterate")


def _finishing(futures: list[FutureObject[Any]]) -> Iterator[FutureObject[Any]]:
    for future in futures:
        abandon(future)  # only the first error is raised, and the others need not be printed
    return as_completed(futures)


def _succeeded(member: _ActorRecord, future: FutureObject[Any]) -> bool:
    """Say whether the call succeeded. A dead or unreachable actor is noted as lost, and any other error is raised."""
    try:
        future.get()
    except (ActorDiedError, ClusterError) as error:
        if member.lease.client.error:
            raise
        member.loss = member.loss or error
        return False
    return True


def _named(shards: list[int]) -> str:
    if not shards:
        return "an actor"
    listed = ", ".join(map(str, shards[:8])) + (", ..." if len(shards) > 8 else "")
    return f"shard {listed}" if len(shards) == 1 else f"shards {listed}"
