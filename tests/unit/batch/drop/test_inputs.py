"""Which files count as inputs, when they are ready, and what their results are called."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remote.batch.drop.inputs import InputStamp, Settling, being_written
from remote.batch.drop.layout import Layout


@pytest.mark.parametrize(
    ("pattern", "name", "result"),
    [
        ("*.mx3", "x.mx3", "x.out"),
        ("run_*.mx3", "run_0.5.mx3", "run_0.5.out"),
        ("*", "x.mx3", "x.mx3.out"),
        ("*.mx[34]", "x.mx3", "x.mx3.out"),
        ("x.*", "x.mx3", "x.mx3.out"),
        ("*.out", "x.out", "x.out.out"),
        ("*[a.]b", "x.b", "x.b.out"),
    ],
)
def test_the_extension_is_dropped_only_where_the_pattern_fixes_it(pattern, name, result):
    assert Layout(Path(), pattern).result_of(Path(name)).name == result


@given(st.text("a.*?[]!", min_size=1, max_size=5), st.sets(st.text("ab.]", min_size=1, max_size=4), max_size=40))
def test_two_inputs_never_share_a_result(pattern, names):
    layout = Layout(Path(), f"*{pattern}")
    inputs = list(filter(layout.is_input, names))
    assert len({layout.result_of(Path(name)) for name in inputs}) == len(inputs)


@pytest.mark.parametrize("name", [".x.mx3.Gh3kLp", ".x.mx3.swp", "x.mx3~", "#x.mx3#", "x.mx3.filepart", ".nfs0001"])
def test_temporary_files_are_no_inputs_even_for_a_star(name):
    assert not Layout(Path(), "*").is_input(name)


def test_a_temporary_looking_extension_counts_when_it_is_asked_for():
    assert Layout(Path(), "*.part").is_input("wing.part")


def test_a_file_is_ready_once_it_has_been_seen_unchanged_for_long_enough_and_an_empty_one_much_later():
    settling, path = Settling(3), Path("x")
    sights = [(0, 0), (5, 0), (31, 0), (32, 10), (34, 20), (36, 20), (37, 20)]
    ready = [now for now, size in sights if settling.ready([(path, InputStamp(1, size, size))], now)]
    assert ready == [31, 37]


def test_a_writer_holds_a_file_back_and_a_reader_or_a_namesakes_writer_does_not(tmp_path):
    written, read, namesake = tmp_path / "a", tmp_path / "b", tmp_path / "other" / "b"
    namesake.parent.mkdir()
    read.touch()
    with written.open("w"), read.open(), namesake.open("w"):
        assert being_written([written, read]) == {written}
    assert not being_written([written, read])
