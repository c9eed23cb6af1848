"""Interrupting a running method for `remote.cancel`, by raising an exception in it.

The exception may only be raised while the method's own code runs, or while it waits at a point that xparl has made
safe. Anywhere else it could lose a reply, or hit the next call. So each attempt looks at the thread's stack first, and
the call server repeats the attempt until one succeeds or the call has ended.

On the main thread a signal raises the exception, which also ends a blocking system call. Another thread gets an
asynchronous exception, which Python raises between two bytecodes, and a `time.sleep` that checks for requests. A task
is cancelled, and gets the exception only if it blocks its event loop.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import operator
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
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
_MAP_WAIT = "remote.parallel.pools.ordered_map", "_next_arrival"
"""The module and the function in which a map waits for its results. Only an exception ends that wait."""
_NOTED_WAIT = "remote.client.noted_waits.", "wait"
"""This only takes note of a wait of the standard library's, so it counts as the method's own code."""
_FUNCTION_CALLER = "remote.parallel.functions.process."
"""This module only passes a call on to a remote function, so it counts as the function's own code."""
_set_async_exception = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)
_open_requests: list[InterruptRequest] = []
_thread_tasks: dict[int, TaskRunner] = {}
"""For each thread that is in `run_as_task`, the task that is interrupted in its place."""


class CallCancelled(KeyboardInterrupt):
    """`remote.cancel` was called. Code that cleans up after Ctrl-C does so after this too."""


class InterruptRequest:
    """A caller's wish to interrupt one call. `running` is that caller's table of running calls."""

    def __init__(self, running: dict[int, CallRunner | None], seq: int) -> None:
        self._running, self._seq = running, seq
        self.claim = threading.Lock()
        """Taken for good by whoever raises the exception, so that it is raised only once."""
        for earlier in _open_requests:  # A second exception would hit the method while it cleans up.
            if earlier._running is running and earlier._seq == seq:
                earlier.claim.acquire(blocking=False)
        _open_requests.append(self)
        waiting.on_wake = lambda: _raise_if_requested(sys._getframe(1), _WAITING_PACKAGES)

    @property
    def runner(self) -> CallRunner | None:
        """What runs the call, if the call has begun and is still to be interrupted."""
        runner = None if self.claim.locked() else self._running.get(self._seq)
        return runner and _thread_tasks.get(runner.thread, runner)

    def attempt(self) -> bool:
        """Try once, and say whether to try again. Hold the call server's lock, so that no later call starts."""
        if runner := self.runner:
            runner.interrupt(self)
        if self.claim.locked() or self._seq not in self._running:
            _open_requests.remove(self)
            return False
        return True


class CallRunner:
    """A thread, as it runs one call after another."""

    protected: tuple[str, ...] = ("remote.",)
    """The packages in whose code nothing may be raised."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.error_type: type[BaseException] = CallCancelled

    def interrupt(self, request: InterruptRequest) -> None:
        frame = sys._current_frames().get(self.thread)
        if not _is_in_method(frame, self.protected):
            waiting.wake(self.thread)
        elif self.thread == threading.main_thread().ident:  # Python runs signal handlers only on the main thread.
            signal.pthread_kill(self.thread, _SIGNAL)
        else:
            self._raise_asynchronously(request, frame)

    def is_current(self) -> bool:
        return threading.get_ident() == self.thread

    def new_error(self, request: InterruptRequest) -> BaseException:
        return self.error_type("the call was cancelled")

    def _raise_asynchronously(self, request: InterruptRequest, frame: FrameType | None) -> None:
        # The thread may have moved on since its stack was checked. These iterators are lazy, so `any` looks again and
        # raises without running a bytecode, and so without letting the thread run in between.
        frames_now = map(operator.itemgetter(self.thread), iter(sys._current_frames, None))
        threads = itertools.compress([self.thread], map(operator.is_, [frame], frames_now))
        if request.claim.acquire(blocking=False) and not any(map(_set_async_exception, threads, [self.error_type])):
            request.claim.release()


class TaskRunner(CallRunner):
    """The task of one call."""

    protected = ("remote.", "asyncio.")

    def __init__(self, task: asyncio.Task[Any]) -> None:
        import asyncio

        super().__init__()
        self._task, self.error_type = task, asyncio.CancelledError
        self._attempts: dict[InterruptRequest, int] = {}

    @property
    def interrupted(self) -> bool:
        return any(request.claim.locked() for request in list(self._attempts))

    def interrupt(self, request: InterruptRequest) -> None:
        attempts = self._attempts[request] = self._attempts.get(request, 0) + 1
        if attempts == 1:
            with contextlib.suppress(RuntimeError):  # The call has just ended, and its loop with it.
                self._task.get_loop().call_soon_threadsafe(self._cancel_task, request)
        elif attempts > _ATTEMPTS_BEFORE_SIGNAL and self._has_the_loop():
            super().interrupt(request)

    def _cancel_task(self, request: InterruptRequest) -> None:
        if request.runner is self and request.claim.acquire(blocking=False):
            self._task.cancel()

    def _has_the_loop(self) -> bool:
        import asyncio

        return asyncio.current_task(self._task.get_loop()) is self._task

    def is_current(self) -> bool:
        return super().is_current() and self._has_the_loop()

    def new_error(self, request: InterruptRequest) -> BaseException:
        self._attempts.setdefault(request, 0)
        return super().new_error(request)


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


def run_as_task(run: Callable[[Coroutine[Any, Any, Any]], Any], awaitable: Awaitable[Any]) -> Any:
    """Run async code from a thread that has no running event loop. `run` is like `asyncio.run`."""
    import asyncio

    async def main() -> Any:
        task = asyncio.current_task()
        assert task
        runner = _thread_tasks[threading.get_ident()] = TaskRunner(task)
        try:
            return await await_method(awaitable)
        except asyncio.CancelledError:
            if not runner.interrupted:
                raise
            return CallCancelled  # A task that raises a `KeyboardInterrupt` leaves its loop in disorder.
        finally:
            del _thread_tasks[runner.thread]

    result = run(main())
    if result is CallCancelled:
        raise CallCancelled("the call was cancelled")
    return result


def _is_in_method(frame: FrameType | None, protected: tuple[str, ...], allowed: tuple[str, ...] = ()) -> bool:
    """Whether a stack, given by its innermost frame, is inside a method and has no protected code above that."""
    if frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) == _MAP_WAIT:
        allowed = _WAITING_PACKAGES
    while frame:
        if frame.f_code is run_method.__code__ or frame.f_code is await_method.__code__:
            return True
        module = f"{frame.f_globals.get('__name__')}."
        passes_on = module == _FUNCTION_CALLER or (module, frame.f_code.co_name) == _NOTED_WAIT
        if module.startswith(protected) and not module.startswith(allowed) and not passes_on:
            return False
        frame = frame.f_back
    return False


def take_request(frame: FrameType | None, allowed: tuple[str, ...] = ()) -> BaseException | None:
    """Return the exception that this thread must raise in `frame`, if its call is to be interrupted."""
    for request in list(_open_requests):
        runner = request.runner
        is_safe = runner and runner.is_current() and _is_in_method(frame, runner.protected, allowed)
        if runner and is_safe and request.claim.acquire(blocking=False):
            return runner.new_error(request)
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
