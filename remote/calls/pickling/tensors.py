"""Pickles dense torch tensors so that they keep their strides, and views of one storage still share a storage."""

from __future__ import annotations

import math
import mmap
import sys
from pickle import PickleBuffer
from typing import Any, NamedTuple

from remote.calls.pickling import arrays, shared_files, storages
from remote.calls.pickling.shared_files import Once
from remote.system.same_file import File

_SHARED = "a tensor in shared memory", "x.clone(), or copy.deepcopy(x) for a model"
_TINY_BYTES = 4096
_MOST_WASTE = 4
_HUGE_BYTES = 4 << 20


class _View(NamedTuple):
    """Where a tensor lies in its storage. Strides are in elements, and the rest is in bytes."""

    start: int
    end: int
    size: int  # An upper limit on the size of the tensor's distinct elements.
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> _View:
        itemsize, shape, strides = tensor.element_size(), tuple(tensor.shape), tensor.stride()
        span = count = 1
        for length, stride in zip(shape, strides, strict=True):
            if stride:
                span += (length - 1) * stride
                count *= length
        start = tensor.storage_offset() * itemsize
        return cls(start, start + span * itemsize, min(span, count) * itemsize, itemsize, shape, strides)


_Place = tuple[Once | None, int, tuple[int, ...]]
"""The storage that the receiver makes, and a tensor's offset and strides in it."""


class _Storage(NamedTuple):
    storage: Any
    shared: Once | None
    places: dict[_View, _Place]


class Views:
    """The tensors of one value. Each gets a storage of its own, until `join` has found those that must share one."""

    def __init__(self) -> None:
        self._storages: dict[int, _Storage] = {}

    def reduce(self, tensor: Any, pins: list[Any], shares: bool) -> Any:
        """Reduce a tensor. Return None for a kind of tensor that has no strides, or that defines its own pickling."""
        torch = sys.modules["torch"]
        kind = type(tensor)
        is_plain = kind is torch.Tensor or kind is torch.nn.Parameter
        if not (is_plain or _is_thin_subclass(kind)) or not _is_dense(tensor):
            return None
        grad = tensor.grad if tensor.is_leaf else None
        if tensor.numel():
            storage, view = tensor.untyped_storage(), _View.of(tensor)
            if view.end > storage.nbytes():
                raise ValueError("the tensor's storage has been freed")
            if (known := self._storages.get(storage._cdata)) is None:
                shared = _share(storage) if shares and tensor.is_cpu else None
                known = self._storages[storage._cdata] = _Storage(storage, shared, {})
            place: _Place | None
            if known.shared:
                pins.append(storage)
                place = known.shared, tensor.storage_offset(), view.strides
                grad = None  # Each process computes its own gradients, as under torch.multiprocessing.
            elif (place := known.places.get(view)) is None:
                place = known.places[view] = _place_alone(storage, view)
        else:
            place = None, 0, tensor.stride()
        if grad is not None and (grad.shape, grad.dtype) != (tensor.shape, tensor.dtype):
            grad = None  # The gradient dates from before `data` was replaced, and torch would refuse it.
        bits = tensor.is_conj(), tensor.is_neg(), tensor.requires_grad
        state = vars(tensor) if is_plain else torch._utils._get_obj_state(tensor)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return _load_view, (kind, *place, dtype, tuple(tensor.shape), *bits, grad, state)

    def join(self) -> bool:
        """Give the views of one storage a common storage. Return whether the value must be pickled again for that."""
        joined = False
        for known in self._storages.values():
            if len(known.places) > 1:
                for group in _groups(sorted(known.places)):
                    start = group[0].start - group[0].start % max(view.itemsize for view in group)
                    block = _block(known.storage, start, max(view.end for view in group))
                    for view in group:
                        known.places[view] = block, (view.start - start) // view.itemsize, view.strides
                    joined = True
        return joined


def _is_thin_subclass(kind: Any) -> bool:
    base = sys.modules["torch"].Tensor
    return kind.__reduce_ex__ is base.__reduce_ex__ and kind.__torch_dispatch__ is base.__torch_dispatch__


def _is_dense(tensor: Any) -> bool:
    is_strided = tensor.layout is sys.modules["torch"].strided and not (tensor.is_quantized or tensor.is_nested)
    return is_strided and (tensor.is_cpu or tensor.is_cuda) and "numpy" in sys.modules


def _is_worth_sending(span: int, size: int) -> bool:
    return span <= max(_MOST_WASTE * size, _TINY_BYTES)


def _groups(views: list[_View]) -> list[list[_View]]:
    """Return the groups of views that travel in one block. `views` are the sorted views of one storage."""
    if _fill_their_span(views):
        return [views]
    runs: list[list[_View]] = []
    end = 0
    for view in views:
        if view.start >= end:
            runs.append([])
        runs[-1].append(view)
        end = max(end, view.end)
    return [run for run in runs if len(run) > 1 and (_fill_their_span(run) or _have_common_elements(run))]


def _fill_their_span(views: list[_View]) -> bool:
    return _is_worth_sending(max(view.end for view in views) - views[0].start, sum(view.size for view in views))


def _have_common_elements(views: list[_View]) -> bool:
    """Whether any views overlap, which interleaved columns do not. The views are sparse, so listing them is cheap."""
    numpy = sys.modules["numpy"]
    unit = min(view.itemsize for view in views)
    listed = []
    for view in views:
        if view.size == view.end - view.start:  # Sliding windows would list each element many times.
            offsets = numpy.arange(view.start, view.end, unit)
        else:
            offsets = numpy.arange(view.start, view.start + view.itemsize, unit)
            for length, stride in zip(view.shape, view.strides, strict=True):
                if stride:
                    offsets = (numpy.arange(length)[:, None] * (stride * view.itemsize) + offsets).ravel()
        listed.append(offsets)
    ordered = numpy.sort(numpy.concatenate(listed))
    return bool((ordered[1:] == ordered[:-1]).any())


def _place_alone(storage: Any, view: _View) -> _Place:
    if _is_worth_sending(view.end - view.start, view.size):
        return _block(storage, view.start, view.end), 0, view.strides
    torch = sys.modules["torch"]
    order = sorted((axis for axis, stride in enumerate(view.strides) if stride), key=lambda axis: -view.strides[axis])
    shape = [view.shape[axis] for axis in order]
    unit = min(view.itemsize, 8)  # Integers of this size are copied bit for bit, whatever the real dtype is.
    parts = view.itemsize // unit
    source = torch.empty(0, dtype=getattr(torch, f"int{8 * unit}"), device=storage.device)
    source.set_(storage, view.start // unit, [*shape, parts], [*(view.strides[axis] * parts for axis in order), 1])
    compact = source.contiguous().untyped_storage()
    strides = [0] * len(view.shape)
    for position, axis in enumerate(order):
        strides[axis] = math.prod(shape[position + 1 :])
    return _block(compact, 0, compact.nbytes()), 0, tuple(strides)


def _block(storage: Any, start: int, end: int) -> Once:
    if storage.device.type != "cpu":
        torch = sys.modules["torch"]
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        storage, start, end = whole[start:end].cpu().untyped_storage(), 0, end - start
    return Once(_load_storage, PickleBuffer(arrays.bytes_of(storage, start, end)))


def _share(storage: Any) -> Once | None:
    if (found := storages.describe(storage)) is None:
        return None
    shared_files.refuse_if_far(*_SHARED)
    if isinstance(found, storages.Shared):
        return Once(_load_shared_storage, found)
    return Once(_load_mapped_storage, found.file, storage.data_ptr() - found.origin, storage.nbytes())


def _load_storage(buffer: Any) -> Any:
    """Copy the buffer into a new storage, since torch cannot resize memory that it has borrowed."""
    import ctypes

    import torch

    data = memoryview(buffer)
    storage = torch.UntypedStorage(len(data), device="cpu")
    if len(data) >= _HUGE_BYTES and sys.platform == "linux":  # Small fresh pages would cost more than the copy.
        address = storage.data_ptr()
        first_page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(first_page, ctypes.c_size_t(len(data)), mmap.MADV_HUGEPAGE)
    arrays.bytes_of(storage, 0, len(data))[:] = data
    return storage


def _load_shared_storage(shared: storages.Shared) -> Any:
    shared_files.refuse_if_far(*_SHARED)
    if (storage := storages.attach(shared)) is None:
        raise shared_files.SharingError.about(*_SHARED)
    return storage


def _load_mapped_storage(file: File, offset: int, size: int) -> Any:
    import torch

    memory = shared_files.map_shared(file, offset + size, *_SHARED)
    return torch.frombuffer(memory, dtype=torch.uint8, offset=offset, count=size).untyped_storage()


def _load_view(
    kind: Any,
    storage: Any,
    offset: int,
    strides: tuple[int, ...],
    dtype: str,
    shape: tuple[int, ...],
    is_conj: bool,
    is_neg: bool,
    requires_grad: bool,
    grad: Any,
    state: Any,
) -> Any:
    import torch

    tensor = torch.empty(0, dtype=getattr(torch, dtype), device="cpu")
    tensor.set_(tensor.untyped_storage() if storage is None else storage, offset, shape, strides)
    if is_conj:
        torch._C._set_conj(tensor, True)
    if is_neg:
        torch._C._set_neg(tensor, True)
    if kind is torch.Tensor:
        tensor.requires_grad = requires_grad
    else:
        tensor = torch.Tensor._make_subclass(kind, tensor, requires_grad)
    if grad is not None:
        tensor.grad = grad
    if state and getattr(kind, "__setstate__", None) is not torch.Tensor.__setstate__:
        tensor.__setstate__(state)
    elif state:
        torch._utils._set_obj_state(tensor, state)
    return tensor
