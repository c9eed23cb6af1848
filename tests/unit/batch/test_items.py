"""What `--array`, `--args_from` and `--each` make of what people give them."""

import io
import os
from pathlib import Path

import pytest

from remote.batch import items
from remote.protocol import limits
from remote.resources import MIB


@pytest.mark.parametrize(
    ("text", "expected"),
    [("7", "7"), ("8-11", "8 9 10 11"), ("1, 3,5-6,3", "1 3 5 6"), ("0-10:5", "0 5 10"), ("08-10", "08 09 10")],
)
def test_an_array_is_written_as_in_slurm(text, expected):
    assert [item.text for item in items.array(text)] == expected.split()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a number"),
        ("1..5", "not a number"),
        ("-3", "not a number"),
        ("5-1", "must rise"),
        ("1-5:0", "must rise"),
        ("0-9%2", "not supported"),
        ("0-999999999999", "over the limit"),
    ],
)
def test_a_bad_array_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        items.array(text)


def arguments(text, warn=pytest.fail):
    return [list(item.arguments) for item in items.argument_lines(io.StringIO(text, newline=None), "f", warn)]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (" \t--lr\t1  ", ["--lr", "1"]),
        ("""--say "it's" 'a  "b"' c\\ d ''""", ["--say", "it's", 'a  "b"', "c d", ""]),
        ("--colour=#fff '#1' \\#2 run#3", ["--colour=#fff", "#1", "#2", "run#3"]),
        ("a # it's \u201cthe\u201d best", ["a"]),
        ("a\\ ", ["a "]),
        ("$HOME * ~ ; `x`", ["$HOME", "*", "~", ";", "`x`"]),
        ("'\u201cmeant\u201d\xa0' it\u2019s 1\u20132", ["\u201cmeant\u201d\xa0", "it\u2019s", "1\u20132"]),
    ],
)
def test_a_line_is_split_as_a_shell_would_with_nothing_expanded(line, expected):
    assert arguments(f"# don't\r\n\r\n  \r{line}\r\n") == [expected]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--say it's", "a quote is not closed: 's"),
        ('--say "a\nb"', "a quote is not closed"),
        ("--lr 1 \\", "ends with a backslash"),
        ("--say \u201ca b\u201d", "u201c"),
        ("\u2013lr 1", "u2013"),
        ("--lr\xa01", "xa0"),
        ("--lr\u200b 1", "u200b"),
        ("\ufeff--lr 1", "ufeff"),
        ("\u202aC:/data", "u202a"),
        ("learning\xadrate", "xad"),
        ("a\0b\0", "Save the file as UTF-8"),
        ("'a\0b'", "NUL byte"),
    ],
)
def test_a_line_that_would_be_misread_is_named(line, cause):
    with pytest.raises(ValueError, match=f"f, line 3: .*{cause}"):
        arguments(f"fine\n\n{line}\n")


def test_bytes_that_are_not_utf8_pass_with_a_warning():
    warnings = []
    assert arguments("a\ncaf\udce9\n\udcff\n", warnings.append) == [["a"], ["caf\udce9"], ["\udcff"]]
    assert len(warnings) == 1 and "line 2, is not UTF-8" in warnings[0]


def test_a_file_without_arguments_is_refused():
    with pytest.raises(ValueError, match="no line"):
        arguments("# nothing\n")


@pytest.fixture
def make(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")

    def make(name, size=0):
        path = Path(os.path.abspath(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.truncate(path, size)
        return path

    return make


def contents(lots):
    return [([item.text for item in lot.items], sorted(lot.inputs)) for lot in lots]


def test_an_item_goes_by_its_name_in_the_jobs_folder(make):
    shipped = {"run.sh": make("run.sh")}
    make("in/a"), make("../far/b"), make("../case/c")
    lots = items.each_file(["./in/a", "../far/b", "../case/", "run.sh"], shipped, pytest.fail)
    assert contents(lots) == [(["in/a", "b", "case", "run.sh"], ["b", "case/c", "in/a"])]


def test_two_items_for_one_name_and_a_missing_one_cannot_be_shipped(make):
    shipped = {"a": make("a")}
    make("../a"), make("huge", limits.BUNDLE_BYTES)
    for path, cause in (("../a", "both be shipped as a"), ("absent", "nothing matches"), ("huge", "over the limit")):
        with pytest.raises(ValueError, match=cause):
            items.each_file([path], shipped, pytest.fail)


def test_a_file_that_an_earlier_job_may_yet_make_is_only_warned_of(make):
    warnings = []
    assert contents(items.each_file(["later"], {}, warnings.append)) == [(["later"], [])]
    assert "'later'" in warnings[0]


@pytest.mark.parametrize(("common", "each"), [(0, 10), (0, 100 * MIB), (10 * MIB, MIB // 8), (200 * MIB, 30 * MIB)])
def test_lots_hold_each_input_once_and_fit_a_bundle(make, common, each):
    names = [make(f"in/{number:03}", each).name for number in range(200)]
    lots = items.each_file(["in/*"], {"common": make("common", common)}, pytest.fail)
    assert [item.text for lot in lots for item in lot.items] == [f"in/{name}" for name in names]
    assert all(texts == inputs for texts, inputs in contents(lots))
    assert all(common + each * len(lot.inputs) < limits.BUNDLE_BYTES and len(lot.inputs) <= 100 for lot in lots)
