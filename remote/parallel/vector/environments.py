"""The actor that holds some of a vector environment's environments, and runs them one after the other."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Env, Space
from gymnasium.vector import AutoresetMode

from remote.parallel.vector.batches import batcher_for, pack_score, unpack_actions

Infos = list[tuple[int, dict[str, Any]]]
"""Infos that are not empty, each with its environment's index. Gymnasium's merging depends on their order."""


class EnvDescription(NamedTuple):
    observation_space: Space[Any]
    action_space: Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None


class Environments:
    """An argument that is a sequence has an item for each environment of this actor."""

    def __init__(self) -> None:
        self._envs: list[Env[Any, Any]] = []
        self._first = 0
        self._running: int | None = None

    def build(self, first: int, env_fns: Sequence[Callable[[], Env[Any, Any]]]) -> list[EnvDescription]:
        """Make the environments. `first` is the index that the first of them has in the whole vector."""
        self._first = first
        descriptions = []
        for _, env_fn in self._each(env_fns):
            self._envs.append(env := env_fn())
            descriptions.append(
                EnvDescription(env.observation_space, env.action_space, dict(env.metadata), env.render_mode)
            )
        return descriptions

    def configure(self, observation_space: Space[Any], mode: AutoresetMode) -> None:
        self._batcher = batcher_for(observation_space)
        self._resets_next_step = mode is AutoresetMode.NEXT_STEP
        self._resets_same_step = mode is AutoresetMode.SAME_STEP
        self._observations: list[Any] = [None] * len(self._envs)
        self._ended = [False] * len(self._envs)

    def reset(self, seeds: Sequence[Any], mask: Sequence[bool], options: dict[str, Any] | None) -> tuple[Any, Infos]:
        infos: Infos = []
        for n, env in self._each(self._envs):
            if mask[n]:
                self._observations[n], info = env.reset(seed=seeds[n], options=options)
                self._ended[n] = False
                if info:
                    infos.append((self._first + n, _snapshot(info)))
        return self._batcher.pack(self._observations), infos

    def step(self, *packed_actions: Any) -> tuple[Any, bytes, Infos]:
        actions, observations, scores = unpack_actions(*packed_actions), self._observations, []
        infos: Infos = []
        for n, env in self._each(self._envs):
            if self._ended[n] and self._resets_next_step:
                observations[n], info = env.reset()
                reward, terminated, truncated = 0.0, False, False
            else:
                observations[n], reward, terminated, truncated, info = env.step(actions[n])
            scores.append(pack_score(reward, terminated, truncated))
            self._ended[n] = ended = bool(terminated or truncated)
            if ended and self._resets_same_step:
                infos.append((self._first + n, {"final_obs": observations[n], "final_info": _snapshot(info)}))
                observations[n], info = env.reset()
            if info:
                infos.append((self._first + n, _snapshot(info)))
        return self._batcher.pack(observations), b"".join(scores), infos

    def render(self) -> list[Any]:
        return [env.render() for _, env in self._each(self._envs)]

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        attributes = (env.get_wrapper_attr(name) for _, env in self._each(self._envs))
        return [attribute(*args, **kwargs) if callable(attribute) else attribute for attribute in attributes]

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        for n, env in self._each(self._envs):
            env.set_wrapper_attr(name, values[n])

    def close(self) -> None:
        """Close every environment once, even if some of them raise."""
        envs, self._envs, self._running = self._envs, [], None
        with contextlib.ExitStack() as stack:
            for env in reversed(envs):
                stack.callback(env.close)

    def __del__(self) -> None:
        self.close()

    def failed_index(self) -> int | None:
        """Return the index of the environment at which the latest call stopped, or None if it got past them all."""
        return None if self._running is None else self._first + self._running

    def _each(self, items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        for n, item in enumerate(items):
            self._running = n
            yield n, item
        self._running = None


def _snapshot(info: Any) -> Any:
    """Copy what Gymnasium copies at once, since an environment may reuse it before the reply is pickled."""
    if isinstance(info, dict):
        return {key: _snapshot(value) for key, value in info.items()}
    return info.copy() if isinstance(info, np.ndarray) else info
