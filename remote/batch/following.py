"""Waiting for jobs to end, and cancelling them."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from remote.access.master_client import MasterClient, in_pieces
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.status import JobView

if TYPE_CHECKING:
    from remote.batch.command_spec import JobTemplate  # `xparl wait` need not load the code that ships files


def endings(master: MasterClient, ids: Sequence[str], timeout_s: float = math.inf) -> Iterator[JobView]:
    """Yield each job once it has ended. At the timeout, yield the remaining jobs though they are still live."""
    deadline = time.monotonic() + timeout_s
    for waiting in in_pieces(ids):
        while waiting:
            views = master.views(waiting)
            if unknown := set(waiting) - {view.id for view in views}:
                raise ClusterError(f"the master no longer remembers job {min(unknown)}")
            late = time.monotonic() > deadline
            yield from (view for view in views if late or not view.is_live)
            waiting = [view.id for view in views if view.is_live and not late]
            if waiting:  # the last is likely to end last, and following only that one costs the master least
                master.wait_for_changes(waiting[-1:], deadline - time.monotonic())


def cancel(master: MasterClient, ids: Sequence[str]) -> None:
    """Cancel the latest jobs first, or each would be started on the resources that an earlier one frees."""
    for piece in in_pieces(ids[::-1]):
        master.ask(m.CancelJobs(piece), m.Done)


def followed(template: JobTemplate) -> JobTemplate:
    """Make the jobs wait for a `Spooler`, or a `LogFollower` with `hold`, rather than overflow their logs."""
    assert template.spec.command
    return template._replace(spec=replace(template.spec, command=replace(template.spec.command, followed=True)))
