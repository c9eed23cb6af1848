"""A digest of data that depends on its values alone, and not on how they lie in one process's memory.

A pickle would not do: it changes with a set's order, an array's strides, a table's chunks, and which equal objects
are one. Checkpoints store these digests, so a change to what is hashed needs a new checkpoint format.
"""

from __future__ import annotations

import copyreg
import hashlib
import sys
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from remote.calls.pickling import arrays
from remote.parallel.iteration.shards import PIECE_BYTES, is_a

_ATOMS = frozenset({type(None), bool, int, float, complex, str})
_BLOCK_ITEMS = 1024
_BLOCK_ROWS = 65_536


def fingerprint(data: Any) -> str:
    is_sequence = isinstance(data, Sequence) and not isinstance(data, range)
    return _Hasher({}).of(list(data) if is_sequence and type(data) is not list else data).hex()


class _Hasher:
    def __init__(self, enclosing: dict[int, int]) -> None:
        self._sha = hashlib.sha256()
        self._enclosing = enclosing
        """The depth of each object that encloses the present one. A cycle is hashed as that depth."""

    def of(self, value: Any) -> bytes:
        self._value(value)
        return self._sha.digest()

    def _say(self, *atoms: object) -> None:
        self._sha.update(ascii(atoms).encode())

    def _value(self, value: Any) -> None:
        if type(value) in _ATOMS:
            self._say(value)
        elif id(value) in self._enclosing:
            self._say("cycle", self._enclosing[id(value)])
        else:
            self._enclosing[id(value)] = len(self._enclosing)
            self._compound(value)
            del self._enclosing[id(value)]

    def _compound(self, value: Any) -> None:
        kind = type(value)
        if kind in (list, tuple):
            self._items(value)
        elif kind is dict or isinstance(value, set | frozenset):
            members = value.items() if kind is dict else value
            self._say("unordered", len(value))
            self._sha.update(b"".join(sorted(_Hasher(self._enclosing).of(member) for member in members)))
        elif kind in (bytes, bytearray) or kind.__name__ == "PickleBuffer":
            self._say("bytes", memoryview(value).nbytes)
            self._sha.update(value)
        elif is_a(value, "numpy", "ndarray"):
            self._array(value)
        elif is_a(value, "numpy", "generic"):
            self._array(sys.modules["numpy"].asarray(value))
        elif is_a(value, "pyarrow", "Table") or is_a(value, "pyarrow", "RecordBatch"):
            self._say("table", len(value), value.schema.names)
            for column in value.columns:
                self._column(column)
        elif is_a(value, "pyarrow", "Array") or is_a(value, "pyarrow", "ChunkedArray"):
            self._column(value)
        elif isinstance(value, type | FunctionType | BuiltinFunctionType | ModuleType):
            self._say("named", value.__name__)
        else:
            self._object(value)

    def _items(self, items: Sequence[Any]) -> None:
        self._say("items", len(items))
        for start in range(0, len(items), _BLOCK_ITEMS):
            block = items[start : start + _BLOCK_ITEMS]
            if _ATOMS.issuperset(map(type, block)):
                self._say(*block)
            else:
                for item in block:
                    self._value(item)

    def _object(self, value: Any) -> None:
        """Hash an object by the values from which pickle would rebuild it."""
        reducer = arrays.reducer_for(type(value)) or copyreg.dispatch_table.get(type(value))
        reduction: Any = reducer(value) if reducer else NotImplemented
        if reduction is NotImplemented:
            reduction = value.__reduce_ex__(4)
        self._say("object", type(value).__name__)
        if isinstance(reduction, str):
            self._say(reduction)
        else:
            self._items([*reduction[1:3], *(list(members or ()) for members in reduction[3:5])])

    def _array(self, array: Any) -> None:
        numpy = sys.modules["numpy"]
        if is_a(array, "numpy.ma", "MaskedArray"):
            self._array(numpy.ma.getmaskarray(array))
        array = numpy.asarray(array)
        self._say("array", array.shape, array.dtype.names or array.dtype.str)
        if array.dtype.names:  # the padding between fields holds anything
            for name in array.dtype.names:
                self._array(array[name])
        elif array.dtype.hasobject:
            self._items(array.ravel().tolist())
        elif array.nbytes:
            size = max(PIECE_BYTES // array.itemsize, 1)
            for block in numpy.nditer(array, ["external_loop", "buffered"], order="C", buffersize=size):
                for start in range(0, len(block), size):
                    self._sha.update(numpy.ascontiguousarray(block[start : start + size]).view("u1"))

    def _column(self, column: Any) -> None:
        self._say("column", len(column), str(column.type))
        for start in range(0, len(column), _BLOCK_ROWS):
            block = column.slice(start, _BLOCK_ROWS)
            self._block(block.combine_chunks() if is_a(block, "pyarrow", "ChunkedArray") else block)

    def _block(self, block: Any) -> None:
        import pyarrow
        from pyarrow import types

        kind = block.type
        if types.is_dictionary(kind):
            self._block(block.dictionary_decode())
        elif isinstance(kind, pyarrow.BaseExtensionType):
            self._block(block.storage)
        elif types.is_struct(kind):
            self._nulls(block)
            for field in block.flatten():
                self._block(field)
        elif types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
            self._block(block.value_lengths())
            self._column(block.flatten())
        elif types.is_integer(kind) or types.is_floating(kind) or (types.is_temporal(kind) and kind.bit_width <= 64):
            self._nulls(block)
            dense, width = block.drop_null(), kind.bit_width // 8  # what lies under a null is arbitrary
            if len(dense):
                self._sha.update(dense.buffers()[1].slice(dense.offset * width, len(dense) * width))
        else:
            self._items(block.to_pylist())

    def _nulls(self, block: Any) -> None:
        self._say(block.null_count)
        if block.null_count:
            self._sha.update(bytes(block.is_null().to_pylist()))
