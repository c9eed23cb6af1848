"""Which of a job's files have been copied between the worker and a client, and in which version.

The receipts lie in the job's folder, one on a line, so that a line torn by a crash spoils no other.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from remote.protocol.messages import Receipt, Stamp

FILE = "receipts"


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
