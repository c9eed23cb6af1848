"""Wait on many futures at once: `gather`, `wait` and `as_completed`."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from operator import attrgetter
from typing import Any, Literal, TypeVar, overload

from remote.client.futures import FutureObject, listen
from remote.client.output import progress_bar
from remote.client.threads.waiting import deadline_after, wait_until
from remote.exceptions import FutureObjectEmpty
from remote.resources import parse_duration

T = TypeVar("T")


def _checked(futures: Iterable[FutureObject[T]]) -> list[FutureObject[T]]:
    if isinstance(futures, FutureObject):
        raise TypeError("expected a list of futures, and got one future. Call its get(), or put it in a list")
    listed = list(futures)
    for future in listed:
        if not isinstance(future, FutureObject):
            raise TypeError(
                f"expected futures, and got {type(future).__name__}. "
                "Methods return futures with wait=False, or through remote.call(actor.method, ...)"
            )
    return listed


def _seconds(timeout: float | str | None) -> float | None:
    return parse_duration(timeout, "timeout") if isinstance(timeout, str) else timeout


def _split(futures: Iterable[FutureObject[T]]) -> tuple[list[FutureObject[T]], list[FutureObject[T]]]:
    """Return the futures that are done, and the others."""
    done: list[FutureObject[T]] = []
    pending: list[FutureObject[T]] = []
    for future in futures:
        (pending if future._outcome is None else done).append(future)
    return done, pending


def _completions(futures: list[FutureObject[T]], deadline: float) -> Generator[FutureObject[T], None, None]:
    """Yield each distinct future in the order of finishing, and stop early at the deadline."""
    finished: deque[FutureObject[T]] = deque()
    note = finished.append
    early, late = _split(dict.fromkeys(futures))
    for future in late:
        listen(future, note)
    call_queues, left = {future._queue for future in late}, len(late)
    try:
        yield from sorted(early, key=attrgetter("_order"))
        while left:
            if not finished:
                for call_queue in call_queues:
                    if call_queue.pending and deadline == math.inf:
                        call_queue.refuse_deadlock()
                if not wait_until(call_queues, finished.__len__, deadline):
                    return
            left -= 1
            yield finished.popleft()
    finally:
        for future in late if left else ():
            try:
                future._listeners.remove(note)
            except ValueError:
                pass


def _timed_out(futures: list[FutureObject[T]], timeout: float | str | None) -> FutureObjectEmpty:
    left = sum(future._outcome is None for future in futures)
    return FutureObjectEmpty(f"{left} of {len(futures)} calls had no result after {_seconds(timeout):g} s")


def as_completed(futures: Iterable[FutureObject[T]], timeout: float | str | None = None) -> Iterator[FutureObject[T]]:
    """The futures as they finish. Raises `FutureObjectEmpty` if `timeout` seconds pass before the last has."""
    distinct, deadline = list(dict.fromkeys(_checked(futures))), deadline_after(_seconds(timeout))

    def generate() -> Iterator[FutureObject[T]]:
        left = len(distinct)
        for future in _completions(distinct, deadline):
            left -= 1
            yield future
        if left:
            raise _timed_out(distinct, timeout)

    return generate()


def wait(
    futures: Iterable[FutureObject[T]], n: int = 1, timeout: float | str | None = None
) -> tuple[list[FutureObject[T]], list[FutureObject[T]]]:
    """Wait until `n` are done, or for `timeout` seconds. Gives all that are done, and the rest, in the given order."""
    listed = _checked(futures)
    if n < 0:
        raise ValueError(f"n must be zero or more, not {n}")
    with closing(_completions(listed, deadline_after(_seconds(timeout)))) as completions:
        for _ in zip(range(n), completions, strict=False):
            pass
    return _split(listed)


@overload
def gather(
    futures: Iterable[FutureObject[T]],
    timeout: float | str | None = None,
    progress: bool = False,
    return_exceptions: Literal[False] = False,
) -> list[T]: ...
@overload
def gather(
    futures: Iterable[FutureObject[T]],
    timeout: float | str | None = None,
    progress: bool = False,
    *,
    return_exceptions: bool,
) -> list[T | Exception]: ...
def gather(
    futures: Iterable[FutureObject[Any]],
    timeout: float | str | None = None,
    progress: bool = False,
    return_exceptions: bool = False,
) -> list[Any]:
    """The results, in order. Unless `return_exceptions`, it raises the first error as soon as there is one."""
    listed = _checked(futures)
    results = dict.fromkeys(listed)
    left, deadline = len(results), deadline_after(_seconds(timeout))
    with progress_bar(left, progress) as advance, closing(_completions(listed, deadline)) as completions:
        for future in completions:
            try:
                results[future] = future._result()
            except Exception as error:
                if not return_exceptions:
                    raise
                results[future] = error
            left -= 1
            advance()
    if left:
        raise _timed_out(listed, timeout)
    return [results[future] for future in listed]
