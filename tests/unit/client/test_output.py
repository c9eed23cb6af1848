import io
import sys

import pytest

from remote.client.output import Printer, notice


@pytest.mark.parametrize(
    ("pieces", "shown"),
    [
        ([("a", b"one\n\ntwo\n")], "(a) one\n(a) \n(a) two\n"),
        ([("a", b"on"), ("a", b"e\ntw"), ("a", b"o\n")], "(a) one\n(a) two\n"),
        ([("a", b"half"), ("b", b"other\n"), ("a", b"rest\n")], "(a) half\n(b) other\n(a) rest\n"),
        ([("a", b"\r1%"), ("a", b"\r2%"), ("a", b"\n")], "\r(a) 1%\r(a) 2%\n"),
        ([("a", b"one\r"), ("a", b"\ntwo\r\n")], "(a) one\r\n(a) two\r\n"),
        ([("a", b"\xc3"), ("a", b"\xa9\xff\n")], "(a) é\ufffd\n"),
    ],
)
def test_every_line_gets_one_label_however_it_is_cut(pieces, shown, capsys):
    printer = Printer()
    for label, data in pieces:
        printer.show(label, [(1, data)], final=False)
    assert capsys.readouterr().out == shown


def test_the_streams_stay_apart_and_a_last_line_is_ended(capsys):
    Printer().show("a", [(1, b"out"), (2, b"err")], final=True)
    assert capsys.readouterr() == ("(a) out\n", "(a) err\n")


def test_a_narrow_or_closed_terminal_raises_nothing(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stderr", terminal)
    notice("é")
    assert terminal.buffer.getvalue() == b"xparl: \\xe9\n"
    terminal.close()
    notice("nobody is reading")
