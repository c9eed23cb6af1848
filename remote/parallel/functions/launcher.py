"""Turn the calls and maps of one remote function into work for its dispatcher."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import length_hint
from types import FunctionType
from typing import Any

from remote.calls.pickling import definitions, values
from remote.calls.pickling.values import Attached, Payload
from remote.client.payloads import NOTHING, inputs_of, pickle_arguments, view_for
from remote.exceptions import RemoteSerializeError
from remote.options import actor_options as opts
from remote.parallel.functions import dispatchers
from remote.parallel.functions.calls import FunctionCalls, dependent_item
from remote.parallel.functions.function_map import FunctionMap
from remote.parallel.functions.future import FunctionFuture
from remote.parallel.functions.process import Keywords, method_for
from remote.parallel.functions.streams import GeneratorFuture
from remote.parallel.pools.work_queue import pickled_item
from remote.parallel.shared_function import pickle_shared
from remote.shipping import project
from remote.shipping.state.pickling import Reference, needs_of

_copies: weakref.WeakKeyDictionary[Launcher, int] = weakref.WeakKeyDictionary()
"""How many calls have had a copy of each function. A count in the launcher would pass for a change of a global."""


@dataclass(eq=False)
class Launcher:
    """It is pickled with its function, so it holds nothing that belongs to one process.

    It is a dataclass because the check for changed globals can look into one, and need not pickle it for each call.
    """

    function: Callable[..., Any]
    options: opts.Checked
    retries: int
    decorated: list[Callable[..., Any]] = field(default_factory=list)
    """This remote function and those that it was made from. One of them may have taken the plain function's name."""

    def __post_init__(self) -> None:
        self._options_key, self._method = dispatchers.key_of(self.options), method_for(self.function)
        self._streams = _is_generator(self.function) or _is_generator(inspect.unwrap(self.function))
        if self._streams and self.retries:
            raise ValueError(f"{self._method} is a generator, so it cannot have retries: its items would come twice")

    def submit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FunctionFuture[Any]:
        method, named = self._method, self._named()
        if kwargs:
            args = *args, Keywords(kwargs)
        shared = None if self._streams else named
        if shared is None:  # a closure may change between calls, so each call has its own copy
            args = self._reference(named), *args
            _copies[self] = copies = _copies.get(self, 0) + 1
            if copies == 2:  # only for the warning, which a single call does not need
                with contextlib.suppress(RemoteSerializeError):  # only a call may hold futures
                    self._pickle(named)
        payload = _pickle_call(method, args)
        inputs = inputs_of(method, payload) if type(payload[1]) is Attached else None
        key, needs = (shared, method, self.retries, self._streams), inputs.needs if inputs else needs_of(payload)
        make_future: type[FunctionFuture[Any]] = GeneratorFuture if self._streams else FunctionFuture
        while True:
            dispatcher = dispatchers.dispatcher_for(self.options, self._options_key)
            calls = dispatcher.calls.get(key)
            if calls is None:
                function = self._pickle(named) if shared else NOTHING
                totals = dispatcher.totals.of(method)
                calls = FunctionCalls(method, self.retries, function, self._streams, dispatcher, totals)
                calls = dispatcher.calls.setdefault(key, calls)
            view = view_for(dispatcher.tracker, method, calls.needs | needs if needs else calls.needs)
            if view is not calls.latest_view:
                calls.note_view(view)
            item = dependent_item(inputs, view) if inputs else pickled_item(None, payload, view)
            item.key = future = make_future(calls.open)
            item.alone |= self._streams
            if dispatcher.add(calls, item):
                return future

    def map(self, *iterables: Iterable[Any], return_exceptions: bool = False, progress: bool = False) -> list[Any]:
        """As the built-in `map`, but it gives a list. It raises the first error at once, unless `return_exceptions`."""
        if self._streams:
            raise TypeError(f"{self._method} is a generator, which map cannot stream. Have it return a list")
        if not iterables:
            raise TypeError("map needs at least one iterable, as in function.map(items)")
        total = min(filter(None, map(length_hint, iterables)), default=None)
        shared = self._pickle(self._named())
        while True:
            dispatcher = dispatchers.dispatcher_for(self.options, self._options_key)
            slots, wake, tracker = dispatcher.slots, dispatcher.wake, dispatcher.tracker
            totals = dispatcher.totals.of(self._method)
            work = FunctionMap(totals, total or 0, self._method, iterables, self.retries, slots, wake, tracker, shared)
            try:
                if dispatcher.add_work(work):
                    return work.collect(self._method, total, progress, return_exceptions)
            except KeyboardInterrupt:
                work.stop()
                dispatcher.interrupt(work)
                raise

    def _named(self) -> Callable[..., Any] | None:
        """Return the remote function or the plain one, if either can be sent by its name."""
        for each in (*self.decorated, self.function):
            if type(each) is not FunctionType:
                continue
            if project.main_namespace().get(each.__qualname__) is each or definitions.is_importable(each):
                return each
        return None

    def _reference(self, named: Callable[..., Any] | None) -> object:
        """Return what loads as the plain function."""
        return self.function if named is None or named is self.function else Reference(getattr, named, "_original")

    def _pickle(self, named: Callable[..., Any] | None) -> Payload:
        return pickle_shared(self._reference(named), self._method)


def _is_generator(function: Callable[..., Any]) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _pickle_call(method: str, args: tuple[Any, ...]) -> Payload:
    """An item's pickle is never empty, which would mark it as large."""
    return pickle_arguments(method, args, {}, waits=False) if args else values.dump(((), {}))
