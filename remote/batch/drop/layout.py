"""Which files in a drop folder are inputs, and what their results are called."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase, translate
from pathlib import Path

RESULT_SUFFIX = ".out"

_TEMPORARY = ("~$*", "*~", "#*#", "*.tmp", "*.part", "*.partial", "*.filepart", "*.crdownload", "*.swp")


class Layout:
    def __init__(self, root: Path, pattern: str) -> None:
        if not pattern or "/" in pattern or pattern.startswith("."):
            raise ValueError(f"--pattern is for names of files that are not hidden, such as '*.mx3', not {pattern!r}")
        self.root, self.pattern = root, pattern
        fixed = re.search(r"\.[^.*?\[\]]+\Z", pattern)
        self.extension = fixed[0] if fixed and fixed[0] != RESULT_SUFFIX else ""
        """The extension that all inputs share, if any. Leaving it out of results' names cannot make two alike."""
        self._temporary = re.compile("|".join(translate(glob) for glob in _TEMPORARY if not fnmatchcase(pattern, glob)))

    def is_input(self, name: str) -> bool:
        wanted = fnmatchcase(name, self.pattern) and not name.startswith(".")
        return wanted and not self._temporary.match(name)

    def result_of(self, path: Path) -> Path:
        return path.with_name(path.name.removesuffix(self.extension) + RESULT_SUFFIX)

    def inputs(self, complain: Callable[[Path, str], object]) -> Iterator[Path]:
        """Yield the inputs, sorted by user and then by name."""
        for entry in _listing(self.root):
            folder = Path(entry.path)
            if not os.path.isdir(folder):
                if self.is_input(entry.name):
                    complain(folder, "is not run, since it is in no user's folder")
            elif entry.is_symlink():
                complain(folder, "is not watched, since it is a link")
            elif not entry.name.isprintable():
                complain(folder, "is not watched, since no user can have that name")
            else:
                try:
                    files = [file for file in _listing(folder) if self.is_input(file.name)]
                except OSError as error:
                    complain(folder, f"cannot be read: {error.strerror}")
                else:
                    yield from (folder / file.name for file in files if not os.path.isdir(file))


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((entry for entry in entries if not entry.name.startswith(".")), key=lambda entry: entry.name)
