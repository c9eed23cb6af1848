"""Checkpoints, and the fingerprints by which they know their data."""

import collections
import datetime
import os
import shutil
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from remote.parallel.iteration import checkpoint
from remote.parallel.iteration.checkpoint import Checkpoint, Result
from remote.parallel.iteration.fingerprint import fingerprint

SAMPLE = Path(__file__).parent / "samples/format_1.checkpoint"
SAMPLE_DATA = [
    np.arange(6.0).reshape(3, 2),
    pa.table({"n": [1, None], "word": ["é", None], "list": [[1.5], []], "pair": [{"a": True}, None]}),
    {"set": {1, "two"}, "bytes": b"3", "range": range(4), "object": SimpleNamespace(x=5.0)},
]


def resume(path, data="data"):
    store = Checkpoint(path)
    store.open()
    return store.resume(data)


def save(path, state="state"):
    store = Checkpoint(path)
    store.prepare()
    store.save("data", Result(state, "total", 3, False))
    return path


def test_a_file_of_format_1_still_opens_and_knows_its_data(tmp_path):
    stored = resume(shutil.copy(SAMPLE, tmp_path), fingerprint(SAMPLE_DATA))
    assert stored.state["centres"].tolist() == [[0.5, 1.5], [2.5, 3.5]]
    assert (stored.total, stored.rounds, stored.converged) == (collections.Counter(rows=3), 7, False)


def test_no_file_or_an_empty_one_is_a_fresh_start(tmp_path):
    assert resume(tmp_path / "run") is None
    (tmp_path / "run").touch()
    assert resume(tmp_path / "run") is None


def test_every_cut_and_every_changed_byte_is_refused(tmp_path):
    path = save(tmp_path / "run")
    whole = path.read_bytes()
    for at in range(1, len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=f"the checkpoint {path} "):
                resume(path)


@pytest.mark.parametrize(
    ("content", "text"), [(b"x,y\n1,2\n", "some other kind of file"), (b"xparl checkpoint 2\n", "from a later xparl")]
)
def test_another_kind_of_file_is_refused_and_kept(content, text, tmp_path):
    (tmp_path / "run").write_bytes(content)
    with pytest.raises(ValueError, match=text):
        resume(tmp_path / "run")
    assert (tmp_path / "run").read_bytes() == content
    with pytest.raises(ValueError, match="is a folder"):
        resume(tmp_path)


def test_a_failed_write_leaves_the_last_round_and_no_draft(tmp_path, monkeypatch):
    def full(fd):
        raise OSError(28, "No space left on device")

    path = save(tmp_path / "run[1]")
    (tmp_path / ".run[1].0123abcd.part").write_text("from a program that was killed")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"cannot write the checkpoint .*No space"):
        save(path, "later")
    assert resume(path).state == "state" and list(tmp_path.iterdir()) == [path]


def test_stored_code_is_refused_by_another_python_and_plain_values_are_not(tmp_path, monkeypatch):
    plain, code = save(tmp_path / "plain"), save(tmp_path / "code", collections.defaultdict(lambda: 5))
    assert resume(code).state["any"] == 5
    monkeypatch.setattr(checkpoint, "_PYTHON", "3.99")
    assert resume(plain).state == "state"
    with pytest.raises(ValueError, match="holds code for Python"):
        resume(code)


def test_a_class_that_is_gone_is_named(tmp_path, monkeypatch):
    path = save(tmp_path / "run", collections.Counter())
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"cannot be loaded.*Counter"):
        patch.delattr(collections, "Counter")
        resume(path)


def cycle(value):
    items = [value]
    items.append(items)
    return items


def test_a_fingerprint_ignores_how_values_lie_in_memory():
    grid, row = np.arange(2_000_000.0).reshape(-1, 4)[:, ::2], [1.5, "a"]
    table = pa.table({"n": [1, None, 3], "word": ["a", None, "b"], "list": [[1], None, [2, 3]]})
    hidden = [pa.array(np.array([1, under]), mask=np.array([False, True])) for under in (2, 3)]
    padded = [np.full(16, filling, "u1").view(np.dtype("u1,f8", align=True)) for filling in (0, 1)]
    padded[1][:] = 0, 0
    alike = [
        (grid, grid.copy(), np.asfortranarray(grid)),
        (table, pa.concat_tables([table[:1], table[1:]]), pa.concat_tables([table, table]).combine_chunks()[3:]),
        ([row, row], (row, list(row)), collections.deque([row, row])),
        ([{0, 8}, {"a": 1, "b": 2}], [{8, 0}, {"b": 2, "a": 1}]),
        (cycle(1), cycle(1)),
        hidden,
        padded,
    ]
    assert [len(set(map(fingerprint, forms))) for forms in alike] == [1] * len(alike)


def test_a_fingerprint_tells_different_data_apart():
    long = np.zeros(1_000_000)
    columns = [[1, None], [None, 1], [1.0, None], ["a", "bc"], ["ab", "c"], [[1], [2, 3]], [[1, 2], [3]], [[]], [None]]
    columns += [[{"a": 1}], [{"a": 2}], [True], [False], [Decimal(1)], [Decimal(2)], [0] * 70_000, [0] * 69_999 + [1]]
    columns += [[datetime.date(2024, 1, day)] for day in (1, 2)]
    columns += [pa.array([word]).dictionary_encode() for word in "ab"]
    items = [1, 1.0, "1", b"1", [1], {1: 2}, {2: 1}, {1}, cycle(1), cycle(2), np.float32(1), np.float32(2), min, max]
    items += [SimpleNamespace(x=1), SimpleNamespace(x=2), Path("a"), Path("b"), [[1], 2], [[1, 2]]]
    items += [collections.OrderedDict(a=1), collections.OrderedDict(a=2), collections.Counter("a")]
    different = [
        *(long, long.reshape(-1, 2), long.view("i8"), np.append(long[1:], 1), range(3), range(4)),
        *(np.ma.array([1, 2], mask=mask) for mask in ([0, 1], [1, 0])),
        *(np.array([value], object) for value in "ab"),
        *(pa.table({"x": column}) for column in columns),
        pa.table({"y": [True]}),
        *([item] for item in items),
    ]
    assert len(set(map(fingerprint, different))) == len(different)
