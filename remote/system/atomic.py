"""Replaces a file in one step, so that neither a reader nor a crash ever leaves half of it in view."""

from __future__ import annotations

import contextlib
import os
from functools import partial
from pathlib import Path


def sync(path: Path | str) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


class PartialFile:
    """A new file in `folder`, under a temporary name until `commit`. Closing it before that removes it.

    Drop folders and shipping ignore the default temporary name. A given `name` overwrites any file of that name.
    """

    def __init__(self, folder: Path | str, mode: int = 0o600, name: str = "") -> None:
        self.path = os.path.join(folder, name or f".xparl-{os.urandom(8).hex()}.part")
        self.file = open(self.path, "wb" if name else "xb", opener=partial(os.open, mode=mode))  # noqa: SIM115
        self._committed = False

    def become_symlink(self, target: bytes) -> None:
        os.unlink(self.path)
        os.symlink(target, self.path)

    def set_status(self, mode: int, mtime_ns: int | None = None) -> None:
        """Set the mode and time. This closes the file, since a later write would change the time again."""
        self.file.close()
        os.chmod(self.path, mode)
        if mtime_ns is not None:
            os.utime(self.path, ns=(mtime_ns, mtime_ns))

    def commit(self, target: Path | str, synced: bool = False) -> None:
        """With `synced`, the content is on the disk before it gets the name, so a power cut leaves no empty file."""
        if synced:
            self.file.flush()
            os.fsync(self.file.fileno())
        self.file.close()  # A network disk may report a failed write only now.
        os.replace(self.path, target)
        self._committed = True

    def close(self) -> None:
        """Errors are ignored here, because they would hide the one that stopped the writing."""
        if not self._committed:
            with contextlib.suppress(OSError):
                self.file.close()
            with contextlib.suppress(OSError):
                os.unlink(self.path)

    def __enter__(self) -> PartialFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
