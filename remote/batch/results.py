"""Bringing a job's files and output home from the worker that has them."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from remote.exceptions import ClusterError
from remote.wire import messages as m
from remote.wire.line import LineError
from remote.wire.session import Session

Write = Callable[[int, bytes], object]
"""Takes a descriptor, 1 or 2, and what the job wrote to it."""


def read_output(worker: Session, job: str, offset: int, write: Write) -> m.Log:
    """Pass on the log from `offset` to its present end. Returns the worker's last answer."""
    while True:
        log = worker.ask(m.ReadLog(job, offset), m.Log)
        for fd, data in log.pieces:
            write(fd, data)
        offset = log.next_offset
        if log.final or not log.pieces:
            return log


def fetch_files(worker: Session, job: str, folder: Path) -> list[int]:
    """Copy what the job wrote in its private folder, and return the sizes. One bad file does not stop the rest."""
    files: list[tuple[bytes, int, int]] = []
    while (page := worker.ask(m.ListFiles(job, len(files)), m.Files)).more:
        files += page.files
    files += page.files
    sizes, missed = [], []
    for name, _, mode in files:
        try:
            sizes.append(_fetch_file(worker, job, name, mode, folder))
        except LineError:
            raise
        except (ClusterError, OSError) as error:  # a running job may have removed it since it was listed
            missed.append(f"{os.fsdecode(name)} ({error})")
    if missed:
        raise ClusterError(f"{len(missed)} of {len(files)} file(s) of job {job} did not come, first {missed[0]}")
    return sizes


def _fetch_file(worker: Session, job: str, name: bytes, mode: int, folder: Path) -> int:
    """A copy from an earlier fetch is replaced only by a whole new one."""
    relative = Path(os.fsdecode(name))
    if relative.is_absolute() or ".." in relative.parts:
        raise ClusterError(f"the worker named a file outside the job's folder: {str(relative)!r}")
    path = folder / relative
    path.parent.mkdir(parents=True, exist_ok=True)
    fd, partial = tempfile.mkstemp(dir=path.parent, prefix=".xparl-")
    try:
        with os.fdopen(fd, "wb") as file:
            while data := worker.ask(m.ReadFile(job, name, file.tell()), m.FileChunk).data:
                file.write(data)
        os.chmod(partial, mode & 0o777)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
    return path.stat().st_size
