"""Pack the values of an actor's environments into a part, and join the actors' parts into Gymnasium's batches.

Pickling an array costs as much as a simple environment's step. So a part has one buffer for all of its environments,
wherever the space allows that.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from remote.calls.stream import INLINE_BYTES

pack_score = struct.Struct("<d??").pack
"""Packs a *score*: the reward, the termination and the truncation of one environment's step."""
_SCORE = np.dtype([("reward", "<f8"), ("terminated", "?"), ("truncated", "?")])


def join_scores(parts: Sequence[bytes]) -> tuple[Any, Any, Any]:
    scores = np.frombuffer(b"".join(parts), _SCORE)
    return scores["reward"].copy(), scores["terminated"].copy(), scores["truncated"].copy()


class Batcher:
    """Handles a space that has no quicker way, such as text or a graph. Its values travel one by one."""

    def __init__(self, space: Space[Any]) -> None:
        self._space = space

    def pack(self, values: Sequence[Any]) -> Any:
        return values

    def join(self, parts: Sequence[Any]) -> Any:
        values = list(itertools.chain.from_iterable(parts))
        return concatenate(self._space, values, create_empty_array(self._space, len(values)))


class _ArrayBatcher(Batcher):
    def __init__(self, space: Space[Any]) -> None:
        super().__init__(space)
        self._shape, self._dtype = space.shape, space.dtype
        self._bytes_each = math.prod(space.shape) * space.dtype.itemsize

    def pack(self, values: Sequence[Any]) -> Any:
        if len(values) * self._bytes_each >= INLINE_BYTES:
            return self._stack(values)  # A large array travels outside the pickle, which saves copies.
        for value in values:
            if type(value) is not np.ndarray or value.dtype != self._dtype or value.shape != self._shape:
                return self._stack(values).tobytes()
        return b"".join([value.tobytes() for value in values])

    def _stack(self, values: Sequence[Any]) -> Any:
        """This converts or refuses the values as Gymnasium does."""
        return np.stack(values, out=np.empty((len(values), *self._shape), self._dtype))

    def join(self, parts: Sequence[Any]) -> Any:
        return np.frombuffer(bytearray().join(parts), self._dtype).reshape(-1, *self._shape)


class _NestedBatcher(Batcher):
    def __init__(self, space: Space[Any], members: dict[Any, Space[Any]]) -> None:
        super().__init__(space)
        self._members = {key: batcher_for(member) for key, member in members.items()}

    def pack(self, values: Sequence[Any]) -> Any:
        return [member.pack([value[key] for value in values]) for key, member in self._members.items()]

    def join(self, parts: Sequence[Any]) -> Any:
        members = zip(self._members.items(), zip(*parts, strict=True), strict=True)
        batch = {key: member.join(own_parts) for (key, member), own_parts in members}
        return batch if isinstance(self._space, spaces.Dict) else tuple(batch.values())


def batcher_for(space: Space[Any]) -> Batcher:
    """Choose by the function that Gymnasium would use, since a program may register its own for a subclass."""
    function = concatenate.dispatch(type(space))
    if function is concatenate.dispatch(spaces.Box) and 0 not in space.shape:
        return _ArrayBatcher(space)
    if function is concatenate.dispatch(spaces.Dict):
        return _NestedBatcher(space, dict(space.items()))
    if function is concatenate.dispatch(spaces.Tuple):
        return _NestedBatcher(space, dict(enumerate(space)))
    return Batcher(space)


class ActionSplitter:
    """Divides a batch of actions among the actors. Each environment gets what `iterate` would give it."""

    def __init__(self, batched_space: Space[Any], shares: Sequence[slice]) -> None:
        self._space, self._shares = batched_space, shares
        self._takes_rows = iterate.dispatch(type(batched_space)) is iterate.dispatch(spaces.Box)

    def split(self, actions: Any) -> list[tuple[Any, ...]]:
        """Return, for each actor, the arguments of `unpack_actions`."""
        is_array = self._takes_rows and type(actions) is np.ndarray and actions.ndim and actions.dtype.kind in "biuf"
        if not is_array:
            actions = list(iterate(self._space, actions))
        if len(actions) != self._shares[-1].stop:
            raise ValueError(
                f"step takes an action for each of {self._shares[-1].stop} environments, not {len(actions)}"
            )
        if is_array and 0 < actions.nbytes < INLINE_BYTES:
            return [(actions[share].tobytes(), actions.dtype.str, *actions.shape[1:]) for share in self._shares]
        return [(actions[share],) for share in self._shares]


def unpack_actions(actions: Any, dtype: str = "", *shape: int) -> Any:
    return np.frombuffer(bytearray(actions), dtype).reshape(-1, *shape) if dtype else actions
