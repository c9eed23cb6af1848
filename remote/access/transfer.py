"""Asking a worker for a job's files, and telling it which have come."""

from __future__ import annotations

from collections.abc import Sequence

from remote.protocol import messages as m
from remote.protocol.messages import Receipt
from remote.transport.session import Session

_RECEIPTS_PER_MESSAGE = 500
"""That many of the longest paths still fit in a message."""


def list_files(worker: Session, job: str, beside: bool = False) -> m.Files:
    """All the pages as one."""
    files: list[m.FileEntry] = []
    while (page := worker.ask(m.ListFiles(job, len(files), beside), m.Files)).more:
        files += page.files
    page.files[:0] = files
    return page


def acknowledge(worker: Session, job: str, receipts: Sequence[Receipt]) -> None:
    for start in range(0, len(receipts), _RECEIPTS_PER_MESSAGE):
        end = start + _RECEIPTS_PER_MESSAGE
        worker.ask(m.Fetched(job, list(receipts[start:end]), more=end < len(receipts)), m.Done)
