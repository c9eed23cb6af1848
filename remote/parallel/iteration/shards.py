"""Users' data as rows: how it is divided into shards, and how a shard's part gets to its actor."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from remote.calls.pickling import arrays, shared_files
from remote.resources import MIB

PIECE_BYTES = 4 * MIB
"""Rows that do not lie side by side in memory are copied to be sent, so they go a piece at a time."""
_SEQUENCE_PIECES = 8
"""A sequence is cut into this many pieces in all. Its items' sizes are unknown, and what they share goes with each."""


class Piece(NamedTuple):
    """In the actor, `add(part, *arguments)` gives the part with this piece in it. The part begins as None."""

    add: Callable[..., Any]
    arguments: tuple[Any, ...]


Cutter = Callable[[range], Iterator[Piece]]
"""Gives at least one piece, even for no rows."""


def divide(rows: range, count: int) -> list[range]:
    """Neighbouring ranges whose lengths differ by one at most, the longer ones first."""
    size, extra = divmod(len(rows), count)
    bounds = [rows.start + size * number + min(number, extra) for number in range(count + 1)]
    return list(itertools.starmap(range, itertools.pairwise(bounds)))


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the program has not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def cutter_of(data: Any) -> Cutter:
    """Return the cutter for data that is in the client's memory."""
    if is_a(data, "numpy", "ndarray") and data.ndim:
        array = data.view(sys.modules["numpy"].ndarray) if is_a(data, "numpy", "memmap") else data
        return lambda rows: _array_pieces(array[rows.start : rows.stop])
    if is_a(data, "pyarrow", "Table") or is_a(data, "pyarrow", "RecordBatch"):
        table = data if is_a(data, "pyarrow", "Table") else sys.modules["pyarrow"].Table.from_batches([data])
        return lambda rows: _table_pieces(table.slice(rows.start, len(rows)))
    if isinstance(data, range):
        return lambda rows: iter([Piece(_whole, (data[rows.start : rows.stop],))])
    if isinstance(data, Sequence) and not isinstance(data, bytes | bytearray | memoryview):
        return lambda rows: _sequence_pieces(data, rows)
    kind = "an array with no dimensions" if is_a(data, "numpy", "ndarray") else type(data).__name__
    raise TypeError(
        f"data must be a NumPy array, an Arrow table, a sequence, or the path of Parquet files, not {kind}. "
        "Convert it first, as with list(data), numpy.asarray(data) or pyarrow.table(data)"
    )


def _runs(rows: range, count: float) -> list[range]:
    return divide(rows, max(1, min(len(rows), math.ceil(count))))


def _whole(_: None, part: Any) -> Any:
    return part


def _array_pieces(array: Any) -> Iterator[Piece]:
    for run in _runs(range(len(array)), array.nbytes / PIECE_BYTES):
        yield Piece(_add_to_array, (_unmapped(array[run.start : run.stop]), run.start, len(array)))


class _Copied:
    """Loads as a copy of the array. A piece of a memmap would otherwise be sent as shared memory."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        return arrays.reduce_ndarray(self._array)


def _unmapped(piece: Any) -> Any:
    return _Copied(piece) if shared_files.mapping_under(piece, sys.modules["numpy"].ndarray) else piece


def _add_to_array(part: Any, piece: Any, start: int, length: int) -> Any:
    import numpy

    if part is None:
        part = numpy.empty_like(piece, order="C", shape=(length, *piece.shape[1:]))
    part[start : start + len(piece)] = piece
    return part


def _table_pieces(table: Any) -> Iterator[Piece]:
    import pyarrow

    # A slice of views would take along the other rows' text too, so it travels as plain text.
    plain = {"string_view": pyarrow.large_string(), "binary_view": pyarrow.large_binary()}
    fields = [field.with_type(plain.get(str(field.type), field.type)) for field in table.schema]
    schema = None if fields == list(table.schema) else table.schema

    def cut(rows: range) -> Any:
        piece = table.slice(rows.start, len(rows))
        return piece if schema is None else piece.cast(pyarrow.schema(fields))

    # Every piece carries each column's whole dictionary, so that its codes mean the same in every shard.
    carried = cut(range(1)).nbytes
    for run in _runs(range(len(table)), table.nbytes / max(PIECE_BYTES, 4 * carried)):
        yield Piece(_add_to_table, (cut(run), schema))


def _add_to_table(part: Any, piece: Any, schema: Any) -> Any:
    import pyarrow

    piece = piece if schema is None else piece.cast(schema)
    return piece if part is None else pyarrow.concat_tables([part, piece])


def _sequence_pieces(items: Sequence[Any], rows: range) -> Iterator[Piece]:
    for run in _runs(rows, _SEQUENCE_PIECES * len(rows) / max(len(items), 1)):
        yield Piece(_add_to_list, ([items[row] for row in run],))


def _add_to_list(part: list[Any] | None, piece: list[Any]) -> list[Any]:
    if part is None:
        return piece
    part += piece
    return part
