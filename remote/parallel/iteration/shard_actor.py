"""The actor that holds some of a run's shards."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from remote.calls.pickling import definitions, values


class _LocalPickler(values.CopyingPickler):
    """Pickles for a copy within this process, so the script's classes need only be named."""

    def reduce_class(self, cls: type) -> Any:
        return definitions.known, (definitions.token_of(cls),)


class ShardActor:
    """Each run has a subclass, named after the user's class so that listings and errors show that name."""

    shard_class: Any

    def __init__(self) -> None:
        self._shards: dict[int, Any] = {}
        self._part: Any = None

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def receive(self, add: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._part = add(self._part, *arguments)

    def build(self, shard: int) -> None:
        part, self._part = self._part, None  # a shard that moves its part to a GPU leaves no copy behind
        self._shards[shard] = self.shard_class(part)

    def step(self, state: Any, wanted: Collection[int] | None) -> dict[int, Any]:
        """The answers of the wanted shards, or of all.

        Shards that share the process must behave as if they did not: one may change the state, or reuse the memory
        of another's answer. So each but the last gets a copy of the state, and its answer is copied too.
        """
        *others, last = (shard for shard in self._shards if wanted is None or shard in wanted)
        frozen = _frozen(state) if others else b""
        answers = {shard: _copy(self._shards[shard].step(values.load(frozen))) for shard in others}
        answers[last] = self._shards[last].step(state)
        return answers


def _copy(value: Any) -> Any:
    return values.load(_frozen(value))


def _frozen(value: Any) -> bytes:
    return values.dump_whole(value, _LocalPickler)
