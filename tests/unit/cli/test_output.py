"""Tables look the same whether or not Rich lays them out."""

import sys

import pytest

from remote.cli.output import console, print_table, table

HEADERS = "ID", "NAME", "CPUS"


@pytest.mark.parametrize("name", ["train", "[bold]x\x1b[2J", "训练"])
def test_a_table_is_laid_out_as_rich_would(capsys, name):
    rows = [("a1", name, 2), ("b22222", None, 0.5)]
    console().print(table("Jobs", HEADERS, rows))
    expected = capsys.readouterr().out
    print_table("Jobs", HEADERS, iter(rows))
    printed = capsys.readouterr().out
    assert list(map(str.rstrip, printed.splitlines())) == list(map(str.rstrip, expected.splitlines()))
    assert "\x1b" not in printed


def test_a_table_that_is_wider_than_the_terminal_is_wrapped(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_table("Jobs", HEADERS, [("a1", "word " * 20, 2)])
    counts = [line.count("word") for line in capsys.readouterr().out.splitlines()]
    assert sum(counts) == 20
    assert max(counts) <= 8
