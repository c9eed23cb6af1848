"""Fetching a job's files and output from the worker that has them."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from remote.exceptions import ClusterError
from remote.files import job_outputs
from remote.protocol import messages as m
from remote.system.atomic import PartialFile
from remote.transport.connection import TransportError
from remote.transport.session import Session

Write = Callable[[int, bytes], object]
"""A function that takes a descriptor, 1 or 2, and what the job wrote to it."""


def read_output(worker: Session, job: str, offset: int, write: Write) -> m.Log:
    """Pass on the log from `offset` to its present end. Return the worker's last answer."""
    while True:
        log = worker.ask(m.ReadLog(job, offset), m.Log)
        for fd, data in log.pieces:
            write(fd, data)
        offset = log.next_offset
        if log.final or not log.pieces:
            return log


class Copies(NamedTuple):
    """The worker should get the receipts only once the copies are where they will stay."""

    receipts: list[m.Receipt]
    size: int
    trouble: str

    def check(self) -> None:
        if self.trouble:
            raise ClusterError(self.trouble)


def copy_files(worker: Session, job: str, listing: m.Files, folder: Path) -> Copies:
    """Copy the listed files into `folder`. A file that cannot be copied does not stop the rest."""
    receipts, size, missed = [], 0, []
    for entry, place in job_outputs.places(listing.files, listing.cwd):
        try:
            size += _copy(worker, job, entry, _inside(folder, place))
            receipts.append(m.Receipt(entry.name, entry.stamp, entry.receipt.home if entry.receipt else None))
        except TransportError:
            raise
        except (ClusterError, OSError) as error:  # a running job may have removed the file since the listing
            missed.append(f"{os.fsdecode(entry.name)} ({error})")
    trouble = missed and f"{len(missed)} of {len(listing.files)} file(s) of job {job} did not come, first {missed[0]}"
    return Copies(receipts, size, trouble or "")


def _inside(folder: Path, place: Path) -> Path:
    """Return the file's path. A symlink that was fetched earlier must not lead a later file out of the folder."""
    path = folder / place
    if ".." in place.parts or not Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(folder)):
        raise ClusterError(f"the worker named a file outside the job's folder: {str(place)!r}")
    return path


def _copy(worker: Session, job: str, entry: m.FileEntry, path: Path) -> int:
    """Return the file's size. A copy from an earlier fetch is replaced only by a whole new one."""
    if stat.S_ISDIR(entry.mode):
        path.mkdir(parents=True, exist_ok=True)
        return 0
    path.parent.mkdir(parents=True, exist_ok=True)
    with PartialFile(path.parent) as partial:
        file = partial.file
        while not entry.link and (data := worker.ask(m.ReadFile(job, entry.name, file.tell()), m.FileChunk).data):
            file.write(data)
        size = file.tell()
        if entry.link:
            partial.become_symlink(entry.link)
        else:
            partial.set_status(entry.mode & 0o777)
        partial.commit(path)
    return size
