"""A CSV file as people type it and spreadsheets save it: its header, its rows, and the numbers in them."""

from __future__ import annotations

import csv
import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_DELIMITERS = ",;\t|"
_COMMENT = re.compile(r"#(?!N/A\Z|[A-Z/0]+[!?]\Z)")
"""A comment starts with #, but so do a spreadsheet's marks for a failed formula, such as #N/A and #DIV/0!."""
_GROUPING_SPACE = re.compile(r"(?<=[0-9])[\s'\u2019_](?=[0-9]{3}(?![0-9]))")
_WRITTEN_WITH = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?[0-9])(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{3}})+)(?:[{mark}][0-9]*)?"
        r"(?:[eE][+-]?[0-9]+)?"
    )
    for mark, group in (".,", ",.")
}


class Row(NamedTuple):
    source: str
    line: int
    cells: dict[str, str]
    """The cells' texts, by the name of their column."""

    def error(self, column: str, cause: str) -> ValueError:
        return ValueError(f"{self.source}, line {self.line}, column {column}: {cause}")


class CsvFile(NamedTuple):
    columns: list[str]
    rows: list[Row]
    delimiter: str


def key_of(name: str) -> str:
    """Return a key that is the same for `submit_time`, `Submit Time` and `submitTime`."""
    return re.sub(r"[\W_]+", "", name.casefold())


def read(path: Path, required: Sequence[str], optional: Sequence[str]) -> CsvFile:
    """The header is the first line with two of these columns. Any other column is named in lower_case."""
    lines, known = _lines_of(path), {key_of(name): name for name in (*required, *optional)}
    for start, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            if len(known.keys() & map(key_of, line.split(delimiter))) >= 2:
                records = _records(str(path), lines, start, delimiter)
                header = _header(f"{path}, line {start + 1}", next(records)[1], known, required)
                rows = [_row(str(path), number, cells, header) for number, cells in records if _is_data(cells, header)]
                return CsvFile(list(filter(None, header)), rows, delimiter)
    raise ValueError(f"{path} has no header: a line such as {','.join(required)}")


def _lines_of(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        lines = file.readlines()
    for number, line in enumerate(lines, 1):
        if re.search("[\0\udc80-\udcff]", line):
            raise ValueError(f"{path}, line {number}: this is not UTF-8 text. Save the file as CSV in UTF-8")
    return lines


def _records(source: str, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each record with its line number. Parsing is strict, or a stray quote would swallow the rows below it."""
    trimmed = (line.rstrip() + "\n" for line in lines[start:])
    reader, number = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=True), start + 1
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells]
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{source}, line {number}: a quote is not closed, or text follows it ({error})") from None


def _header(where: str, cells: list[str], known: dict[str, str], required: Sequence[str]) -> list[str]:
    """Return the columns' names. One without a name, such as the row numbers that pandas writes, gets an empty one."""
    names = [known.get(key_of(cell)) or re.sub(r"[\W_]+", "_", cell.casefold()).strip("_") for cell in cells]
    keys = [key_of(name) for name in names]
    for name in filter(None, names):
        if keys.count(key_of(name)) > 1:
            raise ValueError(f"{where}, column {name}: the header has it twice")
    for name in required:
        if name not in names:
            others = [other for other in names if other not in known.values()]
            advice = "".join(f". Is {near} meant for it?" for near in difflib.get_close_matches(name, others, 1))
            raise ValueError(f"{where}: the header lacks the column {name}{advice}")
    while not names[-1]:
        names.pop()
    return names


def _is_data(cells: list[str], header: list[str]) -> bool:
    is_header = list(map(key_of, cells[: len(header)])) == list(map(key_of, header))
    return any(cells) and not _COMMENT.match(cells[0]) and not is_header


def _row(source: str, line: int, cells: list[str], header: list[str]) -> Row:
    if extra := next(filter(None, cells[len(header) :]), None):
        raise ValueError(
            f"{source}, line {line}: {extra!r} is past the last column, {header[-1]}. "
            "Put quotes around a value that holds the separator"
        )
    padded = cells + [""] * (len(header) - len(cells))
    return Row(source, line, {name: cell for name, cell in zip(header, padded, strict=False) if name})


def _readings(text: str) -> dict[str, float]:
    """Return the text's value under each decimal mark, point or comma, with which it is a valid number."""
    text = _GROUPING_SPACE.sub("", text)
    return {
        mark: float(text.replace(",.".replace(mark, ""), "").replace(mark, "."))
        for mark, pattern in _WRITTEN_WITH.items()
        if pattern.fullmatch(text)
    }


class Numbers:
    """Both 2.5 and 2,5 are read. The file's other numbers settle what 1,250 means; if they do not, it is an error."""

    def __init__(self, texts: Iterable[str], delimiter: str) -> None:
        marks = {mark for found in map(_readings, texts) if len(found) == 1 for mark in found}
        if not marks and delimiter == ",":
            marks = {"."}
        self._mark = marks.pop() if len(marks) == 1 else ""

    def read(self, text: str, whole: bool = False) -> float | None:
        """Return None if the text is no number."""
        found = _readings(text)
        values = set(found.values())
        if len(values) < 2:
            return values.pop() if values else None
        # A whole number is unlikely to be written with three decimals, so such a text stays ambiguous.
        if self._mark and not (whole and self._mark in text):
            return found[self._mark]
        raise ValueError(f"{text!r} could be {min(values):g} or {max(values):g}. Write it as one of these")
