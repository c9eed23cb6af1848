"""Wait on many futures at once: `gather`, `wait` and `as_completed`. They take any `concurrent.futures.Future`."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from operator import attrgetter
from typing import Any, Literal, TypeVar, overload

from remote.calls.stream import VALUE, CallRecord
from remote.client.futures import FutureObject, latest_unusual, listen
from remote.client.output import progress_bar
from remote.client.threads.waiting import deadline_after, own_waker, wait_until
from remote.client.values.reading import ValueNotReady
from remote.exceptions import FutureObjectEmpty
from remote.resources import parse_duration
from remote.transport.event_loop import Waker

T = TypeVar("T")
F = TypeVar("F", bound=Future[Any])


def _checked(futures: Iterable[F]) -> list[F]:
    if isinstance(futures, Future):
        raise TypeError("expected a list of futures, and got one future. Call its result(), or put it in a list")
    listed = list(futures)
    for future in listed:
        if not isinstance(future, Future):
            raise TypeError(
                f"expected futures, and got {type(future).__name__}. "
                "Methods return futures with wait=False, or through remote.call(actor.method, ...)"
            )
    return listed


def _seconds(timeout: float | str | None) -> float | None:
    return parse_duration(timeout, "timeout") if isinstance(timeout, str) else timeout


def _split(futures: Iterable[F]) -> tuple[list[F], list[F]]:
    """Return the futures that are done, and the others."""
    done: list[F] = []
    pending: list[F] = []
    for future in futures:
        is_done = future._outcome is not None if isinstance(future, FutureObject) else future.done()
        (done if is_done else pending).append(future)
    return done, pending


def _listeners_of(future: Future[Any]) -> list[Callable[[Any], object]]:
    """Return the list of listeners that a standard future calls when it is done.

    A standard future cannot take a callback back, so a loop of `wait`s would otherwise pile them up.
    """
    new: list[Callable[[Any], object]] = []
    listeners: list[Callable[[Any], object]] = vars(future).setdefault("_xparl_listeners", new)
    if listeners is new:
        future.add_done_callback(_call_listeners)
    return listeners


def _call_listeners(future: Future[Any]) -> None:
    listeners = _listeners_of(future)
    with suppress(IndexError):  # another thread may take the last listener first
        while listeners:
            listeners.pop()(future)


def _completions(futures: list[F], deadline: float) -> Generator[F, None, None]:
    """Yield each distinct future in the order of finishing, and stop early at the deadline."""
    finished: deque[Any] = deque()
    note = finished.append
    waker: Waker | None = None

    def note_and_wake(future: Future[Any]) -> None:
        note(future)
        if waiting := waker:
            waiting.wake()

    early, late = _split(dict.fromkeys(futures))
    call_queues, left = set(), len(late)
    try:
        for future in late:
            if isinstance(future, FutureObject):
                listen(future, note)
                call_queues.add(future._queue)
            else:
                _listeners_of(future).append(note_and_wake)
                if future.done():
                    _call_listeners(future)
        with suppress(AttributeError):  # a standard future does not know when it finished, so the given order stays
            early = sorted(early, key=attrgetter("_order"))
        yield from early
        while left:
            if not finished:
                for call_queue in call_queues:
                    if call_queue.pending and deadline == math.inf:
                        call_queue.refuse_deadlock()
                waker = own_waker()
                if not wait_until(call_queues, finished.__len__, deadline):
                    return
                waker = None
            left -= 1
            yield finished.popleft()
    finally:
        for future in late if left else ():
            try:
                if isinstance(future, FutureObject):
                    future._listeners.remove(note)
                else:
                    _listeners_of(future).remove(note_and_wake)
            except ValueError:
                pass


def _read_in_order(futures: list[Any]) -> list[Any]:
    """Return the first results. It needs no listeners, but must stop once any call of the program may have failed."""
    seen, call_queues = latest_unusual[0], set()
    for future in futures:
        if type(future) is not FutureObject:
            return []
        if (outcome := future._outcome) is None:
            call_queues.add(future._queue)
        elif type(outcome) is not CallRecord or outcome.kind != VALUE:
            return []
    for call_queue in call_queues:
        if call_queue.pending:
            call_queue.refuse_deadlock()
    results = []
    for future in futures:
        if future._outcome is None:
            wait_until(call_queues, lambda: future._outcome is not None or latest_unusual[0] != seen)  # noqa: B023
        if latest_unusual[0] != seen:
            break
        results.append(future._read())
    return results


def _timed_out(futures: list[F], timeout: float | str | None) -> FutureObjectEmpty:
    left = len(_split(futures)[1])
    return FutureObjectEmpty(f"{left} of {len(futures)} calls had no result after {_seconds(timeout):g} s")


def as_completed(futures: Iterable[F], timeout: float | str | None = None) -> Iterator[F]:
    """The futures as they finish. Raises `FutureObjectEmpty` if `timeout` seconds pass before the last has."""
    distinct, deadline = list(dict.fromkeys(_checked(futures))), deadline_after(_seconds(timeout))

    def generate() -> Iterator[F]:
        left = len(distinct)
        for future in _completions(distinct, deadline):
            left -= 1
            yield future
        if left:
            raise _timed_out(distinct, timeout)

    return generate()


def wait(futures: Iterable[F], n: int = 1, timeout: float | str | None = None) -> tuple[list[F], list[F]]:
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
    futures: Iterable[Future[T]],
    timeout: float | str | None = None,
    progress: bool = False,
    return_exceptions: Literal[False] = False,
) -> list[T]: ...
@overload
def gather(
    futures: Iterable[Future[T]],
    timeout: float | str | None = None,
    progress: bool = False,
    *,
    return_exceptions: bool,
) -> list[T | Exception]: ...
def gather(
    futures: Iterable[Future[Any]],
    timeout: float | str | None = None,
    progress: bool = False,
    return_exceptions: bool = False,
) -> list[Any]:
    """The results, in order. Unless `return_exceptions`, it raises the first error as soon as there is one."""
    listed = _checked(futures)
    first_results = [] if timeout is not None or progress or return_exceptions else _read_in_order(listed)
    if first_results:
        if len(first_results) == len(listed):
            return first_results
        listed = listed[len(first_results) :]
    results = dict.fromkeys(listed)
    left, deadline = len(results), deadline_after(_seconds(timeout))
    with progress_bar(left, progress) as advance, closing(_completions(listed, deadline)) as completions:
        for future in completions:
            try:
                if timeout is not None and isinstance(future, FutureObject):
                    future._fetch(deadline)
                results[future] = future._read() if type(future) is FutureObject else future.result()
            except ValueNotReady as error:
                raise FutureObjectEmpty(f"a call had no result after {_seconds(timeout):g} s: {error}") from None
            except Exception as error:
                if not return_exceptions:
                    raise
                results[future] = error
            left -= 1
            advance()
    if left:
        raise _timed_out(listed, timeout)
    return first_results + [results[future] for future in listed]
