"""`remote.Executor`: plain functions on the cluster, behind the standard library's interface."""

from __future__ import annotations

import atexit
import concurrent.futures
import itertools
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from remote.client.noted_waits import noted_future
from remote.client.payloads import view_for
from remote.client.threads.waiting import deadline_after
from remote.options import actor_options as opts
from remote.parallel import arguments
from remote.parallel.pools.dispatcher import Dispatcher, capacity
from remote.parallel.pools.executor_calls import ExecutorCalls
from remote.parallel.pools.ordered_map import OrderedMap, item_note, result_of
from remote.parallel.pools.submit_pickler import SubmitPickler
from remote.parallel.pools.work_queue import BatchSizer, noted, pickled_item
from remote.parallel.shared_function import pickle_shared
from remote.shipping.state.pickling import needs_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
T = TypeVar("T")

_MappedCall = tuple[tuple[Any, ...], concurrent.futures.Future[Any]]
"""An item's arguments, and the future of the call."""

_TITLE = "the executor"
_unfinished: weakref.WeakKeyDictionary[Dispatcher, ExecutorCalls] = weakref.WeakKeyDictionary()


class Tasks:
    """The class of an executor's actors."""

    def __init__(self, initializer: Callable[..., object] | None, initargs: tuple[Any, ...]) -> None:
        if initializer:
            initializer(*initargs)

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def map(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


class Executor(concurrent.futures.Executor):
    """Runs functions on up to `max_workers` actors, which start as they are needed and as room appears.

    By default that is as many as the cluster could hold. A call whose actor dies runs again, up to `retries` times;
    then it fails with `ActorDiedError`, and the others go on. Each actor first runs `initializer(*initargs)`.
    The options are `remote_class`'s, for each actor.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        retries: int = 0,
        **options: Unpack[opts.Options],
    ) -> None:
        if not (initializer is None or callable(initializer)):
            raise TypeError(f"initializer must be a function, not {initializer!r}")
        self._retries = opts.whole_number(retries, "retries", least=0)
        args = initializer, tuple(initargs)
        definition = arguments.define_actors("remote.Executor", Tasks, options, args, keeps=False)
        if max_workers is None:
            max_workers = capacity(definition.client, opts.resources(definition.options))
        size = opts.whole_number(max_workers, "max_workers")
        self._calls = ExecutorCalls("call", self._retries, _TITLE)
        self._dispatcher = dispatcher = Dispatcher(_TITLE, definition, size, self._calls)
        self._max_workers = dispatcher.slots
        """Dask reads this, to know how many tasks to keep under way."""
        self._lock, self._pickler = threading.RLock(), SubmitPickler()
        self._maps: weakref.WeakSet[OrderedMap] = weakref.WeakSet()
        dispatcher.open()
        _unfinished[dispatcher] = self._calls
        atexit.unregister(_finish_all)
        atexit.register(_finish_all)  # registered after the client's handler, so as to run before it

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[T]:
        """Schedule `fn(*args, **kwargs)`. The arguments are captured now."""
        self._check()
        future: concurrent.futures.Future[T] = noted_future(self._calls)
        name = _name_of(fn)
        try:
            payload = self._pickler.dump(fn, name, args, kwargs)
            item = pickled_item(future, payload, view_for(self._dispatcher.tracker, "call", needs_of(payload)))
            item.function_name = name
        except Exception as error:  # The call cannot be pickled, or its input has failed.
            future.set_exception(error)
            return future
        with self._lock:
            self._check()
            self._calls.queue.append(item)
            self._dispatcher.wake()
            if ended := self._dispatcher.error:  # the dispatcher may have ended without seeing the item
                self._dispatcher.join()
                if not (future.running() or future.done()):
                    raise ended.make()
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        return_exceptions: bool = False,
    ) -> Iterator[T]:
        """As the built-in `map`, with all calls scheduled at once. Quick ones are batched, whatever `chunksize` is.

        With `buffersize`, only that many calls are scheduled ahead of the results that have been read, one by one.
        With `return_exceptions`, a call's error is yielded in place of its result.
        """
        self._check()
        deadline, dispatcher = deadline_after(timeout), self._dispatcher
        if buffersize is not None:
            futures = ((args, self.submit(fn, *args)) for args in zip(*iterables, strict=False))
            ahead = deque(itertools.islice(futures, opts.whole_number(buffersize, "buffersize")))
            return _results_in_turn(ahead, futures, deadline, return_exceptions)
        sizer = BatchSizer(opts.whole_number(chunksize, "chunksize"))
        shared = pickle_shared(fn, _name_of(fn))
        work = OrderedMap(
            "map",
            iterables,
            self._retries,
            dispatcher.slots,
            dispatcher.wake,
            dispatcher.tracker,
            shared,
            bounded=False,
        )
        work.sizer, work.function_name = sizer, _name_of(fn)
        try:
            with self._lock:
                self._check()
                self._maps.add(work)
                dispatcher.post(work)
            work.feed()
        except BaseException:
            work.stop()
            raise

        def results() -> Iterator[T]:
            try:
                for position, outcome in work.results(ordered=True, deadline=deadline):
                    yield result_of(position, outcome, _TITLE, return_exceptions)
            finally:
                work.stop()

        return results()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls, and end the actors once the earlier ones are done."""
        with self._lock:
            self._dispatcher.drain()
            maps = list(self._maps)
        if cancel_futures:
            self._calls.cancels_unstarted = True
            for work in maps:
                work.cancel()
            for item in self._calls.queue.copy():
                item.key.cancel()
            self._dispatcher.wake()
        if wait:
            _unfinished.pop(self._dispatcher, None)  # after Ctrl-C here, the program's exit does not wait again
            self._calls.join()

    def joblib(self) -> AbstractContextManager[Any]:
        """In this `with` block, joblib runs its tasks here, and so does scikit-learn for `n_jobs`."""
        from remote.parallel.pools.joblib_backend import using

        return using(self, self._max_workers)

    def __del__(self) -> None:
        if hasattr(self, "_dispatcher"):
            self._dispatcher.drain()

    def _check(self) -> None:
        if self._calls.closed:
            raise RuntimeError("cannot schedule new futures after shutdown")
        self._dispatcher.check()


def _results_in_turn(
    ahead: deque[_MappedCall], rest: Iterator[_MappedCall], deadline: float, return_exceptions: bool
) -> Iterator[Any]:
    try:
        for position in itertools.count():
            if not ahead:
                return
            error = ahead[0][1].exception(None if deadline == math.inf else deadline - time.monotonic())
            if error is not None:
                error = noted(error, item_note(position, ahead[0][0]))
                if not return_exceptions:
                    raise error
            ahead.extend(itertools.islice(rest, 1))
            if error is None:
                yield ahead.popleft()[1].result()
            else:
                ahead.popleft()
                yield error
    finally:
        for _, future in ahead:
            future.cancel()


def _name_of(function: object) -> str:
    return str(getattr(function, "__qualname__", type(function).__name__))


def _finish_all() -> None:
    """As with the standard executors, a program does not exit before the calls that it has submitted are done."""
    for dispatcher, calls in list(_unfinished.items()):
        dispatcher.drain()
        calls.join()
