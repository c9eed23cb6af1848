"""Listing a job's files on its worker, and telling the worker which of them were fetched."""

from __future__ import annotations

from collections.abc import Sequence

from remote.protocol import messages as m
from remote.transport.session import Session

_RECEIPTS_PER_MESSAGE = 500
"""That many of the longest paths still fit in a message."""


def list_files(worker: Session, job: str, beside: bool = False) -> m.Files:
    """Return the whole listing, which the worker sends in pages."""
    files: list[m.FileEntry] = []
    while True:
        page = worker.ask(m.ListFiles(job, len(files), beside), m.Files)
        files += page.files
        if not page.more:
            page.files = files
            return page


def acknowledge(worker: Session, job: str, receipts: Sequence[m.Receipt]) -> None:
    for start in range(0, len(receipts), _RECEIPTS_PER_MESSAGE):
        end = start + _RECEIPTS_PER_MESSAGE
        worker.ask(m.Fetched(job, list(receipts[start:end]), more=end < len(receipts)), m.Done)
