"""The keepers of one template. One that has cleared its job waits briefly for the next, which then starts sooner.

A keeper serves one user only, and is never given to a job with other GPUs than its template has checked for it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial

from remote.job_protocol import messages as job_messages
from remote.transport.event_loop import EventLoop, Timer

IDLE_S = 1.0
_MOST_IDLE_FOR_ACTORS = 2
"""Each of these holds a forked process. With two, one gets its process ready while the other's actor runs."""
_MOST_IDLE_FOR_COMMANDS = 16

Fork = Callable[[job_messages.Fork, list[int], Callable[[job_messages.Forked], None]], None]


class Keeper:
    """The worker's end of a keeper. Messages can be sent before it is forked, and `pid` is 0 until then."""

    def __init__(self, pool: KeeperPool, user: str, gpus: bytes) -> None:
        self.pool, self.user, self.gpus = pool, user, gpus
        self.sock, self._far_end = job_messages.pair()
        self.pid = 0
        self._on_error: Callable[[str], None] | None = None

    def start(self, on_error: Callable[[str], None]) -> None:
        """Ask for the fork, unless that has been done. An error goes to whoever called this last."""
        is_new, self._on_error = self._on_error is None, on_error
        if is_new:
            self.pool.fork(job_messages.Fork(self.gpus), [self._far_end.fileno()], self._on_forked)

    def _on_forked(self, answer: job_messages.Forked) -> None:
        self._far_end.close()
        self.pid = answer.keeper_pid
        if answer.error and self._on_error:
            self._on_error(answer.error)

    def close(self) -> None:
        """The keeper kills its job, if it has one, and exits."""
        self.sock.close()
        if self._on_error is None:
            self._far_end.close()


class KeeperPool:
    def __init__(self, loop: EventLoop, fork: Fork, for_actors: bool) -> None:
        self._loop, self.fork, self._for_actors = loop, fork, for_actors
        self._room = _MOST_IDLE_FOR_ACTORS if for_actors else _MOST_IDLE_FOR_COMMANDS
        self._idle: dict[Keeper, Timer] = {}

    def take(self, user: str, gpus: bytes) -> Keeper:
        fitting = [keeper for keeper in self._idle if (keeper.user, keeper.gpus) == (user, gpus)]
        if not fitting:
            return Keeper(self, user, gpus)
        self._remove(fitting[0])
        if self._for_actors and len(fitting) == 1:  # Actors come and go, so another is likely to follow this one.
            with contextlib.suppress(OSError):
                self.put(Keeper(self, user, gpus))
        return fitting[0]

    def put(self, keeper: Keeper) -> None:
        """Take over a keeper that has no job."""
        if len(self._idle) >= self._room:
            keeper.close()
            return
        drop = partial(self._drop, keeper)
        self._idle[keeper] = self._loop.later(IDLE_S, drop)
        self._loop.watch(keeper.sock.fileno(), drop)  # An idle keeper says nothing, so this means that it has died.
        if self._for_actors:
            with contextlib.suppress(OSError):  # The keeper then forks when it gets the job.
                job_messages.send(keeper.sock, job_messages.PrepareActor())
        keeper.start(lambda _: drop())

    def _remove(self, keeper: Keeper) -> None:
        self._idle.pop(keeper).cancel()
        self._loop.unwatch(keeper.sock.fileno())

    def _drop(self, keeper: Keeper) -> None:
        if keeper in self._idle:
            self._remove(keeper)
            keeper.close()

    def close(self) -> None:
        """Let the idle keepers go, and each of the others when its job has ended."""
        self._room = 0
        for keeper in list(self._idle):
            self._drop(keeper)
