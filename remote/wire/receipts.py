"""Which of a job's files have been copied between the worker and a client, and in which version.

The receipts lie in the job's folder, one on a line, so that a line torn by a crash spoils no other.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

FILE = "receipts"

Stamp = tuple[int, int]
"""A file's size, and its time of change in nanoseconds."""


class Receipt(msgspec.Struct, array_like=True):
    name: bytes
    """For a mirror, the client's absolute path. Otherwise the path relative to `files/`."""
    stamp: Stamp | None
    """The worker's file when it was last copied, either way. None if there was no copy, as for a placeholder."""
    home: Stamp | None = None
    """The client's file at that moment. None if there was none, or if it was fetched by command."""
    synced: bool = False
    """The client has this very version at its proper place: it came from there, or went home."""
    appending: bool = False
    """Since then the job has only appended, so the bytes from `stamp[0]` on are new."""


_decode = msgspec.json.Decoder(Receipt).decode


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


def add(job_folder: Path, receipts: Iterable[Receipt]) -> None:
    """Append them. Several processes may do so at once."""
    if lines := b"".join(b"\n" + msgspec.json.encode(receipt) for receipt in receipts):
        with open(job_folder / FILE, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(lines)
            file.flush()
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not unlock it if another thread has forked meanwhile


def read(job_folder: Path) -> dict[bytes, Receipt]:
    """The last receipt for each name."""
    try:
        lines = (job_folder / FILE).read_bytes().split()
    except (FileNotFoundError, NotADirectoryError):
        return {}
    found = {}
    for line in lines:
        try:
            receipt = _decode(line)
        except (msgspec.DecodeError, ValueError):
            continue
        found[receipt.name] = receipt
    return found
