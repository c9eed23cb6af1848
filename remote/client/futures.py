"""Futures, which hold the outcome of one call: its result or its error."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import math
import traceback
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, InvalidStateError
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar

from remote.calls import stream as s
from remote.calls.pickling import errors, values
from remote.calls.stream import CallRecord
from remote.client.output import notice
from remote.client.standard_waiters import StandardWaiters
from remote.client.threads import activity
from remote.client.threads.io_thread import Pollable
from remote.client.threads.waiting import deadline_after, refuse_after_fork, wait_until
from remote.client.values.reading import ValueNotReady
from remote.exceptions import FutureObjectEmpty, RemoteDeserializeError, ValueLostError
from remote.resources import parse_duration
from remote.shipping.state.pickling import Needs

T = TypeVar("T")
_settlements = itertools.count()
latest_unusual = [-1]
"""Changes whenever a future is settled with anything but a pickled result, such as an error."""
_FETCH_S = 0.25
"""How long a thread waits for a shared value on behalf of an `await`, which may be cancelled meanwhile."""

CALL_TASK = "xparl-call"
"""The name of the task in which an actor runs a call, as against one that the actor started itself."""
ONLY_AS_ARGUMENT = "a future can be sent only as an argument of a call, and the code that you call then gets its result"
END = object()
"""The result of a step past the end of a remote iterator."""
CALLABLE = object()
"""The result of reading an attribute that stays in the actor, to be called there."""
KEPT, AWAITABLE = object(), object()
"""The results of a step of an attribute expression whose value the actor keeps, for the next step or for `await`."""
SELF = object()
"""The result of an operator that returned the actor's own object, for which the handle stands."""
_MARKS = {s.END: END, s.KEPT: KEPT, s.AWAITABLE: AWAITABLE, s.SELF: SELF}


class ErrorFactory:
    """Why one call, or many, failed. Each reader gets an exception of its own, with its own traceback."""

    __slots__ = ("make", "told")

    def __init__(self, make: Callable[[], BaseException]) -> None:
        self.make, self.told = make, False

    def tell(self) -> BaseException:
        """Make the exception for a caller, so that the error is not printed as unread."""
        self.told = True
        return self.make()

    @classmethod
    def of_reply(cls, record: CallRecord) -> ErrorFactory:
        return cls(lambda: errors.load(record.body))

    @classmethod
    def of_loading(cls, title: str, error: Exception) -> ErrorFactory:
        text = f"the result from {title} could not be loaded in the caller: {errors.summary(error)}"
        cause = error.with_traceback(None)
        return cls(lambda: RemoteDeserializeError.caused_by(text, cause))

    @classmethod
    def saying(cls, kind: type[BaseException], text: str) -> ErrorFactory:
        return cls(lambda: kind(text))


class UnreadError:
    """A failed future's outcome. If it is dropped before anybody has been told of the error, the error is printed."""

    __slots__ = ("error", "quiet")

    def __init__(self, error: ErrorFactory) -> None:
        self.error, self.quiet = error, False

    def __del__(self) -> None:
        if not (self.quiet or self.error.told):
            self.error.told = True
            try:
                notice(f"the result of a failed call was never read: {errors.summary(self.error.make())}")
            except Exception:  # the interpreter is shutting down
                pass


class CallSource(Pollable, Protocol):
    """What a future needs of the `CallQueue` that made it."""

    title: str

    def wait_reason(self) -> str: ...
    def ask_to_cancel(self, future: FutureObject[Any], interrupt: bool) -> FutureObject[Any] | None: ...
    def mark_cancelled(self, future: FutureObject[Any]) -> bool: ...
    def is_under_way(self, future: FutureObject[Any]) -> bool: ...
    def refuse_deadlock(self) -> None: ...
    def ask_to_store(self, future: FutureObject[Any]) -> None: ...
    def result_needs(self) -> Needs: ...


@dataclass(eq=False, slots=True)
class _Callback:
    """A listener that hands a done-callback to the thread that is to run it."""

    callback: Callable[..., object]
    schedule: Callable[..., object]

    def __call__(self, future: object) -> None:
        self.schedule(activity.run_callback, self.callback, future)


class FutureObject(Future[T]):
    """The result of a call that was not waited for. It may be used from any thread, and awaited.

    It is a `concurrent.futures.Future`, but shares none of that class's state, which takes longer to build than a call
    takes to send.
    """

    __slots__ = ("_made_at_ns", "_order", "_outcome", "_pins", "_queue", "_reply", "_seq", "_size")
    _listeners: list[Callable[[FutureObject[T]], object]] = []
    """This list stays empty. `listen` gives a future its own, since most need none, and lists slow the collector."""
    _keeps_reply = False
    """Whether the reply stays as it is when it is read, so that it can still be an input of other calls."""

    def __init__(self, queue: CallSource, seq: int) -> None:
        self._queue, self._seq = queue, seq
        self._size = 0
        self._made_at_ns: int
        self._order: int
        """Counts up as futures are settled, so that `as_completed` knows which came first."""
        self._pins: object
        """Shared memory among the arguments, which must last until the actor has opened it."""
        self._reply: CallRecord
        self._outcome: CallRecord | UnreadError | tuple[T] | None = None
        """A reply is loaded by the first reader, on the reader's thread, and then held as a 1-tuple."""

    def get(self, block: bool = True, timeout: float | str | None = None) -> T:
        """The call's result or error, as often as asked. Raises `FutureObjectEmpty` if it is not there in time."""
        if block is not True and (isinstance(block, float) or block not in (0, 1, None)):
            raise TypeError(f"the first argument of get is `block`; to limit the wait, write get(timeout={block!r})")
        if self._outcome is None or timeout is not None or not block:
            self._wait(timeout if block else 0, FutureObjectEmpty)
        return self._read()

    def result(self, timeout: float | str | None = None) -> T:
        """Like `get`, but raises `concurrent.futures.TimeoutError` if the outcome is not there in time."""
        if self._outcome is None or timeout is not None:
            self._wait(timeout, concurrent.futures.TimeoutError)
        return self._read()

    def exception(self, timeout: float | str | None = None) -> BaseException | None:
        """Wait as `result` does, and return the call's error, or None if it has none."""
        if self._outcome is None or timeout is not None:
            self._wait(timeout, concurrent.futures.TimeoutError)
        outcome = self._outcome
        if type(outcome) is CallRecord:
            self._outcome = outcome = self._load(outcome)
        return outcome.error.tell() if type(outcome) is UnreadError else None

    def get_nowait(self) -> T:
        """`get(block=False)`."""
        return self.get(block=False)

    def done(self) -> bool:
        """Whether the call has returned, failed or been cancelled."""
        return self._outcome is not None or wait_until((self._queue,), self._is_settled, 0)

    def empty(self) -> bool:
        """The opposite of `done`."""
        return not self.done()

    def cancel(self) -> bool:
        """Drop the call if it has not started, and say whether it was dropped. `remote.cancel` also interrupts."""
        answer = self._queue.ask_to_cancel(self, interrupt=False) if self._outcome is None else None
        if answer is not None:
            wait_until((self._queue,), lambda: answer._is_settled() or self._is_settled(), lends=False)
        return self.cancelled()

    def cancelled(self) -> bool:
        """Whether the call was dropped or interrupted."""
        outcome = self._outcome
        return type(outcome) is CallRecord and outcome.kind == s.CANCELLED

    def running(self) -> bool:
        """Whether the call has been sent, and waits behind none of this program's. It may wait behind another's."""
        return not self.done() and self._queue.is_under_way(self)

    def add_done_callback(self, fn: Callable[[FutureObject[T]], object]) -> None:
        """Call `fn(future)` once it is done: on a background thread, or here and now if it is done already."""
        if self._outcome is not None:
            try:
                fn(self)
            except Exception:  # as for a later callback, so that the outcome does not depend on the timing
                notice(f"a callback raised:\n{traceback.format_exc()}")
        elif getattr(fn, "__module__", None) == "asyncio.tasks":
            import asyncio

            # `asyncio.wait` takes this future for one of its own, so its callback is safe only on its event loop.
            self._add_callback(_Callback(fn, partial(_call_on_loop, asyncio.get_running_loop())))
        else:
            self._add_callback(_Callback(fn, self._queue.io_thread.callbacks.add))

    def _add_callback(self, callback: _Callback) -> None:
        activity.listened[self._queue] = None
        self._watch(callback)

    def remove_done_callback(self, fn: Callable[[FutureObject[T]], object]) -> int:
        """Take back a callback that is not yet due, and return how many times it was there, as asyncio's futures do."""
        found = [each for each in list(self._listeners) if isinstance(each, _Callback) and each.callback == fn]
        for listener in found:
            with contextlib.suppress(ValueError):  # another thread has just settled the future
                self._listeners.remove(listener)
        return len(found)

    def _refuse_outcome(self, *_: object, **__: object) -> NoReturn:
        raise InvalidStateError("only the actor decides the outcome of its call")

    set_result = set_exception = set_running_or_notify_cancel = _refuse_outcome

    def __await__(self) -> Generator[Any, None, T]:
        if self._outcome is None:
            import asyncio

            loop = asyncio.get_running_loop()
            if (task := asyncio.current_task()) and task.get_name() == CALL_TASK:
                self._queue.refuse_deadlock()
            settled = asyncio.Event()
            self._watch(lambda _: _call_on_loop(loop, settled.set))
            with activity.blocked((self._queue,), loop=loop):
                yield from settled.wait().__await__()
        while is_stored(self):  # Fetching a value can take long, and computing it again much longer.
            import asyncio

            with contextlib.suppress(ValueNotReady):
                yield from asyncio.to_thread(self._fetch, deadline_after(_FETCH_S)).__await__()
        return self._read()

    def __reduce__(self) -> NoReturn:
        raise TypeError(ONLY_AS_ARGUMENT)

    def __repr__(self) -> str:
        return f"<FutureObject of {self._queue.title}: {'pending' if self._outcome is None else 'done'}>"

    # The standard library reads the next four members.

    @property
    def _condition(self) -> StandardWaiters:  # type: ignore[override]
        waiters: StandardWaiters | None = vars(self).get("_standard_waiters")
        if waiters is None:
            new = StandardWaiters(self._queue)
            waiters = vars(self).setdefault("_standard_waiters", new)
            if waiters is new:  # of several threads that get here, only one may listen
                self._watch(_notify_standard_waiters)
        return waiters

    @property
    def _state(self) -> str:  # type: ignore[override]
        return self._condition.state

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        return self._condition.waiters

    def _get_snapshot(self) -> tuple[bool, bool, T | None, BaseException | None]:
        """Return whether the future is done, whether it is cancelled, its result and its error."""
        if self._outcome is None:
            return False, False, None, None
        if self.cancelled():
            return True, True, None, None
        error = self.exception()
        return True, False, self._read() if error is None else None, error

    def _wait(self, timeout: float | str | None, timeout_error: type[Exception]) -> None:
        if isinstance(timeout, str):
            timeout = parse_duration(timeout, "timeout")
        deadline = deadline_after(timeout)
        if deadline == math.inf and self._outcome is None:
            self._queue.refuse_deadlock()
        if self._outcome is None and not wait_until((self._queue,), self._is_settled, deadline):
            reason = self._queue.wait_reason()
        else:
            try:
                return self._fetch(deadline)
            except ValueNotReady as error:
                reason = str(error)
        waited = f" after {timeout:g} s" if timeout else ""
        text = f"the call to {self._queue.title} has no result yet{waited}"
        raise timeout_error(f"{text}: {reason}" if reason else text)

    def _fetch(self, deadline: float) -> None:
        """Load the result if it is a shared value. Raises `ValueNotReady` if that cannot be had by the deadline."""
        outcome = self._outcome
        if type(outcome) is CallRecord and outcome.kind == s.STORED:
            self._outcome = self._load(outcome, deadline)

    def _watch(self, listener: Callable[[FutureObject[T]], object]) -> None:
        """Listen for a thread that will not read the connection itself, so that the I/O thread must."""
        listen(self, listener)
        if self._outcome is None:
            refuse_after_fork(self._queue)
            self._queue.io_thread.adopt_now(self._queue)

    def _when_settled(self, callback: Callable[[FutureObject[T]], object]) -> None:
        """Like `_watch`, but call back outside the call queue's lock, so that the callback may use other queues."""
        self._watch(partial(self._queue.io_thread.loop.post, callback))

    def _kept_reply(self) -> CallRecord | None:
        outcome = self._outcome  # read first, since a reader sets `_reply` before it replaces this
        if type(outcome) is CallRecord and outcome.kind in (s.VALUE, s.STORED):
            return outcome
        return getattr(self, "_reply", None)

    def _is_settled(self) -> bool:
        return self._outcome is not None

    def _settle(self, outcome: CallRecord | UnreadError | tuple[T]) -> None:
        self._order = next(_settlements)
        self._outcome = outcome
        if type(outcome) is not CallRecord or outcome.kind != s.VALUE:
            latest_unusual[0] = self._order
        if self._listeners:
            self._call_listeners()

    def _call_listeners(self) -> None:
        while self._listeners:
            try:
                listener = self._listeners.pop(0)
            except IndexError:  # another thread has taken the last one
                return
            listener(self)

    def _read(self) -> T:
        outcome = self._outcome
        if type(outcome) is CallRecord:
            self._outcome = outcome = self._load(outcome)
        if type(outcome) is tuple:
            return outcome[0]
        assert isinstance(outcome, UnreadError)
        raise outcome.error.tell()

    def _load(self, record: CallRecord, deadline: float = math.inf) -> tuple[Any] | UnreadError:
        if record.kind == s.VALUE:
            if not self._keeps_reply:
                return self._unpickle(record.body, record.buffers)
            self._reply = record
            return self._unpickle(record.body, record.buffers and list(map(bytearray, record.buffers)))
        if record.kind == s.STORED:  # `buffers` is a `SharedValue`. A `ClusterError` from it may pass, and is not kept.
            self._reply = record
            try:
                return self._unpickle(*record.buffers.read(deadline, self._queue))
            except ValueLostError as error:
                return UnreadError(ErrorFactory.saying(ValueLostError, str(error)))
        if record.kind == s.CANCELLED:
            raise CancelledError(f"the call to {self._queue.title} was cancelled")
        return (_MARKS.get(record.kind, CALLABLE),)

    def _unpickle(self, body: bytes, buffers: Any) -> tuple[Any] | UnreadError:
        try:
            return (values.load(body, buffers) if buffers else values.load_in_band(body),)
        except Exception as error:
            return UnreadError(ErrorFactory.of_loading(self._queue.title, error))


def _call_on_loop(loop: Any, callback: Callable[..., object], *args: object) -> None:
    with contextlib.suppress(RuntimeError):  # the loop is closed
        loop.call_soon_threadsafe(callback, *args)


def _notify_standard_waiters(future: FutureObject[Any]) -> None:
    if future.cancelled():
        future._condition.finish(future, "add_cancelled")
    else:
        future._condition.finish(future, "add_exception" if error_of(future) else "add_result")


# The package's own operations on futures. They are functions so that users do not take them for public methods.


def is_settled(future: FutureObject[Any]) -> bool:
    """Like `done`, but without reading the connection."""
    return future._outcome is not None


def is_stored(future: FutureObject[Any]) -> bool:
    """Whether the result is a shared value that has not been read."""
    return type(future._outcome) is CallRecord and future._outcome.kind == s.STORED


def reply_of(future: FutureObject[Any]) -> CallRecord | None:
    """Return the actor's reply, if the call has one that is no error and that nobody has loaded."""
    return future._outcome if type(future._outcome) is CallRecord else None


def error_of(future: FutureObject[Any]) -> ErrorFactory | None:
    return future._outcome.error if type(future._outcome) is UnreadError else None


def first_error(futures: Iterable[FutureObject[Any]]) -> ErrorFactory | None:
    """Return the error of the call that failed first."""
    failed = list(filter(error_of, futures))
    return error_of(min(failed, key=lambda future: future._order)) if failed else None


def cancel_key(future: FutureObject[Any]) -> str:
    """Return the name that a CANCEL record must have to mean this call."""
    return str(future._seq)


def listen(future: FutureObject[T], listener: Callable[[FutureObject[T]], object]) -> None:
    """Call `listener` once, when the future is settled. It may run under the queue's lock, so it must not block."""
    vars(future).setdefault("_listeners", []).append(listener)
    if future._outcome is not None:
        future._call_listeners()


def abandon(future: FutureObject[Any]) -> None:
    """Note that nobody will read the future, so that its error is not printed."""
    listen(future, _silence)


def _silence(future: FutureObject[Any]) -> None:
    if type(future._outcome) is UnreadError:
        future._outcome.quiet = True
