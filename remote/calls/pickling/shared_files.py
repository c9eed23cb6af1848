"""Pickles memory that maps a file as a reference to the file: memmaps, `SharedMemory`, and arrays over either."""

from __future__ import annotations

import functools
import math
import mmap
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

import msgspec

from remote.calls.pickling import storages
from remote.system import same_file
from remote.system.same_file import File, Mapped, Stamp

is_far = False  # An actor on a far worker sets this. It then shares nothing writable, even on the client's machine.

ask_sender: ContextVar[Callable[[bytes], Any]] = ContextVar("ask_sender")
"""Sends a request to the sender of the value that is being loaded, and returns what `read_mapped` answers there."""

recent_pins: deque[list[Any]] = deque(maxlen=32)
"""An actor never learns when its result has been loaded, so the memory of the latest shared results is kept here."""

_LEAST_REFERRED_BYTES = 64 * 1024
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # This lets a file larger than the memory be mapped.
_ARRAY = "a writable memmap, or an array in shared memory,", "numpy.array(x)"
_SEGMENT = "a SharedMemory", "bytes(x.buf)"
_OF_THE_MAPPING = ("_mmap", "_optinfo", "_basedict")  # A masked array has its base's attributes in the last two.
_OF_THE_SEGMENT = ("_name", "_fd", "_mmap", "_buf", "_size", "_flags", "_track", "unlink")


class SharingError(Exception):
    """Something that was made to be shared cannot be shared between these two processes."""

    @classmethod
    def about(cls, what: str, copy: str) -> SharingError:
        reason = (
            "the actor is on a far worker or has a private folder"
            if is_far
            else "the other process is on another machine, is out of reach, or no longer has it"
        )
        return cls(
            f"{what} cannot stay shared, because {reason}. Send a copy, as with {copy}, and send any changes back"
        )


def refuse_if_far(what: str, copy: str) -> None:
    if is_far:
        raise SharingError.about(what, copy)


class Once:
    """Pickles as a function call. Pickle remembers objects, so many views of one `Once` load with a single call."""

    __slots__ = ("reduction",)

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.reduction = function, arguments

    def __reduce__(self) -> Any:
        return self.reduction


class _Mapping(NamedTuple):
    mapped: Mapped
    start: int  # The offset in the file at which the mapping starts.
    size: int
    token: str


class _Request(msgspec.Struct, array_like=True):
    token: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


_mappings: weakref.WeakKeyDictionary[mmap.mmap, _Mapping | None] = weakref.WeakKeyDictionary()
_sent: weakref.WeakValueDictionary[str, mmap.mmap] = weakref.WeakValueDictionary()
_attached: weakref.WeakValueDictionary[tuple[str, int, int], mmap.mmap] = weakref.WeakValueDictionary()


def mapping_under(array: Any, ndarray: type) -> tuple[Any, _Mapping] | None:
    """Return the owner of an array's memory and its mapping, or None if that memory does not map a file."""
    owner = array.base
    while owner is not None:
        kind = type(owner)
        if issubclass(kind, ndarray) or kind.__name__ == "DummyArray":  # `as_strided` makes a `DummyArray`.
            owner = owner.base
        elif kind is memoryview:
            owner = owner.obj
        elif isinstance(owner, mmap.mmap):
            mapping = _mapping_of(owner)
            return (owner, mapping) if mapping else None
        elif issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            return _mapping_of_storage(owner.untyped_storage())
        elif type(wrapper := getattr(owner, "_wrapper", None)).__module__ == "multiprocessing.heap":
            owner = wrapper.create_memoryview()  # type: ignore[union-attr]  # It is a `multiprocessing.Array`.
        else:
            break
    return None


def _mapping_of(memory: mmap.mmap) -> _Mapping | None:
    if memory in _mappings and ((mapping := _mappings[memory]) is None or mapping.size == len(memory)):
        return mapping
    access = mmap.mmap.__repr__(memory)  # Only the repr shows the access mode.
    mapping = None
    if "ACCESS_COPY" not in access:
        address = _address(sys.modules["numpy"].frombuffer(memory, "u1"))
        try:
            mapped = same_file.mapped_at(address)
        except OSError:
            mapped = Mapped(same_file.UNKNOWN, address, "ACCESS_READ" not in access)
        if mapped:
            mapping = _Mapping(mapped, address - mapped.origin, len(memory), os.urandom(16).hex())
    _mappings[memory] = mapping
    return mapping


def _mapping_of_storage(storage: Any) -> tuple[Any, _Mapping] | None:
    if not (storage.is_shared() and storages.describe(storage)):
        return None
    address = storage.data_ptr()
    mapped = same_file.mapped_at(address) if sys.platform == "linux" else Mapped(same_file.UNKNOWN, address, True)
    return (storage, _Mapping(mapped, address - mapped.origin, storage.nbytes(), "")) if mapped else None


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def reduce_array(array: Any, pins: list[Any], private: dict[str, Once] | None) -> Any:
    """Reduce an array to a reference to its file, or return None if the array is to be copied.

    `private` holds the read-only mappings that the value has referred to so far. If it is None, those are copied too.
    """
    found = mapping_under(array, sys.modules["numpy"].ndarray)
    if not found or not array.nbytes or array.dtype.hasobject:
        return None
    owner, (mapped, start, size, token) = found
    offset = _address(array) - mapped.origin
    attributes = {name: value for name, value in getattr(array, "__dict__", {}).items() if name not in _OF_THE_MAPPING}
    form = type(array), array.dtype, array.shape, array.strides, attributes
    if mapped.is_writable:
        refuse_if_far(*_ARRAY)
        pins.append(owner)  # Pinning the array itself would keep its `SharedMemory` from being closed.
        return _load_shared, (mapped.file, start + size, offset, array.flags.writeable, *form)
    if private is None or array.nbytes < _LEAST_REFERRED_BYTES:
        return None
    if token not in private:
        private[token] = Once(_map_privately, mapped.file, mapped.file.stamp(), start, size)
        _sent[token] = owner
        pins.append(owner)
    is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    return _load_read_only, (private[token], token, start, offset - start, is_fortran, *form)


def map_shared(file: File, size: int, what: str, copy: str) -> mmap.mmap:
    """Map at least `size` bytes of a file for writing. Views share one mapping, since each costs a descriptor."""
    refuse_if_far(what, copy)
    memory = _attached.get(file.key)
    if memory is None or memory.closed or len(memory) < size:
        if (descriptor := file.open(os.O_RDWR)) is None:
            raise SharingError.about(what, copy)
        try:
            memory = _attached[file.key] = mmap.mmap(descriptor, max(size, os.fstat(descriptor).st_size))
        finally:
            os.close(descriptor)
    return memory


def _map_privately(file: File, stamp: Stamp | None, start: int, size: int) -> mmap.mmap | None:
    if (descriptor := file.open(os.O_RDONLY, stamp)) is None:
        return None
    try:
        memory = mmap.mmap(descriptor, size, mmap.MAP_PRIVATE | _NO_RESERVE, offset=start)
    except (OSError, ValueError):
        return None
    finally:
        os.close(descriptor)
    _mappings[memory] = None
    return memory


def _load_shared(file: File, size: int, offset: int, is_writable: bool, *form: Any) -> Any:
    array = _view(map_shared(file, size, *_ARRAY), 0, offset, *form)
    array.flags.writeable = is_writable
    return array


def _load_read_only(memory: mmap.mmap | None, token: str, start: int, offset: int, is_fortran: bool, *form: Any) -> Any:
    import numpy

    kind, dtype, shape, strides, attributes = form
    is_memmap = issubclass(kind, numpy.memmap)
    if memory is not None:
        if is_memmap:
            attributes["mode"] = "c"
        return _view(memory, start, offset, *form)
    if (ask := ask_sender.get(None)) is None:
        raise SharingError.about("a read-only memmap", _ARRAY[1])
    step = -1 if is_fortran else 1
    data = ask(msgspec.msgpack.encode(_Request(token, offset, shape[::step], strides[::step], dtype.itemsize)))
    array = numpy.ndarray(shape, dtype, data, order="F" if is_fortran else "C")
    array = (array if array.flags.writeable and array.flags.aligned else array.copy("K")).view(kind)
    if attributes and not is_memmap:
        vars(array).update(attributes)
    return array


def _view(memory: mmap.mmap, start: int, offset: int, *form: Any) -> Any:
    import numpy

    kind, dtype, shape, strides, attributes = form
    if issubclass(kind, numpy.memmap):  # `flush` needs the mapping itself as the base.
        array = numpy.ndarray.__new__(kind, shape, dtype, memory, offset, strides)
        attributes.update(_mmap=memory, offset=start + offset + _extent(shape, strides)[0])
    else:
        array = numpy.ndarray(shape, dtype, memory, offset, strides).view(kind)
    if attributes:
        vars(array).update(attributes)
    return array


def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """Return the offsets of the lowest and the highest element, in bytes from the first element."""
    steps = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0)


def read_mapped(request: bytes) -> memoryview:
    """Return the elements of a read-only view that this process has sent. Any other request raises `ValueError`."""
    try:
        view = msgspec.msgpack.decode(request, type=_Request)
    except msgspec.DecodeError as error:
        raise ValueError(f"the request for a memmap is malformed: {error}") from None
    if (memory := _sent.get(view.token)) is None or memory.closed:
        raise ValueError("the memmap has been closed, or was never sent")
    before, after = _extent(view.shape, view.strides)
    is_inside = view.offset + before >= 0 and view.offset + after + view.itemsize <= len(memory)
    if not is_inside or min(view.itemsize, *view.shape, 1) < 1 or math.prod(view.shape) > sys.maxsize:
        raise ValueError("the request lies outside the memmap")
    array = sys.modules["numpy"].ndarray(view.shape, f"V{view.itemsize}", memory, view.offset, view.strides)
    return memoryview(array.ravel().view("u1"))


def reduce_segment(segment: Any, pins: list[Any]) -> Any:
    refuse_if_far(*_SEGMENT)
    pins.append(segment)
    file = File.at(f"/dev/shm{segment._name}", segment._fd)
    attributes = {name: value for name, value in vars(segment).items() if name not in _OF_THE_SEGMENT}
    return _load_segment, (type(segment), segment._name, file), attributes or None


def _load_segment(kind: Any, name: str, file: File) -> Any:
    refuse_if_far(*_SEGMENT)
    if (descriptor := file.open(os.O_RDWR)) is None:
        raise SharingError.about(*_SEGMENT)
    segment = kind.__new__(kind)
    _attach(segment, name, descriptor)
    return segment


def leave_attached_segments_alone(module: ModuleType) -> None:
    """Patch `multiprocessing.shared_memory`, so that `SharedMemory(name)` does not delete the segment at exit."""
    construct = module.SharedMemory.__init__

    @functools.wraps(construct)
    def __init__(self: Any, name: str | None = None, create: bool = False, size: int = 0, **options: Any) -> None:
        if create or name is None:
            construct(self, name, create, size, **options)
        else:
            _attach(self, f"/{name}", module._posixshmem.shm_open(f"/{name}", os.O_RDWR, mode=0o600))

    module.SharedMemory.__init__ = __init__


def _attach(segment: Any, name: str, descriptor: int) -> None:
    """Do what the constructor does, but skip the resource tracker, which Python before 3.13 has no option for."""
    segment._name, segment._fd, segment._track = name, descriptor, False
    segment._mmap = mmap.mmap(descriptor, 0)
    segment._size, segment._buf = len(segment._mmap), memoryview(segment._mmap)
    segment.unlink = functools.partial(_unlink, name)


def _unlink(name: str) -> None:
    from multiprocessing import resource_tracker

    sys.modules["_posixshmem"].shm_unlink(name)
    # The tracker knows the name only if this process made the segment, and complains when told to forget any other.
    if vars(resource_tracker._resource_tracker).get("_fd") is not None:
        resource_tracker.register(name, "shared_memory")
        resource_tracker.unregister(name, "shared_memory")
