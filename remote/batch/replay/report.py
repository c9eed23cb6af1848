"""The files that a replay leaves: its results as CSV, and the plot beside them."""

from __future__ import annotations

import csv
import io
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import astuple

from remote.batch.replay.csv_file import key_of
from remote.batch.replay.outcome import JobOutcome, outcomes
from remote.batch.replay.replayer import ReplayedJob
from remote.system.atomic import PartialFile

_NUMBER = re.compile(r"-[0-9.]+(?:[eE][+-]?[0-9]+)?")
_FORMULA = re.compile(r"(?:^|(?<=[;\t\n]))(?=[\s\"]*[-=+@])")
"""Where a spreadsheet would see a formula start. Some spreadsheets also start a cell after a semicolon or a tab."""


class ReplayReport:
    def __init__(self, path: Path, with_plot: bool) -> None:
        self.path = path
        self.plot_path = path.parent / f"{path.stem}.png" if with_plot else None

    def check(self, trace: Path) -> None:
        """Check, without changing a file, that hours of work will not end with nowhere to put the results."""
        if self.path == self.plot_path:
            raise ValueError(f"--output is for the CSV file, so it cannot be {self.path}. The plot goes beside it")
        for path in filter(None, (self.path, self.plot_path)):
            try:
                if path.exists():
                    if path.samefile(trace):
                        raise ValueError(f"{path} is the trace itself. Give another --output")
                    if not path.is_file():
                        raise ValueError(f"{path} is not a regular file. Give another --output")
                    path.open("r+b").close()
                tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
            except OSError as error:
                raise _unwritable(path, error) from None

    def write_results(self, runs: Sequence[ReplayedJob]) -> None:
        # Without the byte order mark, Excel takes UTF-8 for a legacy encoding.
        _replace(self.path, as_csv(runs).encode("utf-8-sig"))

    def write_plot(self, runs: Sequence[ReplayedJob]) -> None:
        if self.plot_path:
            from remote.batch.replay import plot

            _replace(self.plot_path, plot.as_png(runs))


def as_csv(runs: Sequence[ReplayedJob]) -> str:
    """Results can be replayed as a trace. The new figures then replace the old ones."""
    ours = set(map(key_of, ("line", *JobOutcome.__struct_fields__)))
    columns = [column for column in runs[0].job.row.cells if key_of(column) not in ours]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(("line", *columns, *JobOutcome.__struct_fields__))
    for run, outcome in zip(runs, outcomes(runs), strict=True):
        row = run.job.row
        writer.writerow(map(_escape_formulas, (row.line, *map(row.cells.get, columns), *astuple(outcome))))
    return text.getvalue()


def _escape_formulas(value: object) -> object:
    return _FORMULA.sub("'", value) if isinstance(value, str) and not _NUMBER.fullmatch(value) else value


def _replace(path: Path, data: bytes) -> None:
    """Replace the file in one step, so that an error leaves the earlier one whole."""
    real = Path(os.path.realpath(path))
    try:
        with PartialFile(real.parent, 0o666) as partial:
            partial.file.write(data)
            partial.commit(real)
    except OSError as error:
        raise _unwritable(path, error) from None


def _unwritable(path: Path, error: OSError) -> OSError:
    return OSError(f"{path} cannot be written: {error.strerror}")
