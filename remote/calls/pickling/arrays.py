"""Pickles NumPy arrays, torch tensors and Arrow data so that only the bytes in view travel, and load as writable.

No library is imported here until one of its values is met. Most tensors are pickled by `tensors.py`, which keeps their
layout. This module gives a tensor the same form whatever its layout, which a checkpoint's fingerprint needs.
"""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable
from pickle import PickleBuffer
from types import SimpleNamespace
from typing import Any

from remote.calls.stream import INLINE_BYTES

_ARROW_KINDS = ("Table", "RecordBatch", "ChunkedArray", "Array")
_PICKLE_END = pickle.TUPLE3 + pickle.REDUCE + pickle.STOP


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    modules = sys.modules
    if kind is getattr(modules.get("numpy"), "ndarray", None):
        return reduce_ndarray
    if issubclass(kind, getattr(modules.get("torch"), "Tensor", ())):
        return reduce_tensor
    if kind.__module__ == "pyarrow.lib" and any(base.__name__ in _ARROW_KINDS for base in kind.__mro__):
        return _reduce_arrow
    return None


def _writable(buffer: Any) -> Any:
    """Return a writable buffer. Pickle keeps a source's read-only mark, but the receiver owns its copy."""
    if type(buffer) is memoryview:
        buffer = buffer.obj
    return bytearray(buffer) if type(buffer) is bytes else buffer


def reduce_ndarray(array: Any) -> Any:
    dtype, flags = array.dtype, array.flags
    if dtype.hasobject or not array.nbytes:
        return array.__reduce__()
    order = "F" if flags.f_contiguous and not flags.c_contiguous else "C"
    flat = array.ravel(order).view("u1")
    return _load_ndarray, (PickleBuffer(flat), dtype.str if dtype.isbuiltin == 1 else dtype, array.shape, order)


def _load_ndarray(buffer: Any, dtype: Any, shape: tuple[int, ...], order: str) -> Any:
    import numpy

    return numpy.ndarray(shape, dtype, _writable(buffer), order=order)


def dump_small(value: Any) -> bytes | None:
    """Return the pickle of a small array of numbers that owns its memory, such as an observation, or else None.

    Equal shapes and types give pickles that differ only in the array's bytes, so no pickler has to run.
    """
    if type(value) is not getattr(sys.modules.get("numpy"), "ndarray", None) or value.base is not None:
        return None
    dtype, size = value.dtype, value.nbytes
    if dtype.isbuiltin == 1 and dtype.kind in "biufc" and 0 < size < INLINE_BYTES and value.flags.c_contiguous:
        return b"".join((_pickle_start(value.shape, dtype, size), value, _PICKLE_END))
    return None


@functools.lru_cache(maxsize=256)
def _pickle_start(shape: tuple[int, ...], dtype: Any, size: int) -> bytes:
    """Return the pickle of `numpy.ndarray(shape, dtype, bytearray(...))`, up to the array's bytes."""
    shape_and_type = b"".join(pickle.dumps(each, 2)[2:-1] for each in (shape, dtype.str))  # without PROTO and STOP
    function = pickle.PROTO + b"\5" + pickle.GLOBAL + b"numpy\nndarray\n"
    return function + shape_and_type + pickle.BYTEARRAY8 + size.to_bytes(8, "little")


def bytes_of(storage: Any, start: int, end: int) -> Any:
    """Return an array over part of a torch storage. `Tensor.numpy` would make the storage unresizable for good."""
    import numpy

    if end > storage.nbytes() or not storage.data_ptr():
        raise ValueError("the tensor has no data in its storage")
    interface = {"data": (storage.data_ptr() + start, False), "shape": (end - start,), "typestr": "|u1", "version": 3}
    return numpy.asarray(SimpleNamespace(__array_interface__=interface, kept_alive=storage))


def reduce_tensor(tensor: Any) -> Any:
    import torch

    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return NotImplemented
    is_parameter = type(tensor) is torch.nn.Parameter
    plain = is_parameter or type(tensor) is torch.Tensor
    dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if plain and dense and not tensor.numel():  # An empty view would take its whole storage along.
        tensor = torch.empty_like(tensor, device="cpu", requires_grad=tensor.requires_grad)
        return (torch.nn.Parameter(tensor, tensor.requires_grad) if is_parameter else tensor).__reduce_ex__(5)
    if not (plain and dense and "numpy" in sys.modules):
        return NotImplemented if tensor.is_cpu else tensor.cpu().__reduce_ex__(5)
    data = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    start = data.storage_offset() * data.element_size()
    flat = bytes_of(data.untyped_storage(), start, start + data.numel() * data.element_size())
    arguments = PickleBuffer(flat), tensor.dtype, tuple(tensor.shape), tensor.requires_grad, is_parameter
    return _load_tensor, (*arguments, vars(tensor))


def _load_tensor(
    buffer: Any, dtype: Any, shape: tuple[int, ...], requires_grad: bool, is_parameter: bool, attributes: dict[str, Any]
) -> Any:
    import torch

    tensor = torch.frombuffer(_writable(buffer), dtype=dtype).reshape(shape).detach()
    tensor = torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _reduce_arrow(data: Any) -> Any:
    """Pickle a slice in Arrow's IPC format. Arrow's own pickling saves a copy, but sends all of the slice's parent."""
    import pyarrow

    if data.get_total_buffer_size() <= 1.1 * data.nbytes + 4096:
        return NotImplemented
    kind = next(name for name in _ARROW_KINDS if isinstance(data, getattr(pyarrow, name)))
    if kind == "ChunkedArray":
        data = pyarrow.table([data], ["values"])
    elif kind == "Array":
        data = pyarrow.record_batch([data], ["values"])
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, data.schema) as writer:
        writer.write(data)
    return _load_arrow, (PickleBuffer(sink.getvalue()), kind)


def _load_arrow(buffer: Any, kind: str) -> Any:
    import pyarrow

    reader = pyarrow.ipc.open_stream(pyarrow.py_buffer(buffer))
    data = reader.read_all() if kind in ("Table", "ChunkedArray") else reader.read_next_batch()
    return data if kind in ("Table", "RecordBatch") else data.column(0)
