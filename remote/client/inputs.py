"""A call's *inputs*, which are the futures among its arguments: waiting for them, and putting their results in.

A future stands for its result as that was produced. Only a call to an actor does not keep its reply once it has been
read, since that would double the cost of large results, so such a future then stands for the object that it gave.
"""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

from remote.calls import stream as s
from remote.calls.pickling import errors, values
from remote.calls.pickling import inputs as pickled_inputs
from remote.calls.pickling.values import Attached, Payload
from remote.calls.stream import CallRecord
from remote.client.futures import (
    ONLY_AS_ARGUMENT,
    ErrorFactory,
    FutureObject,
    UnreadError,
    abandon,
    error_of,
    is_settled,
)
from remote.client.gathering import as_completed
from remote.client.output import notice
from remote.client.threads import activity
from remote.client.threads.interrupts import uninterrupted
from remote.client.values.shared import SharedValue
from remote.exceptions import ClusterError, RemoteSerializeError, ValueLostError
from remote.shipping.state.pickling import MODULE, NO_NEEDS, CallPickler, Need, Needs, needs_of, needs_of_result
from remote.shipping.state.script_globals import Unsendable
from remote.shipping.state.views import Tracker, View

_CANCELLED = ErrorFactory.saying(CancelledError, "an input of the call was cancelled")

_classes = Tracker(None, False, notice, keeps=False)
"""Gives views of the script's classes that an input may turn out to hold."""
_local = threading.local()


class ArgumentPickler(CallPickler):
    def reduce_future(self, future: Future[Any]) -> Any:
        self.inputs.append(future)
        return pickled_inputs.input_at, (len(self.inputs) - 1,)

    def reduce_function(self, function: FunctionType) -> Any:
        """A function's own code would find a result where it expects a future, so such a future is no input."""
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                if issubclass(type(cell.cell_contents), Future):
                    raise TypeError(f"{function.__name__} uses the variable {name!r}, but {ONLY_AS_ARGUMENT}")
        return super().reduce_function(function)


class Inputs:
    """Made on the caller's thread, of a payload from `ArgumentPickler`. After `when_ready`, any one thread uses it."""

    def __init__(self, method: str, payload: Payload) -> None:
        attached = payload[1]
        assert isinstance(attached, Attached)
        self._method = method
        self._arguments: Payload = payload[0], Attached(attached, attached.pins, attached.needs)
        self._waiting: dict[int, Future[Any]] = dict(enumerate(attached.inputs))
        self._results: list[Payload | SharedValue | None] = [None] * len(self._waiting)
        self._callback: list[Callable[[], None]] = []
        """Whichever thread takes the callback out of here calls it."""
        self._result_needs: set[Need] = set()
        self._class_view: View | None = None
        self.error: ErrorFactory | None = None
        """Why the call cannot run."""
        self.possible_needs = NO_NEEDS
        """All that the results which are still to come may need."""
        for position, future in list(self._waiting.items()):
            if isinstance(future, FutureObject):
                future._keeps_reply = True
                abandon(future)  # The call reports the error in its place.
            if is_settled(future) if isinstance(future, FutureObject) else future.done():
                self._collect(position)
            elif isinstance(future, FutureObject):
                future._queue.ask_to_store(future)
                self.possible_needs |= future._queue.result_needs()

    @property
    def is_ready(self) -> bool:
        return self.error is not None or not self._waiting

    @property
    def needs(self) -> Needs:
        """What the call's view must hold, as far as is known yet."""
        needs = needs_of(self._arguments) | self._result_needs
        if not self.possible_needs:
            return needs
        return needs.union(need for need in self.possible_needs if isinstance(need, tuple) and need[0] == MODULE)

    @property
    def shared_values(self) -> list[SharedValue]:
        return [result for result in self._results if isinstance(result, SharedValue)]

    def best_worker(self) -> str:
        """Return the id of the worker that holds the most bytes of the inputs, or an empty text."""
        held = self.bytes_by_worker()
        return max(held, key=held.__getitem__, default="")

    def bytes_by_worker(self) -> Counter[str]:
        held: Counter[str] = Counter()
        for value in self.shared_values:
            held.update(dict.fromkeys(value.workers(), value.size))
        return held

    def outcome(self) -> CallRecord | UnreadError:
        """Return what the call's future is settled with, after an error."""
        assert self.error
        return CallRecord(s.CANCELLED, 0) if self.error is _CANCELLED else UnreadError(self.error)

    def capture(self, view: View) -> None:
        """Copy what may change before the call is sent: its other arguments, and the classes that `view` lacks."""
        self._arguments = values.captured(self._arguments)
        if missing := self.possible_needs and view.lacking(self.possible_needs):
            try:
                self._class_view = _classes.view(self._method, missing)
            except Unsendable:  # This matters only if a result does hold such a class, which `extend` then reports.
                pass

    def when_ready(self, callback: Callable[[], None], calls: activity.Awaited) -> None:
        """Call back once all the results are in, or one input has failed. No call queue's lock is held meanwhile.

        Whoever waits on `calls`, which this call is one of, is then blocked on the inputs' jobs too.
        """
        self._callback.append(callback)
        for position, future in list(self._waiting.items()):
            on_done = partial(_run_in_turn, [partial(self._on_done, position)])
            if isinstance(future, FutureObject):
                if not is_settled(future):
                    activity.note_dependency(calls, future._queue)
                future._when_settled(on_done)
            else:
                future.add_done_callback(on_done)
        self._call_back_if_ready()

    def wait(self) -> None:
        positions = {future: position for position, future in self._waiting.items()}
        for future in () if self.error else as_completed(positions):
            self._collect(positions[future])
            if self.error:
                return

    def filled(self, may_wait: bool) -> Payload | None:
        """Return the whole arguments, or None after an error. `may_wait` is explained in `SharedInput`."""
        if self.error:
            return None
        try:
            parts: list[Any] = [
                each.as_input(may_wait) if isinstance(each, SharedValue) else each for each in self._results
            ]
        except (ClusterError, ValueLostError) as error:
            self.error = ErrorFactory.saying(type(error), str(error))
            return None
        body, buffers = pickled_inputs.wrap(self._arguments, parts)
        return body, Attached(buffers, [self._arguments[1], *self._results], self.needs)

    def extend(self, view: View, tracker: Tracker) -> View | None:
        """Add to the call's view what the results have turned out to need. Return None after an error."""
        missing = self._result_needs and view.lacking(frozenset(self._result_needs))
        if not missing:
            return view
        tracker.keep(missing)
        if self._class_view:
            view = view.extended(self._class_view, missing)
        try:
            missing = view.lacking(missing)
            return view.extended(_classes.view(self._method, missing), missing) if missing else view
        except Unsendable as error:
            self.error = ErrorFactory.saying(RemoteSerializeError, str(error))
            return None

    def _on_done(self, position: int) -> None:
        self._collect(position)
        self._call_back_if_ready()

    def _call_back_if_ready(self) -> None:
        if self.is_ready:
            try:
                callback = self._callback.pop()
            except IndexError:
                return
            callback()

    def _collect(self, position: int) -> None:
        result = _result_of(self._waiting[position], self._method)
        if isinstance(result, ErrorFactory):
            self.error, self._results = self.error or result, [None] * len(self._results)
        elif not self.error:
            self._results[position] = result
            self._result_needs.update(result.needs if isinstance(result, SharedValue) else needs_of_result(result))
        del self._waiting[position]


def _result_of(future: Future[Any], method: str) -> Payload | SharedValue | ErrorFactory:
    if future.cancelled():
        return _CANCELLED
    if isinstance(future, FutureObject):
        if reply := future._kept_reply():
            return reply.buffers if reply.kind == s.STORED else (reply.body, reply.buffers)
        if factory := error_of(future):
            return factory
    if error := future.exception():
        return ErrorFactory(lambda: error)
    try:
        return values.captured(values.dump(future.result(), CallPickler))
    except Exception as cause:
        text = f"an input of {method} could not be pickled in the caller: {errors.summary(cause)}"
        return ErrorFactory.saying(RemoteSerializeError, text)


def _run_in_turn(once: list[Callable[[], None]], _: object) -> None:
    """An error passes down a chain of calls at once. Taking one step after the other keeps the stack short.

    The step is taken out of its list, since a standard future keeps its callbacks, and so would keep the other inputs.
    """
    step = once.pop()
    steps: deque[Callable[[], None]] | None = getattr(_local, "steps", None)
    if steps is not None:
        steps.append(step)
        return
    uninterrupted(_run_all, deque([step]))  # A step that was skipped would leave its call waiting for ever.


def _run_all(steps: deque[Callable[[], None]]) -> None:
    _local.steps = steps
    try:
        while steps:
            steps.popleft()()
    finally:
        _local.steps = None
