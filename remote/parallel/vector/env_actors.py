"""The actors of one vector environment: starting them, calling them all at once, and ending them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from remote.calls.pickling.values import Payload
from remote.client import handle as handles
from remote.client.futures import FutureObject, abandon, error_of
from remote.client.gathering import gather, wait
from remote.client.output import notice
from remote.client.payloads import NOTHING, pickle_arguments
from remote.exceptions import ActorDiedError, ClusterError, RemoteDeserializeError, RemoteError
from remote.options import actor_options as opts
from remote.parallel import arguments
from remote.parallel.grants import is_granted
from remote.parallel.pools.dispatcher import capacity
from remote.parallel.pools.work_queue import noted
from remote.parallel.shutdown import end_all
from remote.parallel.vector.environments import Environments

_GRACE_S = 1.0
"""How long closing waits for a call whose result nobody wants any more."""
_WHY_ENDED = "was ended because its vector environment was closed"


def pickle_each(method: str, arguments: Iterable[tuple[Any, ...]]) -> list[Payload]:
    """All is pickled before anything is sent, so that a value that cannot be pickled changes no environment."""
    return [pickle_arguments(method, args, {}) for args in arguments]


class EnvActors:
    def __init__(self, num_envs: int, count: int | None, options: Mapping[str, Any]) -> None:
        """Ask for `count` actors or, without one, for as many as there is room for now."""
        definition = arguments.define_actors("remote.VectorEnv", Environments, options, ())
        if definition.interface.concurrency > 1:
            raise ValueError("remote.VectorEnv runs one call at a time in each actor, so it takes no max_concurrency")
        self._client = definition.client
        self._handles: list[Any] = []
        self._latest: list[FutureObject[Any]] = []
        """Each actor's latest call."""
        wanted = count or min(num_envs, capacity(self._client, opts.resources(definition.options)))
        try:
            while len(self._handles) < wanted:
                self._handles.append(handle := definition.request())
                abandon(handle.__xparl_lease__.driver.construction)  # If it fails, so does the first call.
                if not (count or is_granted(handle.__xparl_lease__)):
                    if len(self._handles) > 1:
                        end_all(self._client, [self._handles.pop().__xparl_lease__.driver], [], _WHY_ENDED)
                    break
        except BaseException:
            self._end(self._handles)
            raise
        count = len(self._handles)
        if count < wanted:
            notice(f"VectorEnv runs its {num_envs} environments on {count} of {wanted} actors, for lack of room")
        bounds = [num_envs * number // count for number in range(count + 1)]
        self.shares = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        """The indices of each actor's environments."""

    def call(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Call the method of each actor with its own arguments."""
        return self.send(method, pickle_each(method, arguments))

    def send(self, method: str, payloads: list[Payload]) -> list[Any]:
        """Return the actors' results. The first error is raised as soon as it occurs."""
        self._latest = futures = []
        try:
            for handle, payload in zip(self._handles, payloads, strict=True):
                futures.append(handles.submit(handle, method, payload))
            return gather(futures)
        except BaseException as error:
            for future in futures:
                abandon(future)
            raise self._with_index(error) from error.__cause__

    def call_all(self, method: str, *args: Any) -> list[Any]:
        return self.call(method, [args] * len(self._handles))

    def close(self) -> None:
        """Close the environments, and return once the actors' resources are free. A busy actor is killed."""
        killed = self._handles
        try:
            if not self._client.cluster.closed:
                busy = wait(self._latest, len(self._latest), _GRACE_S)[1]
                stuck = [handle for handle, future in zip(self._handles, self._latest, strict=False) if future in busy]
                self._latest = [
                    handles.submit(handle, "close", NOTHING) for handle in self._handles if handle not in stuck
                ]
                outcomes = gather(self._latest, return_exceptions=True)
                killed = stuck
                for outcome in outcomes:
                    if isinstance(outcome, RemoteError) and not isinstance(outcome, ActorDiedError):
                        raise outcome
        finally:
            self._end(killed)

    def _end(self, killed: list[Any]) -> None:
        stopped = [handle.__xparl_lease__.driver for handle in self._handles if handle not in killed]
        end_all(self._client, [handle.__xparl_lease__.driver for handle in killed], stopped, _WHY_ENDED)

    def _with_index(self, error: BaseException) -> BaseException:
        """Add to an actor's error which environments it is about."""
        for handle, share, future in zip(self._handles, self.shares, self._latest, strict=False):
            if isinstance(error, RemoteError | ClusterError) and (own := error_of(future)) and own.told:
                index = share.start if share.stop - share.start == 1 else None
                if index is None and not isinstance(error, ClusterError | RemoteDeserializeError):
                    with contextlib.suppress(RemoteError, ClusterError):
                        index = handles.submit(handle, "failed_index", NOTHING).get()
                if index is None:
                    return noted(
                        error, f"\nThe error is from the actor of environments {share.start} to {share.stop - 1}."
                    )
                return noted(error, f"\nThe error is from environment {index}.")
        return error
