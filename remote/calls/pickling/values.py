"""Pickles users' values with cloudpickle and protocol 5, and leaves large buffers outside the pickle, uncopied."""

from __future__ import annotations

import copyreg
import enum
import functools
import io
import pickle
import sys
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, GetSetDescriptorType, ModuleType
from typing import Any

import cloudpickle

from remote.calls.pickling import arrays, definitions, exception_values, proxies, shared_files, singletons, tensors
from remote.calls.stream import INLINE_BYTES
from remote.protocol import limits
from remote.resources import format_size

Payload = tuple[bytes, Sequence[memoryview]]
"""A pickle and its out-of-band buffers, which are views of the value's own memory."""

_InBand = Callable[[pickle.PickleBuffer], bool]
_Make = Callable[[io.BytesIO, int, _InBand | None], "Pickler"]
_Reducer = Callable[["Pickler", Any], Any]

class_reducers: list[Callable[[type], Any]] = []
"""Each returns a reduction for a class, or None. `remote_class` adds one, since it rebinds the names of classes."""
modules_sent_by_value = cloudpickle.list_registry_pickle_by_value

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_PLAIN_ITEMS = 16
_OUT_OF_BAND_LIMIT = 100_000
_reducers: weakref.WeakKeyDictionary[type, _Reducer | None] = weakref.WeakKeyDictionary()


class Attached(list[memoryview]):
    """The buffers of a payload, together with the `pins`, `needs` and `inputs` that its pickler collected."""

    inputs: Any = ()

    def __init__(self, buffers: Sequence[memoryview] = (), pins: Sequence[Any] = (), needs: Any = None) -> None:
        super().__init__(buffers)
        self.pins = list(pins)
        self.needs = needs


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    refers_to_files = False
    """Whether the sender answers `shared_files.ask_sender`. If so, the settings of library singletons travel too."""
    shares = True  # Whether arrays and tensors in shared memory stay shared.

    def __init__(self, file: Any, protocol: int = 5, buffer_callback: _InBand | None = None) -> None:
        super().__init__(file, protocol, buffer_callback)
        self.pins: list[Any] = []  # Objects that must stay alive until the receiver has loaded the value.
        self.needs: Any = None  # A subclass notes here what the receiver must have before it loads the value.
        self.inputs: list[Any] = []  # A subclass notes here the futures whose results are to be put in.
        self._views = tensors.Views()
        self._read_only: dict[str, shared_files.Once] = {}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        try:
            reducer = _reducers[kind]
        except KeyError:
            reducer = _reducers[kind] = _reducer_for(kind)
        if reducer and (reduction := reducer(self, value)) is not None:
            return reduction
        if kind is CodeType:  # cloudpickle replaces the file's name, which tracebacks need.
            make, arguments = self.dispatch_table[CodeType](value)
            return _with_file, (make, arguments, value.co_filename)
        if issubclass(kind, type):
            for class_reducer in class_reducers:
                if (reduction := class_reducer(value)) is not None:
                    self.note_importable(value.__module__)
                    return reduction
            if not definitions.is_importable(value):
                return self.reduce_class(value)
        elif kind is FunctionType or kind is definitions.CachedFunction:
            if not definitions.is_importable(value):
                return self.reduce_callable(value)
        elif kind is ModuleType:
            self.note_importable(value.__name__)
            return NotImplemented
        else:
            return NotImplemented
        self.note_importable(value.__module__)
        if value.__module__ != "builtins" and not modules_sent_by_value():
            return NotImplemented
        reduction = super().reducer_override(value)
        if reduction is NotImplemented or len(reduction) < 6:
            return reduction
        # The program has told cloudpickle to send this definition's module by value.
        return self.reduce_class(value) if issubclass(kind, type) else self.reduce_function(value)

    # A subclass may override the following methods.

    def note_importable(self, module: str) -> None:
        """Called when `module`, or something in it, is pickled by name."""

    def reduce_future(self, future: Any) -> Any:
        """Return None to leave the future to its own `__reduce__`, which refuses."""

    def reduce_callable(self, function: Any) -> Any:
        return definitions.reduce_wrapper(function) or self.reduce_function(function)

    def reduce_function(self, function: FunctionType) -> Any:
        return definitions.reduce_with_globals(function, self.globals_ref)

    def reduce_class(self, cls: type) -> Any:
        return definitions.reduce_class(cls)


class CopyingPickler(Pickler):
    """Copies arrays and tensors even if they are in shared memory."""

    shares = False


class _CheckpointPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles for a later run of the same program. The script's classes go by name, and so load as that run's own."""

    has_code = False

    def reducer_override(self, value: Any) -> Any:
        self.has_code |= type(value) is CodeType
        if issubclass(type(value), type | FunctionType) and definitions.is_found_in(value.__module__, value):
            return NotImplemented
        return super().reducer_override(value)


def _reducer_for(kind: type) -> _Reducer | None:
    """Choose the reducer for a type. The reducer must not refer to the type, or `_reducers` would keep both alive."""

    def is_a(module: str, name: str) -> bool:
        return issubclass(kind, getattr(sys.modules.get(module), name, ()))

    if kind is shared_files.Once:
        return lambda _, once: once.reduction
    if is_a("concurrent.futures", "Future"):
        return lambda pickler, future: pickler.reduce_future(future)
    if is_a("numpy", "ndarray"):
        return _reduce_array
    if is_a("torch", "Tensor"):
        return _reduce_tensor
    if reducer := arrays.reducer_for(kind):
        return lambda _, value: reducer(value)
    if is_a("multiprocessing.shared_memory", "SharedMemory"):
        return lambda pickler, segment: shared_files.reduce_segment(segment, pickler.pins)
    if is_a("multiprocessing.shared_memory", "ShareableList"):  # Its own `__reduce__` attaches by name.
        return lambda _, items: (object.__new__, (type(items),), vars(items))
    if is_a("multiprocessing.managers", "BaseProxy"):
        return lambda pickler, proxy: proxies.reduce_proxy(proxy, pickler.pins)
    if kind in (functools.cached_property, functools.singledispatchmethod):
        return lambda _, wrapper: definitions.reduce_wrapper(wrapper)
    if kind is GetSetDescriptorType:
        return lambda _, descriptor: definitions.reduce_descriptor(descriptor)
    if issubclass(kind, enum.Enum):
        return lambda _, member: definitions.reduce_member(member)
    if issubclass(kind, BaseException):
        return _reduce_exception if exception_values.needs_rebuilding(kind) else None
    if singletons.may_have_name(kind):
        return lambda pickler, value: singletons.reduce_singleton(value, pickler.refers_to_files)
    return None


def _reduce_array(pickler: Pickler, array: Any) -> Any:
    if array.base is not None and pickler.shares:
        read_only = pickler._read_only if pickler.refers_to_files else None
        if reduction := shared_files.reduce_array(array, pickler.pins, read_only):
            return reduction
    return arrays.reduce_ndarray(array) if type(array) is sys.modules["numpy"].ndarray else None


def _reduce_tensor(pickler: Pickler, tensor: Any) -> Any:
    return pickler._views.reduce(tensor, pickler.pins, pickler.shares) or arrays.reduce_tensor(tensor)


def _reduce_exception(_: Pickler, error: BaseException) -> Any:
    return None if type(error) in copyreg.dispatch_table else exception_values.reduce_exception(error)


def _with_file(make: Callable[..., CodeType], arguments: tuple[Any, ...], file: str) -> CodeType:
    return make(*arguments).replace(co_filename=file)


def _fill(value: Any, filling: tuple[Callable[[Any, Any], object], Any]) -> None:
    """Constructors that the master has stored name this function (see `pickle_migration.py`)."""
    definitions.fill_once(value, filling)


def _is_plain(value: Any, ndarray: type | None, depth: int) -> bool:
    """Whether the value is only atoms and unshared arrays of numbers, in a few small containers."""
    kind = type(value)
    if kind is ndarray:
        dtype = value.dtype
        is_unshared = value.base is None or shared_files.mapping_under(value, kind) is None
        return is_unshared and dtype.isbuiltin == 1 and not dtype.hasobject
    if kind not in (tuple, list, dict) or not depth or len(value) > _PLAIN_ITEMS:
        return False
    for item in [*value, *value.values()] if kind is dict else value:  # `all` takes thrice as long.
        if not (type(item) in _ATOMS or _is_plain(item, ndarray, depth - 1)):
            return False
    return True


def _pickle(value: Any, make: _Make, in_band: _InBand | None, buffers: list[memoryview]) -> tuple[io.BytesIO, Pickler]:
    """Pickle the value, and do so again if the first pass found tensors that are views of one storage."""
    pickler = make(file := io.BytesIO(), 5, in_band)
    pickler.dump(value)
    if (views := pickler._views).join():
        buffers.clear()
        pickler = make(file := io.BytesIO(), 5, in_band)
        pickler._views = views
        pickler.dump(value)
    return file, pickler


def dump(value: Any, make: _Make = Pickler) -> Payload:
    """Pickle a value. `make` makes the pickler: it is not called for plain data, and may be called twice."""
    if type(value) in _ATOMS:
        return pickle.dumps(value, 5), ()
    buffers: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) < INLINE_BYTES or len(buffers) == _OUT_OF_BAND_LIMIT:
            return True
        buffers.append(view)
        return False

    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    if _is_plain(value, ndarray, 3):  # For plain data, cloudpickle would cost more than the rest of the call.
        plain = pickle.Pickler(file := io.BytesIO(), 5, buffer_callback=in_band)
        plain.dispatch_table = {ndarray: arrays.reduce_ndarray} if ndarray else {}
        plain.dump(value)
    else:
        file, pickler = _pickle(value, make, in_band, buffers)
        if pickler.pins or pickler.inputs or pickler.needs is not None:
            buffers = attached = Attached(buffers, pickler.pins, pickler.needs)
            attached.inputs = pickler.inputs
        if pickler.pins and not pickler.refers_to_files:  # A call holds its own pins until it is answered.
            shared_files.recent_pins.append(pickler.pins)
    if buffers and (size := file.tell() + sum(map(len, buffers))) > limits.VALUE_BYTES:
        raise ValueError(f"{format_size(size)} is over the limit of {format_size(limits.VALUE_BYTES)} for one value")
    return file.getvalue(), buffers


def captured(payload: Payload) -> Payload:
    """Return a payload that no longer depends on its value's memory, so that it can be sent later, or again."""
    body, buffers = payload
    if not buffers:
        return payload
    copies = [memoryview(bytes(buffer)) for buffer in buffers]
    return body, Attached(copies, buffers.pins, buffers.needs) if isinstance(buffers, Attached) else copies


def size_of(payload: Payload) -> int:
    return len(payload[0]) + sum(map(len, payload[1])) if payload[1] else len(payload[0])


def dump_arguments(args: tuple[Any, ...], kwargs: dict[str, Any], make: _Make = Pickler) -> Payload:
    """Pickle a call's arguments. The body is empty if there are none."""
    if not kwargs:
        if not args:
            return b"", ()
        for value in args:
            if type(value) not in _ATOMS:
                break
        else:
            return pickle.dumps((args, kwargs), 5), ()
    return dump((args, kwargs), make)


def dump_whole(value: Any, make: _Make = Pickler) -> bytes:
    """Pickle a value into one string of bytes, which can be stored."""
    file, pickler = _pickle(value, make, None, [])
    if pickler.pins:
        shared_files.recent_pins.append(pickler.pins)
    return file.getvalue()


def dump_in_band(value: Any, make: _Make) -> Payload:
    """Like `dump`, but put all the buffers inside the pickle."""
    file, pickler = _pickle(value, make, None, [])
    return file.getvalue(), Attached((), pickler.pins, pickler.needs)


def dump_checkpoint(value: Any) -> tuple[bytes, bool]:
    """Return a pickle that loads without xparl, and whether it holds bytecode, which only this Python can run."""
    file = io.BytesIO()
    pickler = _CheckpointPickler(file, 5)
    pickler.dump(value)
    return file.getvalue(), pickler.has_code


def load(body: bytes, buffers: Sequence[Any] = ()) -> Any:
    return pickle.loads(body, buffers=buffers)


dump_builtins, load_in_band = pickle.dumps, pickle.loads
"""These serve built-in data and pickles without buffers. They have no wrapper, which would double their cost."""
