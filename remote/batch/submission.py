"""Handing commands to the master, in pieces that keep it responsive."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from remote.access.master_client import MasterClient
from remote.batch.command_spec import JobTemplate, size_of
from remote.protocol import limits
from remote.protocol import messages as m
from remote.transport.session import expect


class Submitted(NamedTuple):
    """Jobs that will now survive any crash. If no present worker could ever run them, `unfit` completes "It ..."."""

    ids: list[str]
    unfit: str


def submit(master: MasterClient, template: JobTemplate, tasks: Iterable[m.Task], user: str = "") -> Iterator[Submitted]:
    """Submit a piece at each step of the iteration. The master ignores ids that it knows, so a repeat is harmless."""
    assert template.spec.command
    most = min(limits.JOBS_PER_MESSAGE, limits.PREREQUISITES // (len(template.spec.command.after) or 1))
    for piece in _pieces(tasks, most):
        question = m.SubmitCommands(template.spec, piece, user, template.secrets)
        while isinstance(answer := master.ask(question, m.Message), m.NeedBlobs):
            for digest in answer.digests:
                master.upload(digest, template.blobs[digest])
        yield Submitted([task.id for task in piece], expect(answer, m.Queued).unfit)


def _pieces(tasks: Iterable[m.Task], most: int) -> Iterator[list[m.Task]]:
    piece: list[m.Task] = []
    size = 0
    for task in tasks:
        piece.append(task)
        size += size_of(task)
        if len(piece) >= most or size >= limits.CHUNK_BYTES:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece
