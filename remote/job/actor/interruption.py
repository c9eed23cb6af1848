"""Interrupting a running method for `remote.cancel`, by raising an exception in it.

The exception may only be raised while the method's own code runs, or while it waits at a point that xparl has made
safe. Anywhere else it could lose a reply, or hit the next call. So each attempt looks at the thread's stack first, and
the call server repeats the attempt until one succeeds or the call has ended.

On the main thread a signal raises the exception, which also ends a blocking system call. Another thread gets an
asynchronous exception, which Python raises between two bytecodes, and a `time.sleep` that checks for requests. A task
is cancelled, and gets the signal only if it blocks its event loop.
"""

from __future__ import annotations

import ctypes
import itertools
import operator
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from remote.client.threads import waiting
from remote.job.actor.builtin_wrappers import _Builtin

if TYPE_CHECKING:
    import asyncio

_SIGNAL = signal.SIGRTMIN + 8
_SLEEP_STEP_S = 0.1
_LONGEST_SLEEP_S = 1e9
_ATTEMPTS_BEFORE_SIGNAL = 10
"""How many attempts a task gets to reach an `await`, where asyncio code expects to be cancelled."""
_WAITING_PACKAGES = ("remote.client.", "remote.parallel.")
"""The packages whose waits are safe to interrupt, as they must be for Ctrl-C."""
_set_async_exception = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)
_open_requests: list[InterruptRequest] = []


class CallCancelled(KeyboardInterrupt):
    """`remote.cancel` was called. Code that cleans up after Ctrl-C does so after this too."""


class InterruptRequest:
    """A caller's wish to interrupt one call. `running` is that caller's table of running calls."""

    def __init__(self, running: dict[int, CallRunner | None], seq: int) -> None:
        self._running, self._seq = running, seq
        self.claim = threading.Lock()
        """Taken for good by whoever raises the exception, so that it is raised only once."""
        self.attempts = 0
        for earlier in _open_requests:  # A second exception would hit the method while it cleans up.
            if earlier._running is running and earlier._seq == seq:
                earlier.claim.acquire(blocking=False)
        _open_requests.append(self)
        waiting.on_wake = lambda: _raise_if_requested(sys._getframe(1), _WAITING_PACKAGES)

    @property
    def runner(self) -> CallRunner | None:
        """What runs the call, if the call has begun and is still to be interrupted."""
        return None if self.claim.locked() else self._running.get(self._seq)

    def attempt(self) -> bool:
        """Try once, and say whether to try again. Hold the call server's lock, so that no later call starts."""
        if runner := self.runner:
            runner.interrupt(self)
            self.attempts += 1
        if self.claim.locked() or self._seq not in self._running:
            _open_requests.remove(self)
            return False
        return True


class CallRunner:
    """The main thread, as it runs one call after another."""

    protected: tuple[str, ...] = ("remote.",)
    """The packages in whose code nothing may be raised."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def interrupt(self, request: InterruptRequest) -> None:
        if _is_in_method(sys._current_frames().get(self.thread), self.protected):
            signal.pthread_kill(self.thread, _SIGNAL)
        else:
            waiting.wake(self.thread)

    def is_current(self) -> bool:
        return threading.get_ident() == self.thread

    def new_error(self) -> BaseException:
        return CallCancelled("the call was cancelled")


class ThreadRunner(CallRunner):
    """Another thread. Python runs signal handlers only on the main one."""

    def interrupt(self, request: InterruptRequest) -> None:
        frame = sys._current_frames().get(self.thread)
        if not _is_in_method(frame, self.protected):
            waiting.wake(self.thread)
            return
        # The thread may have moved on since its stack was checked. These iterators are lazy, so `any` looks again and
        # raises without running a bytecode, and so without letting the thread run in between.
        frames_now = map(operator.itemgetter(self.thread), iter(sys._current_frames, None))
        threads = itertools.compress([self.thread], map(operator.is_, [frame], frames_now))
        if request.claim.acquire(blocking=False) and not any(map(_set_async_exception, threads, [CallCancelled])):
            request.claim.release()


class TaskRunner(CallRunner):
    """The task of one call, on the main thread's event loop."""

    protected = ("remote.", "asyncio.")

    def __init__(self, task: asyncio.Task[Any]) -> None:
        super().__init__()
        self._task = task
        self.interrupted = False

    def interrupt(self, request: InterruptRequest) -> None:
        if not request.attempts:
            self._task.get_loop().call_soon_threadsafe(self._cancel_task, request)
        elif request.attempts >= _ATTEMPTS_BEFORE_SIGNAL and self._has_the_loop():
            super().interrupt(request)

    def _cancel_task(self, request: InterruptRequest) -> None:
        if request.runner and request.claim.acquire(blocking=False):
            self.interrupted = True
            self._task.cancel()

    def _has_the_loop(self) -> bool:
        import asyncio

        return asyncio.current_task(self._task.get_loop()) is self._task

    def is_current(self) -> bool:
        return super().is_current() and self._has_the_loop()

    def new_error(self) -> BaseException:
        import asyncio

        self.interrupted = True
        return asyncio.CancelledError("the call was cancelled")


def run_method(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the user's method. On a stack, this function's frame marks where the method's own code begins."""
    try:
        return method(*args, **kwargs)
    finally:
        _take_late_exception()


def _take_late_exception() -> None:
    """Do nothing. Python raises a pending asynchronous exception when a function starts, so none gets past this one."""


async def await_method(coroutine: Awaitable[Any]) -> Any:
    """Do for a coroutine what `run_method` does for a function."""
    return await coroutine


def _is_in_method(frame: FrameType | None, protected: tuple[str, ...], allowed: tuple[str, ...] = ()) -> bool:
    """Whether a stack, given by its innermost frame, is inside a method and has no protected code above that."""
    while frame:
        if frame.f_code is run_method.__code__ or frame.f_code is await_method.__code__:
            return True
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith(protected) and not module.startswith(allowed):
            return False
        frame = frame.f_back
    return False


def take_request(frame: FrameType | None, allowed: tuple[str, ...] = ()) -> BaseException | None:
    """Return the exception that this thread must raise in `frame`, if its call is to be interrupted."""
    for request in list(_open_requests):
        runner = request.runner
        is_safe = runner and runner.is_current() and _is_in_method(frame, runner.protected, allowed)
        if runner and is_safe and request.claim.acquire(blocking=False):
            return runner.new_error()
    return None


def _raise_if_requested(frame: FrameType | None, allowed: tuple[str, ...] = ()) -> None:
    if error := take_request(frame, allowed):
        raise error


def handle_signal() -> None:
    signal.signal(_SIGNAL, lambda _, frame: _raise_if_requested(frame))


def make_sleep_interruptible() -> None:
    """Replace `time.sleep`, which nothing can end early on a thread other than the main one."""
    plain_sleep, monotonic = time.sleep, time.monotonic

    def sleep(seconds: Any, /) -> None:
        if isinstance(seconds, int | float) and _SLEEP_STEP_S < seconds < _LONGEST_SLEEP_S:
            deadline = monotonic() + seconds
            while deadline - monotonic() > _SLEEP_STEP_S:
                plain_sleep(_SLEEP_STEP_S)
                _raise_if_requested(sys._getframe(1), (_Builtin.__module__,))
            seconds = max(deadline - monotonic(), 0)
        plain_sleep(seconds)
        if _open_requests:
            _raise_if_requested(sys._getframe(1), (_Builtin.__module__,))

    time.sleep = _Builtin(sleep, plain_sleep)
