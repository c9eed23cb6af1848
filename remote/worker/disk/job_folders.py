"""Jobs' folders on this machine. They outlive the job and the worker: for `--keep`, and until their files are fetched.

ID/user       whose job it is
ID/claim.N    is there while attempt N runs; the folder's own time is when the job last ran or was fetched
ID/log.*      see `job_log`
ID/files/     the job's private working folder, unless it is a command that runs elsewhere and ships nothing
ID/mirror/    a far actor's copy of its client's folders, by their absolute paths
ID/cwd        that client's working folder
ID/receipts   see `files.receipts`
ID/discarded  is there once the files were removed on request

All else there is the job's work; see `files.job_outputs`.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import threading
import time
from collections.abc import Container, Iterator
from pathlib import Path

from remote.files import job_outputs, receipts
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.messages import FileEntry
from remote.worker.disk.job_log import JobLog

TOUCH_PERIOD_S = 600.0
"""A worker touches its running jobs' folders this often, so that the machine's other workers see them in use."""

_TREES = ("mirror", "files")
_METADATA = ("user", "cwd", receipts.FILE)


def storage_id(hostname: str, state_folder: Path) -> str:
    """Return an id that is equal for the workers that see the same job folders."""
    return hashlib.sha256(os.fsencode(f"{hostname}:{state_folder}")).hexdigest()[:16]


def _make_folder(path: Path | str) -> bool:
    """Return whether the folder is new. These two functions avoid `pathlib`, which would slow every job's start."""
    try:
        os.makedirs(path)
    except FileExistsError:
        if not os.path.isdir(path):
            raise
        return False
    return True


def _write(path: str, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)


class JobFolders:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._lock = threading.Lock()
        """Keeps an empty folder from being removed just as the job's next attempt claims it."""

    def claim(self, job: str, attempt: int) -> Path:
        return self.root.joinpath(job, f"claim.{attempt}")

    def create(self, job: str, attempt: int, user: str, with_files: bool = True) -> Path:
        """Make and claim the folder. An earlier attempt that still runs under a stalled worker loses its claim."""
        folder = self.root / job
        with self._lock:
            is_new = _make_folder(folder)
            if with_files:
                _make_folder(f"{folder}/files")
            if not is_new:
                self._drop_claims(job)
            _write(f"{folder}/claim.{attempt}", b"")
        if is_new or self.user_of(job) != user:
            _write(f"{folder}/user", user.encode())
        return folder

    def close(self, job: str, attempt: int) -> None:
        """Drop the claim, which starts the time for `--keep`. A job that left no log and no file leaves no folder."""
        with contextlib.suppress(OSError):  # The claim was never made, the job removed it, or a later attempt has it.
            os.unlink(f"{self.root}/{job}/claim.{attempt}")
            self._remove_if_empty(job)

    def _remove_if_empty(self, job: str) -> None:
        """Raise `OSError` if the job has files. The trees go first, since `rmdir` proves that they are empty."""
        folder = f"{self.root}/{job}"
        with self._lock:
            names = os.listdir(folder)
            if set(names) <= {*_TREES, *_METADATA}:
                for name in (*_TREES, *_METADATA):
                    if name in names:
                        (os.rmdir if name in _TREES else os.unlink)(f"{folder}/{name}")
                os.rmdir(folder)

    def user_of(self, job: str) -> str | None:
        try:
            return (self.root / job / "user").read_text(encoding="utf-8", errors="replace")
        except OSError:
            return None

    def is_in_use(self, job: str) -> bool:
        """Return whether any worker of this machine runs the job. A claim in a folder that is not touched is stale."""
        return self._is_claimed(job) and self._age_s(job) < 2 * TOUCH_PERIOD_S

    def _is_claimed(self, job: str) -> bool:
        try:
            return any(name.startswith("claim.") for name in os.listdir(self.root / job))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _age_s(self, job: str) -> float:
        return time.time() - (self.root / job).stat().st_mtime

    def files(self, job: str, shipped: Container[bytes] = (), beside: bool = False) -> Iterator[FileEntry]:
        return job_outputs.entries(self.root / job, shipped, beside)

    def read(self, job: str, name: bytes, offset: int) -> bytes:
        fd = os.open(job_outputs.real_path(self.root / job, name), os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.pread(fd, limits.CHUNK_BYTES, offset)
        finally:
            os.close(fd)

    def note_fetched(self, job: str, fetched: list[m.Receipt]) -> None:
        """Store the receipts, and restart the time for `--keep`, so that a copy that gets lost can be fetched again."""
        with contextlib.suppress(FileNotFoundError):  # The job has left no folder.
            receipts.add(self.root / job, fetched)
            if not self._is_claimed(job):
                os.utime(self.root / job)

    def tidy(self, job: str) -> None:
        """Unless the job runs, remove from its mirror the files that the client already has."""
        with contextlib.suppress(OSError):
            if (self.root / job / "mirror").is_dir():
                job_outputs.prune_mirror(self.root / job, lambda: not self.is_in_use(job))
                self._remove_if_empty(job)

    def discard(self, job: str) -> None:
        """Remove the job's files, and leave a mark so that it is not taken for a job that wrote none."""
        folder = self.root / job
        self._drop_claims(job)
        for name in (*_TREES, *map(os.fsdecode, job_outputs.beside(folder)), receipts.FILE):
            job_outputs.remove_tree(folder / name)
        (folder / "discarded").touch()

    def was_discarded(self, job: str) -> bool:
        return (self.root / job / "discarded").exists()

    def has_expired(self, job: str, keep_s: float) -> bool:
        age_s = self._age_s(job)
        return age_s > keep_s and (age_s > keep_s + 2 * TOUCH_PERIOD_S or not self._is_claimed(job))

    def expire(self, job: str) -> None:
        """Remove the log and the fetched files. The files that nobody has fetched stay."""
        folder = self.root / job
        files = list(job_outputs.entries(folder))
        if all(map(job_outputs.is_fetched, files)):
            job_outputs.remove_tree(folder)
            return
        before = folder.stat()
        self._drop_claims(job)
        paths = [(job_outputs.path_of(folder, entry.name), job_outputs.is_fetched(entry)) for entry in files]
        linked = {os.path.realpath(path) for path, is_fetched in paths if not is_fetched and path.is_symlink()}
        for path, is_fetched in paths:
            if is_fetched and os.path.realpath(path) not in linked:
                with contextlib.suppress(OSError):
                    (os.rmdir if stat.S_ISDIR(path.lstat().st_mode) else os.unlink)(path)
                    os.removedirs(path.parent)  # In a mirror, an empty folder would count as the job's work.
        # An empty last file preserves the log's length, so that its readers are told that it was cut.
        if end := JobLog(folder).end:
            for piece in list(folder.glob("log.[0-9]*")):
                piece.unlink()
            (folder / f"log.{end}").touch()
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))

    def _drop_claims(self, job: str) -> None:
        for claim in list((self.root / job).glob("claim.*")):
            claim.unlink(missing_ok=True)
