"""Every row reaches exactly one shard, in order, from memory and from Parquet files."""

import collections
import functools
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from remote.calls.pickling import values
from remote.parallel.iteration import parquet, shards


def assemble(pieces):
    """As the actor does, after the journey."""
    arrived = (values.load(values.dump_whole(tuple(piece))) for piece in pieces)
    return functools.reduce(lambda part, piece: piece[0](part, *piece[1]), arrived, None)


def parts(data, count):
    return [assemble(shards.cutter_of(data)(rows)) for rows in shards.divide(range(len(data)), count)]


def read(data, count=1, home=""):
    listing = parquet.survey(parquet.paths_in(data), str(home))
    return [assemble(listing.pieces(rows)) for rows in shards.divide(range(listing.rows), count)]


def write(path, row_group_size=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return path


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(shards, "PIECE_BYTES", 40)


GRID = np.arange(70.0).reshape(10, 7)
ARRAYS = {
    "strided": GRID[::-1, ::2],
    "fortran": np.asfortranarray(GRID),
    "no rows": GRID[:0],
    "no columns": GRID[:, :0],
    "objects": np.array([None, "a", (1,)], object),
    "records": np.array([(1, "a"), (2, "bc")], "i2,U2"),
    "masked": np.ma.masked_greater(GRID, 30),
    "times": np.arange(9).astype("datetime64[D]"),
}


@pytest.mark.parametrize("count", [1, 3, 12])
@pytest.mark.parametrize("name", ARRAYS)
def test_an_arrays_parts_are_those_of_array_split(name, count, small_pieces):
    for part, expected in zip(parts(ARRAYS[name], count), np.array_split(ARRAYS[name], count), strict=True):
        assert (type(part), part.dtype, part.shape) == (type(expected), expected.dtype, expected.shape)
        assert part.tolist() == expected.tolist() and part.flags.c_contiguous and part.flags.writeable


@pytest.mark.parametrize("count", [1, 3, 60])
def test_a_tables_parts_keep_its_schema(count, small_pieces):
    words = pa.array([f"a word that is long {n % 3}" for n in range(50)])
    columns = {"n": range(50), "word": words, "kind": words.dictionary_encode(), "view": words.cast(pa.string_view())}
    table = pa.table(columns, metadata={"unit": "m"})
    for data in (table, table.to_batches()[0], table.select(["n"])):
        found = parts(data, count)
        assert all(part.schema.equals(data.schema, check_metadata=True) for part in found)
        assert [row for part in found for row in part.to_pylist()] == data.to_pylist()


def test_a_sequences_parts_are_lists_and_a_ranges_are_ranges():
    assert parts(collections.deque("abcde"), 2) == [["a", "b", "c"], ["d", "e"]]
    assert parts(range(0, 10**12, 2), 2) == [range(0, 10**12 // 2, 2), range(10**12 // 2, 10**12, 2)]


@pytest.mark.parametrize("data", [b"x.parquet", {1, 2}, iter([1]), np.array(1), None])
def test_what_has_no_rows_is_refused(data):
    with pytest.raises(TypeError, match="data must be"):
        shards.cutter_of(data)


@pytest.mark.parametrize("kind", ["strided", "mapped", "table"])
def test_no_piece_copies_or_carries_more_than_its_rows(kind, tmp_path):
    mapped = np.memmap(tmp_path / "rows", "f8", "w+", shape=(2_000_000, 2))
    data = {"strided": mapped[:, 0], "mapped": mapped, "table": pa.table({"x": np.zeros(2_000_000)})[5:]}[kind]
    tracemalloc.start()
    try:
        for piece in shards.cutter_of(data)(range(len(data))):
            body, buffers = values.dump(tuple(piece))
            assert len(body) < 4096 and sum(map(len, buffers)) < 1.1 * shards.PIECE_BYTES
            del buffers
        assert tracemalloc.get_traced_memory()[1] < 1.5 * shards.PIECE_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", [pa.string_view(), pa.binary_view()])
def test_a_part_of_a_column_of_views_carries_only_its_own_text(kind):
    table = pa.table({"text": pa.array([f"{row:0100}" for row in range(10_000)], kind)})
    part = parts(table, 10)[3]
    assert part.equals(table.slice(3000, 1000)) and part.get_total_buffer_size() < table.nbytes / 5


def test_only_spelling_tells_paths_from_items():
    assert parquet.paths_in("data") == parquet.paths_in(Path("data")) == ["data"]
    assert parquet.paths_in(("a.parquet", Path("b.PQ"))) == ["a.parquet", "b.PQ"]
    for items in ([], ["a", "b"], [Path(__file__)], [("a.parquet",)], collections.UserList(["a.parquet"])):
        assert parquet.paths_in(items) is None
    with pytest.raises(ValueError, match=r"both 'a\.parquet'.*'_SUCCESS'"):
        parquet.paths_in(["_SUCCESS", "a.parquet"])
    for path in ("", "s3://bucket/a.parquet"):
        with pytest.raises(ValueError, match="a path on the workers' disks"):
            parquet.paths_in(path)


@pytest.mark.parametrize("count", [1, 2, 7, 30])
def test_files_are_split_evenly_whatever_their_sizes_and_row_groups(count, tmp_path):
    for name, rows in {"a": range(17), "b": range(0), "c": range(17, 18), "d": range(18, 25)}.items():
        write(tmp_path / f"{name}.parquet", 5, x=pa.array(rows, pa.int64()))
    expected = [part.tolist() for part in np.array_split(np.arange(25), count)]
    assert [part["x"].to_pylist() for part in read(tmp_path, count)] == expected


def test_a_row_group_larger_than_a_batch_is_split_too(tmp_path):
    found = read(write(tmp_path / "x.parquet", x=np.arange(200_000)), 3)
    assert [len(part) for part in found] == [66_667, 66_667, 66_666]
    np.testing.assert_array_equal(pa.concat_tables(found)["x"], np.arange(200_000))


def test_folders_globs_and_lists_name_the_files_that_users_expect(tmp_path, monkeypatch):
    folder = tmp_path / "run [1]"
    for number, name in enumerate(["a.parquet", "b.parquet.gzip", "sub/c.parquet", "_temporary/d.parquet", ".e.pq"]):
        write(folder / name, x=[number])
    for name in ("_SUCCESS", "README.md"):
        (folder / name).write_text("notes")
    monkeypatch.setenv("HOME", str(folder))

    def numbers(data):
        return read(data, home=folder)[0]["x"].to_pylist()

    assert numbers(folder) == numbers("~") == numbers("*") == numbers("**") == [0, 1, 2]
    assert numbers("**/*.parquet") == [0, 2]
    assert numbers(["sub/*.parquet", folder / "a.parquet"]) == [2, 0]
    assert numbers("_temporary") == numbers("_temporary/*") == [3]


def test_a_relative_path_is_the_clients_or_else_a_shipped_file(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "actor/x.parquet", x=["shipped"]).parent)
    assert read("x.parquet", home=tmp_path)[0]["x"].to_pylist() == ["shipped"]
    write(tmp_path / "x.parquet", x=["the client's"])
    assert read("x.parquet", home=tmp_path)[0]["x"].to_pylist() == ["the client's"]


def test_a_partitioned_folder_gets_its_columns_back(tmp_path):
    table = pa.table({"x": [1, 2, 3], "year": [2023, 2024, 2024], "city": ["São Paulo", "a/b", None]})
    pq.write_to_dataset(table, tmp_path / "seed=1", partition_cols=["year", "city"])
    found = pa.concat_tables(read(tmp_path / "seed=1", 4))
    assert found.sort_by("x").to_pylist() == table.to_pylist()


def test_files_may_differ_in_column_order_and_in_a_column_of_nulls(tmp_path):
    write(tmp_path / "a.parquet", x=[1], y=[None])
    write(tmp_path / "b.parquet", y=["b"], x=[2])
    assert pa.concat_tables(read(tmp_path, 2)).to_pydict() == {"x": [1, 2], "y": [None, "b"]}


@pytest.mark.parametrize("other", [{"x": ["text"]}, {"y": [1]}, {"x": [1], "y": [1]}])
def test_mismatched_files_are_named_with_the_column(other, tmp_path):
    write(tmp_path / "a.parquet", x=[1])
    write(tmp_path / "b.parquet", **other)
    with pytest.raises(ValueError, match=r"a\.parquet and .*b\.parquet do not match: .*\b[xy]\b"):
        read(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: b"x\n1\n", lambda data: data[:-9], lambda data: data[:4] + bytes(40) + data[44:]],
    ids=["empty", "csv", "cut short", "zeroed page"],
)
def test_a_damaged_file_is_named_and_never_skipped(damage, tmp_path):
    write(tmp_path / "a.parquet", x=range(100))
    path = write(tmp_path / "b.parquet", x=range(100))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"b\.parquet on .* is damaged"):
        read(tmp_path)


def test_a_missing_repeated_or_replaced_file_is_named(tmp_path):
    for nothing in (tmp_path, tmp_path / "*.parquet", tmp_path / "x.parquet"):
        with pytest.raises(FileNotFoundError, match=f"no Parquet file at {tmp_path}"):
            read(nothing)
    path = write(tmp_path / "x.parquet", x=[1])
    with pytest.raises(ValueError, match=r"x\.parquet twice"):
        read([path, tmp_path / "*.parquet"])
    listing = parquet.survey([str(path)], "")
    write(path, x=[2])
    with pytest.raises(ValueError, match=r"x\.parquet on .* has changed"):
        assemble(listing.pieces(range(1)))
    os.remove(path)
    with pytest.raises(FileNotFoundError, match=r"x\.parquet is missing"):
        assemble(listing.pieces(range(1)))
