"""Records which versions of a job's files have been copied between the worker and a client.

The receipts lie in the job's folder, one on a line, so that a line torn by a crash spoils no other.
"""

from __future__ import annotations

import contextlib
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
    """Append receipts. Several processes may do so at once."""
    lines = b"".join(b"\n" + msgspec.json.encode(receipt) for receipt in receipts)
    if lines:
        with open(job_folder / FILE, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(lines)
            file.flush()
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not unlock the file if another thread has forked.


def read(job_folder: Path) -> dict[bytes, Receipt]:
    """Return the last receipt for each name."""
    try:
        lines = (job_folder / FILE).read_bytes().split()
    except (FileNotFoundError, NotADirectoryError):
        return {}
    found = {}
    for line in lines:
        with contextlib.suppress(msgspec.DecodeError, ValueError):
            receipt = _decode(line)
            found[receipt.name] = receipt
    return found
