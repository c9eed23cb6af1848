"""Telling when a file is completely written, and reading it in one consistent piece."""

from __future__ import annotations

import contextlib
import glob
import os
import stat
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from remote.files import bundle
from remote.resources import format_size

_EMPTY_FACTOR = 10
"""Over NFS or SMB, a file that another machine is writing often stays empty until it is closed."""


class UnusableInput(ValueError):
    """An input cannot be run. The error's text completes "The file ..."."""


class InputStamp(NamedTuple):
    """A stamp differs after any write, even by a program that puts the modification time back."""

    inode: int
    size: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> InputStamp:
        return cls(status.st_ino, status.st_size, status.st_ctime_ns)


def stamp_of(path: Path) -> InputStamp | None:
    """Return None if there is no such file. A broken symlink has a stamp of its own."""
    try:
        return InputStamp.of(os.stat(path, follow_symlinks=os.path.exists(path)))
    except (FileNotFoundError, NotADirectoryError):
        return None


class InputContent(NamedTuple):
    data: bytes
    executable: bool

    @property
    def digest(self) -> str:
        return bundle.digest_of(self.data)


def read(path: Path, limit_bytes: int) -> InputContent:
    """The watcher may be able to read more than the user can, so a symlink must stay within the user's folder."""
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(path.parent):
        raise UnusableInput("is a link that leads out of its user's folder")
    try:
        with open(real, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise UnusableInput("is not a regular file")
            if status.st_size > limit_bytes:
                raise UnusableInput(
                    f"has {format_size(status.st_size)}, and only {format_size(limit_bytes)} can be shipped"
                )
            return InputContent(file.read(status.st_size), bool(status.st_mode & stat.S_IXUSR))
    except OSError as error:
        raise UnusableInput(f"cannot be read by the watcher: {error.strerror}") from None


class Settling:
    """A file is ready once it has been unchanged for a while, by the watcher's clock, and has no visible writer."""

    def __init__(self, settle_s: float) -> None:
        self._settle_s = settle_s
        self._seen: dict[Path, tuple[InputStamp, float]] = {}

    def ready(self, files: Iterable[tuple[Path, InputStamp]], now: float) -> dict[Path, InputStamp]:
        before, self._seen, quiet = self._seen, {}, {}
        for path, stamp in files:
            last, since = before.get(path, (None, now))
            since = since if last == stamp else now
            self._seen[path] = stamp, since
            if now - since >= self._settle_s * (1 if stamp.size else _EMPTY_FACTOR):
                quiet[path] = stamp
        for path in being_written(quiet):
            self._seen[path] = quiet.pop(path), now
        return quiet


def being_written(paths: Collection[Path]) -> set[Path]:
    """Return the files that are open for writing on this machine, in any process that this user may inspect."""
    by_name: dict[str, list[Path]] = {}
    for path in paths:
        by_name.setdefault(os.path.basename(os.path.realpath(path)), []).append(path)
    found = set()
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*") if paths else ():
        with contextlib.suppress(OSError):  # the descriptor was closed meanwhile
            # Names are compared first, because a `stat` of every open file would hang on anybody's dead mount.
            for path in by_name.get(os.path.basename(os.readlink(descriptor)), ()):
                if os.lstat(descriptor).st_mode & stat.S_IWUSR and os.path.samefile(descriptor, path):
                    found.add(path)
    return found
