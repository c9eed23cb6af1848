"""The command of `xparl replay`. It is split into arguments before it is filled in, so no value is split."""

from __future__ import annotations

import os
import re
import string
from collections.abc import Sequence

from remote.batch import items
from remote.batch.replay.csv_file import Row, key_of

_BRACES = "For a brace itself, write {{ or }}"
_THROUGH_A_SHELL = """sh -c 'train "$1" > "$1.log"' sh {model_name}"""
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash", "csh", "tcsh", "fish")
_SHELL_SYNTAX = re.compile(r"[|&;<>`]+|\$\(|^\s*\w+=")
_INERT = re.compile(r"[\w@%+=:,./-]*")
"""A shell treats these characters as plain text, whether or not they are quoted."""
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+(?:[eE][+-]?[0-9]+)?")

Word = list[tuple[str, str | None]]
"""Pieces of text, each followed by a column's value or by nothing."""


class ReplayCommand:
    def __init__(self, template: str, columns: Sequence[str], warn: items.Warn) -> None:
        self._warn = warn
        self._warned_columns: set[str] = set()
        try:
            words = _split(template)
            self._words = [_parse(word, {key_of(name): name for name in columns}) for word in words]
        except ValueError as error:
            raise ValueError(f"--command: {error}") from None
        self._script = _script_among(words)

    def fill(self, row: Row) -> tuple[str, ...]:
        for position, word in enumerate(self._words):
            for _, column in word:
                if column:
                    self._check(row, column, position)
        values = {name: items.as_written(value) for name, value in row.cells.items()}
        return tuple("".join(text + (values[name] if name else "") for text, name in word) for word in self._words)

    def _check(self, row: Row, column: str, position: int) -> None:
        value = row.cells[column]
        if position == 0 and not value:
            raise row.error(column, "it is empty, but --command takes the program's name from it")
        if position == self._script and not _INERT.fullmatch(value):
            raise row.error(column, f"the shell would read {value!r}. Pass it as an argument: {_THROUGH_A_SHELL}")
        if _DECIMAL_COMMA.fullmatch(value) and column not in self._warned_columns:
            self._warned_columns.add(column)
            self._warn(f"{row.error(column, repr(value))} is passed on with its comma, since it may be a list.")


def _split(template: str) -> tuple[str, ...]:
    line = items.argument_line(template)
    if not line or not line.arguments[0]:
        raise ValueError("there is no command to run")
    if syntax := _SHELL_SYNTAX.search(items.outside_quotes(template)):
        raise ValueError(
            f"no shell reads it, so {syntax[0].strip()!r} would do nothing. "
            f"Quote that, or name a shell: {_THROUGH_A_SHELL}"
        )
    return line.arguments


def _parse(word: str, columns: dict[str, str]) -> Word:
    try:
        pieces = list(string.Formatter().parse(word))
    except ValueError:
        raise ValueError(f"{word!r} has a brace without its partner. {_BRACES}") from None
    for _, name, style, conversion in pieces:
        if name is not None and (style or conversion or key_of(name) not in columns):
            known = ", ".join(f"{{{column}}}" for column in columns.values())
            raise ValueError(f"{word!r} names no column of the trace, which has {known}. {_BRACES}")
    return [(text, name and columns[key_of(name)]) for text, name, _, _ in pieces]


def _script_among(words: Sequence[str]) -> int | None:
    """Return the position of the script that follows `sh -c`, if there is one."""
    in_shell = takes_script = False
    for position, word in enumerate(words):
        if takes_script and not word.startswith("-"):
            return position
        takes_script = takes_script or (in_shell and bool(re.fullmatch(r"-[a-z]*c[a-z]*", word)))
        in_shell = in_shell or os.path.basename(word) in _SHELLS
    return None
