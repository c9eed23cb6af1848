"""Gymnasium's interface of a vector environment, with the results that its `SyncVectorEnv` would give."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NoReturn

import gymnasium
import numpy as np
from gymnasium import Env, Space
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from remote.options import actor_options as opts
from remote.parallel.vector.batches import ActionSplitter, batcher_for, join_scores
from remote.parallel.vector.env_actors import EnvActors, pickle_each
from remote.parallel.vector.environments import EnvDescription, Infos

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_ObservationMode = str | tuple[Space[Any], Space[Any]]


class VectorEnv(gymnasium.vector.VectorEnv):  # type: ignore[misc]
    """Runs the environments that `env_fns` make on actors, each of which holds some of them.

    By default it takes as many actors as there is room for now, up to one for each environment. `observation_mode` and
    `autoreset_mode` are as for `gymnasium.vector.SyncVectorEnv`. The options are `remote_class`'s, for each actor.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Env[Any, Any]]],
        *,
        actors: int | None = None,
        observation_mode: _ObservationMode = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        **options: Unpack[opts.Options],
    ) -> None:
        self.env_fns = _checked_functions(env_fns)
        self.num_envs = len(self.env_fns)
        self.observation_mode = _checked_observation_mode(observation_mode)
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        if actors is not None and opts.whole_number(actors, "actors") > self.num_envs:
            raise ValueError(f"actors must be at most the number of environments, {self.num_envs}, not {actors}")
        self._why_reset_needed = "the environments have not been reset yet"
        """Empty while the caller has seen the present state of every environment."""
        self._ended = np.zeros(self.num_envs, bool)
        """The environments that the caller must reset, since autoreset is disabled."""
        self._actors = EnvActors(self.num_envs, actors, options)
        self._shares = self._actors.shares
        self.num_actors = len(self._shares)
        try:
            built = self._actors.call("build", [(share.start, self.env_fns[share]) for share in self._shares])
            self._adopt(list(chain.from_iterable(built)))
            self._actors.call_all("configure", self.single_observation_space, self.autoreset_mode)
        except BaseException:
            with contextlib.suppress(Exception):  # The first error says more.
                self.close()
            raise
        self._batcher = batcher_for(self.single_observation_space)
        self._splitter = ActionSplitter(self.action_space, self._shares)

    def _adopt(self, envs: list[EnvDescription]) -> None:
        """Take the spaces and the metadata from the first environment, and check that the others agree."""
        first, mode = envs[0], self.observation_mode
        self.metadata = first.metadata | {"autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode
        self.single_action_space = first.action_space
        self.single_observation_space = single = first.observation_space if isinstance(mode, str) else mode[1]
        for index, env in enumerate(envs):
            own = env.observation_space
            if env.action_space != first.action_space:
                raise RuntimeError(
                    f"environment {index} has the action space {env.action_space}, not {first.action_space}"
                )
            if mode == "same" and own != single:
                raise RuntimeError(
                    f"environment {index} has the observation space {own}, not {single}. "
                    'If only their bounds differ, pass observation_mode="different"'
                )
            if mode != "same" and not is_space_dtype_shape_equiv(own, single):
                raise RuntimeError(
                    f"environment {index} has the observation space {own}, which is not shaped as {single}"
                )
        self.action_space = batch_space(first.action_space, self.num_envs)
        if mode == "same":
            self.observation_space = batch_space(single, self.num_envs)
        elif mode == "different":
            self.observation_space = batch_differing_spaces([env.observation_space for env in envs])
        else:
            self.observation_space = mode[0]

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all environments, or those of `options["reset_mask"]`. Environment `n` gets `seed + n` or `seed[n]`."""
        actors, seeds, mask = self._open_actors(), self._seeds(seed), self._take_mask(options)
        if self._why_reset_needed and not mask.all():
            raise ResetNeeded(f"{self._why_reset_needed}, so reset all of them, without a reset_mask")
        payloads = pickle_each("reset", [(seeds[share], mask[share].tolist(), options) for share in self._shares])
        self._why_reset_needed = "the last reset failed or was interrupted"
        observations, infos = zip(*actors.send("reset", payloads), strict=True)
        results = self._batcher.join(observations), self._merged(infos)
        self._ended[mask] = False
        self._why_reset_needed = ""
        return results

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step all environments, and return their observations, rewards, terminations, truncations and infos."""
        actors, resets_itself = self._open_actors(), self.autoreset_mode is not AutoresetMode.DISABLED
        if self._why_reset_needed:
            raise ResetNeeded(f"{self._why_reset_needed}, so call reset before step")
        if not resets_itself and self._ended.any():
            raise ResetNeeded(
                f"autoreset is disabled, and the environments {np.flatnonzero(self._ended).tolist()} have ended. "
                'Reset them with reset(options={"reset_mask": terminations | truncations})'
            )
        payloads = pickle_each("step", self._splitter.split(actions))
        self._why_reset_needed = "the last step failed or was interrupted"
        observations, scores, infos = zip(*actors.send("step", payloads), strict=True)
        rewards, terminations, truncations = join_scores(scores)
        results = self._batcher.join(observations), rewards, terminations, truncations, self._merged(infos)
        if not resets_itself:
            self._ended = terminations | truncations
        self._why_reset_needed = ""
        return results

    def render(self) -> tuple[Any, ...]:
        """Return each environment's frame."""
        return tuple(chain.from_iterable(self._open_actors().call_all("render")))

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return each environment's attribute or, if that is callable, what calling it gives."""
        return tuple(chain.from_iterable(self._open_actors().call_all("call", name, args, kwargs)))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """The same as `call(name)`."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set each environment's attribute. A list or a tuple has a value for each, and anything else is for all."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"set_attr takes a value for each of {self.num_envs} environments, not {len(values)}")
        self._open_actors().call("set_attr", [(name, values[share]) for share in self._shares])

    @property
    def np_random(self) -> tuple[Any, ...]:
        """A copy of each environment's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:
        """Each environment's seed."""
        return self.get_attr("np_random_seed")

    def close_extras(self, **_: Any) -> None:
        """Close the environments, and return once the actors' resources are free."""
        self.closed = True  # The actors end even if an environment raises.
        self._actors.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        """Gymnasium 1.1 would call `close` here, which must not block. Dropping the handles ends the actors anyway."""

    def __reduce__(self) -> NoReturn:
        raise TypeError("a remote.VectorEnv cannot be copied or sent, since the copy would step the same environments")

    def _open_actors(self) -> EnvActors:
        if self.closed:
            raise ClosedEnvironmentError("this vector environment is closed")
        return self._actors

    def _seeds(self, seed: Any) -> list[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if isinstance(seed, numbers.Integral):
            return [int(seed) + index for index in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise ValueError(f"reset takes one seed, or one for each of {self.num_envs} environments, not {len(seed)}")
        return list(seed)

    def _take_mask(self, options: dict[str, Any] | None) -> Any:
        """Remove the mask from the caller's own dict, as Gymnasium does, since its wrappers look there afterwards."""
        if options is None or "reset_mask" not in options:
            return np.ones(self.num_envs, bool)
        mask = options["reset_mask"]
        if not isinstance(mask, np.ndarray) or mask.dtype != bool:
            raise TypeError(f"reset_mask must be a NumPy array of booleans, not {mask!r}")
        if mask.shape != (self.num_envs,) or not mask.any():
            raise ValueError(f"reset_mask must have {self.num_envs} items, at least one of them true, not {mask!r}")
        return options.pop("reset_mask")

    def _merged(self, parts: Iterable[Infos]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for index, info in chain.from_iterable(parts):
            merged = self._add_info(merged, info, index)
        return merged


def _checked_functions(env_fns: Any) -> list[Callable[[], Env[Any, Any]]]:
    listed = list(env_fns) if isinstance(env_fns, Iterable) else None
    if listed is None or not all(map(callable, listed)):
        raise TypeError(
            "remote.VectorEnv takes a list of functions that each make an environment, "
            'such as [lambda: gymnasium.make("CartPole-v1")] * 8'
        )
    if not listed:
        raise ValueError("remote.VectorEnv needs at least one environment")
    return listed


def _checked_observation_mode(mode: Any) -> _ObservationMode:
    is_pair = isinstance(mode, tuple) and len(mode) == 2 and all(isinstance(space, Space) for space in mode)
    if not (is_pair or mode in ("same", "different")):
        raise ValueError(f'observation_mode must be "same", "different", or a batched and a single space, not {mode!r}')
    checked: _ObservationMode = mode
    return checked
