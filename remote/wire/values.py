"""Users' values as bytes: pickle protocol 5 through cloudpickle, with large buffers left out of band."""

from __future__ import annotations

import io
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from remote.resources import format_size
from remote.wire import arrays, limits
from remote.wire.stream import INLINE_BYTES

Payload = tuple[bytes, Sequence[memoryview]]
"""A pickle and its out-of-band buffers, which are views of the value's own memory."""

class_reducers: list[Callable[[type], Any]] = []
"""Each may give a reduction for a class, or None. The decorator adds one, since it rebinds classes' names."""

script_objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""The classes and functions that have arrived from a client's main script, by name."""

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_PLAIN_ITEMS = 16
_OUT_OF_BAND_LIMIT = 100_000
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_complete: weakref.WeakSet[Any] = weakref.WeakSet()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if reducer := arrays.reducer_for(kind):
            return reducer(value)
        if kind is CodeType:  # cloudpickle replaces the file's name, which tracebacks need
            make, arguments = self.dispatch_table[CodeType](value)
            return _with_file, (make, arguments, value.co_filename)
        if issubclass(kind, type):
            for class_reducer in class_reducers:
                if (reduction := class_reducer(value)) is not None:
                    return reduction
        reduction = super().reducer_override(value)
        if reduction is NotImplemented or len(reduction) < 6:
            return reduction
        _complete.add(value)
        make, arguments, state, _, _, fill = reduction
        return make, arguments, (fill, state), None, None, _fill


class _ClassPickler(_Pickler):
    """A script's class takes along the globals that it uses. A lock among them stands for a new lock."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        return super().reducer_override(value)


class _KeepingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """For a later run of the same program. The script's classes go by name, and so load as that run's own."""

    has_code = False

    def reducer_override(self, value: Any) -> Any:
        self.has_code |= type(value) is CodeType
        if issubclass(type(value), type | FunctionType):
            named = sys.modules.get(value.__module__)
            for name in value.__qualname__.split("."):
                named = getattr(named, name, None)
            if named is value:
                return NotImplemented
        return super().reducer_override(value)


def _with_file(make: Callable[..., CodeType], arguments: tuple[Any, ...], file: str) -> CodeType:
    return make(*arguments).replace(co_filename=file)


def _fill(value: Any, filling: tuple[Callable[[Any, Any], object], Any]) -> None:
    """Fill a class or function that came by value, but only once: cloudpickle would overwrite a live class."""
    if value not in _complete:
        fill, state = filling
        fill(value, state)
        _complete.add(value)
        if value.__module__ == "__main__":
            script_objects[value.__qualname__] = value


def _is_plain(value: Any, ndarray: type | None, depth: int) -> bool:
    """Whether it is only atoms and arrays of numbers, in a few small containers."""
    kind = type(value)
    if kind is ndarray:
        return value.dtype.isbuiltin == 1 and not value.dtype.hasobject
    if kind not in (tuple, list, dict) or not depth or len(value) > _PLAIN_ITEMS:
        return False
    items = [*value, *value.values()] if kind is dict else value
    return all(type(item) in _ATOMS or _is_plain(item, ndarray, depth - 1) for item in items)


def dump(value: Any) -> Payload:
    if type(value) in _ATOMS:
        return pickle.dumps(value, 5), ()
    buffers: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) < INLINE_BYTES or len(buffers) == _OUT_OF_BAND_LIMIT:
            return True
        buffers.append(view)
        return False

    file = io.BytesIO()
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    if _is_plain(value, ndarray, 3):  # as a step's observation is; cloudpickle would cost more than all the rest
        pickler = pickle.Pickler(file, 5, buffer_callback=in_band)
        pickler.dispatch_table = {ndarray: arrays.reduce_ndarray} if ndarray else {}
        pickler.dump(value)
    else:
        _Pickler(file, 5, in_band).dump(value)
    if buffers and (size := file.tell() + sum(map(len, buffers))) > limits.VALUE_BYTES:
        raise ValueError(f"{format_size(size)} is over the limit of {format_size(limits.VALUE_BYTES)} for one value")
    return file.getvalue(), buffers


def dump_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Payload:
    """Empty if there are none."""
    if not kwargs:
        if not args:
            return b"", ()
        if _ATOMS.issuperset(map(type, args)):
            return pickle.dumps((args, kwargs), 5), ()
    return dump((args, kwargs))


def dump_whole(value: Any) -> bytes:
    """One string of bytes, for storing."""
    file = io.BytesIO()
    _Pickler(file, 5).dump(value)
    return file.getvalue()


def dump_to_keep(value: Any) -> tuple[bytes, bool]:
    """A pickle that needs nothing of ours to load, and whether it holds bytecode, which only this Python can run."""
    file = io.BytesIO()
    pickler = _KeepingPickler(file, 5)
    pickler.dump(value)
    return file.getvalue(), pickler.has_code


def dump_class(cls: type) -> bytes:
    file = io.BytesIO()
    _ClassPickler(file, 5).dump(cls)
    return file.getvalue()


def load(body: bytes, buffers: Sequence[Any] = ()) -> Any:
    return pickle.loads(body, buffers=buffers)
