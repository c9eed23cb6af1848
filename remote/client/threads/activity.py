"""What this process's threads do, as far as lending needs to know: the calls that run, and the waits for other jobs.

Noting these costs next to nothing. Only while the process has a `watcher` does anybody react to a change.
"""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, Protocol


class Awaited(Protocol):
    """Something that a thread can wait on, such as an actor's calls or a pool's."""

    def awaited_jobs(self) -> list[str]:
        """Return the jobs that must go on for its work to be done, or none if it has no work. Any thread may ask."""


class ActivityWatcher(Protocol):
    def pause(self) -> None:
        """A thread has begun to wait, or has ended a call."""

    def resume(self, blocks: bool = True, gives_way: bool = False) -> None:
        """A thread is about to run the user's code. With `gives_way`, jobs that wait for its CPUs may go first."""


Wait = tuple[Collection[Awaited], float, int, Any]
"""What is waited on, the wait's deadline, its thread, and its event loop if it is an `await`."""

waits: dict[int, Wait] = {}
"""The waits that are under way, by their `id` or, for `wait_until`, by their thread."""
calls: list[None] = []
"""In an actor, one entry for each call that runs."""
listened: weakref.WeakKeyDictionary[Awaited, None] = weakref.WeakKeyDictionary()
"""What has had a callback put on one of its futures. The program may wait for that callback in any way it likes."""
_dependencies: weakref.WeakKeyDictionary[Awaited, weakref.WeakKeyDictionary[Awaited, None]] = (
    weakref.WeakKeyDictionary()
)
watcher: ActivityWatcher | None = None


def note_dependency(awaited: Awaited, source: Awaited) -> None:
    """Some of the work of `awaited` needs a result from `source` before it can start."""
    if awaited is not source:
        sources = _dependencies.get(awaited) or _dependencies.setdefault(awaited, weakref.WeakKeyDictionary())
        sources[source] = None


def awaited_jobs(waited_on: Collection[Wait], with_listened: bool) -> set[str]:
    found = {awaited for wait in waited_on for awaited in wait[0]}.union(_keys(listened) if with_listened else ())
    for awaited in (order := list(found)):
        new = set(_keys(sources)) - found if (sources := _dependencies.get(awaited)) else set()
        found |= new
        order += new
    return {job for awaited in found for job in awaited.awaited_jobs()}


def _keys(table: weakref.WeakKeyDictionary[Awaited, None]) -> list[Awaited]:
    """Unlike a loop over the table, this is safe while another thread adds to it."""
    return [key for reference in table.keyrefs() if (key := reference()) is not None]


@contextmanager
def blocked(awaited: Collection[Awaited], deadline: float = math.inf, loop: Any = None) -> Iterator[None]:
    """The block waits for other jobs. It is left only once the process has its CPUs, unless it is interrupted."""
    wait, blocks = (awaited, deadline, threading.get_ident(), loop), True
    try:
        waits[id(wait)] = wait
        if watching := watcher:
            watching.pause()
        yield
    except BaseException as error:
        blocks = isinstance(error, Exception)
        raise
    finally:
        waits.pop(id(wait), None)
        resume(blocks)


def resume(blocks: bool = True) -> None:
    if watching := watcher:
        watching.resume(blocks)


def give_way() -> None:
    """A program that polls for a result must let the job run that computes it."""
    if watching := watcher:
        watching.resume(gives_way=True)


def run_callback(callback: Callable[..., object], *args: object) -> None:
    """A future's callback is the user's code, so it runs only once the process has its CPUs."""
    resume()
    try:
        callback(*args)
    finally:
        if watching := watcher:
            watching.pause()


def begin_call() -> None:
    calls.append(None)
    if watching := watcher:
        watching.resume(gives_way=True)


def end_call() -> None:
    calls.pop()
    if watching := watcher:
        watching.pause()


def _after_fork() -> None:
    global watcher
    watcher = None
    waits.clear()
    listened.clear()


os.register_at_fork(after_in_child=_after_fork)
