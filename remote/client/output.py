"""What the client prints: its own notices, progress bars, and actors' output with a label on every line."""

from __future__ import annotations

import codecs
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

_LINES = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


def notice(text: str) -> None:
    write(sys.stderr, f"xparl: {text}\n")


def write(file: TextIO | None, text: str) -> None:
    if file is not None:
        encoding = getattr(file, "encoding", None) or "utf-8"
        try:
            file.write(text.encode(encoding, "backslashreplace").decode(encoding))
            file.flush()
        except (OSError, ValueError):  # the stream is closed, as by `| head`, but the log on the worker has the text
            pass


class Printer:
    """Prints actors' output, from one thread. It does not wait for a line's end, so that their progress bars move."""

    def __init__(self) -> None:
        self.muted = False
        self._decoders: dict[tuple[str, int], codecs.IncrementalDecoder] = {}
        self._open_line: dict[int, tuple[str, bool]] = {}
        """For each descriptor, the label of the line that has no newline yet, and whether that label is visible."""

    def show(self, label: str, pieces: list[tuple[int, bytes]], final: bool) -> None:
        """Print pieces of stdout and stderr. `final` says that no more will come under this label."""
        for fd, data in () if self.muted else pieces:
            if (label, fd) not in self._decoders:
                self._decoders[label, fd] = codecs.getincrementaldecoder("utf-8")("replace")
            self._show(label, fd, self._decoders[label, fd].decode(data))
        for fd in (1, 2) if final else ():
            self._decoders.pop((label, fd), None)
            if self._open_line.get(fd, ("",))[0] == label:
                self._show(label, fd, "\n")

    def _show(self, label: str, fd: int, text: str) -> None:
        owner, labelled = self._open_line.pop(fd, ("", False))
        parts = []
        if owner not in ("", label):
            parts.append("\n")
            owner, labelled = "", False
        for line in _LINES.findall(text):
            bare = labelled or line == "\r" or (owner and line == "\n")
            parts.append(line if bare else f"({label}) {line}")
            owner, labelled = "" if line[-1] == "\n" else label, line[-1] not in "\r\n"
        if owner:
            self._open_line[fd] = owner, labelled
        write(sys.stdout if fd == 1 else sys.stderr, "".join(parts))


@contextmanager
def progress_bar(total: int | None, shown: bool) -> Iterator[Callable[[], object]]:
    """Yield the function that counts one more item. If `shown`, a bar is drawn on stderr."""
    if not shown:
        yield tuple
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda: bar.advance(task)
