"""Jobs' folders on this machine. They outlive the job and the worker, for `--keep`.

ID/user     whose job it is
ID/claim.N  is there while attempt N runs; the folder's own time is when the job was last known to run
ID/log.*    see `log`
ID/files/   the job's private working folder
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import time
from collections.abc import Container, Iterator
from pathlib import Path

from remote.wire import limits

TOUCH_PERIOD_S = 600.0
"""Workers on one machine share these folders, and tell by a fresh time that a job is another's and running."""


class JobFolders:
    def __init__(self, root: Path) -> None:
        self.root = root

    def claim(self, job: str, attempt: int) -> Path:
        return self.root / job / f"claim.{attempt}"

    def create(self, job: str, attempt: int, user: str) -> Path:
        """Take the folder over. An earlier attempt may still run under a stalled worker, and must not tidy it up."""
        folder = self.root / job
        (folder / "files").mkdir(parents=True, exist_ok=True)
        for earlier in list(folder.glob("claim.*")):
            earlier.unlink(missing_ok=True)
        self.claim(job, attempt).touch()
        if self.user_of(job) != user:
            (folder / "user").write_text(user, encoding="utf-8")
        return folder

    def close(self, job: str, attempt: int) -> None:
        """Start the time for keeping. A job that left no log and no file leaves no folder."""
        folder = self.root / job
        with contextlib.suppress(OSError):  # it was never made, the job removed it, or a later attempt has it
            self.claim(job, attempt).unlink()
            if set(os.listdir(folder)) <= {"files", "user"} and not os.listdir(folder / "files"):
                shutil.rmtree(folder)

    def user_of(self, job: str) -> str | None:
        try:
            return (self.root / job / "user").read_text(encoding="utf-8", errors="replace")
        except OSError:
            return None

    def files(self, job: str, skip: Container[Path] = ()) -> Iterator[tuple[bytes, int, int]]:
        """The regular files, with size and mode. Links are not followed out of the folder."""
        top = self.root / job / "files"
        for parent, folders, names in os.walk(top):
            folders[:] = sorted(name for name in folders if name != "__pycache__")
            for path in (Path(parent, name) for name in sorted(names)):
                try:
                    status = self._inside(top, path).stat()
                except OSError:
                    continue
                if stat.S_ISREG(status.st_mode) and path not in skip:
                    yield os.fsencode(path.relative_to(top)), status.st_size, stat.S_IMODE(status.st_mode)

    def read(self, job: str, name: bytes, offset: int) -> bytes:
        top = self.root / job / "files"
        fd = os.open(self._inside(top, top / os.fsdecode(name)), os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.pread(fd, limits.CHUNK_BYTES, offset)
        finally:
            os.close(fd)

    @staticmethod
    def _inside(top: Path, path: Path) -> Path:
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(os.path.realpath(top)):
            raise PermissionError(f"{path.name} is outside the job's folder")
        return real

    def sweep(self, running: Container[str], keep_s: float) -> None:
        """Remove the folders of jobs that ended more than `keep_s` ago."""
        for folder in list(self.root.iterdir()):
            try:
                if folder.name in running:
                    os.utime(folder)
                    continue
                unclosed = any(folder.glob("claim.*"))
                if time.time() - folder.stat().st_mtime > keep_s + (2 * TOUCH_PERIOD_S if unclosed else 0):
                    shutil.rmtree(folder)
            except OSError:
                continue
