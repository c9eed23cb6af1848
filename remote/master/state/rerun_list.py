"""The reruns that a drop folder's watcher may have to deliver, in the order in which they were made."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import takewhile

from remote.master.state.accounts import Requester
from remote.master.state.job import Job
from remote.protocol import limits
from remote.protocol import messages as m


class RerunList:
    def __init__(self) -> None:
        self._copies: deque[tuple[int, m.Copy]] = deque(maxlen=limits.ENDED_COMMANDS)

    def add(self, jobs: Iterable[Job]) -> None:
        """A drop folder's job has shipped files and an item. Others are passed over."""
        for job in sorted((job for job in jobs if job.first_run), key=lambda job: job.order):
            if job.spec.bundle and job.spec.command and (item := job.spec.command.item):
                self._copies.append((job.order, m.Copy(job.spec.id, job.first_run, job.user, item[:256])))

    def since(self, caller: Requester, order: int) -> m.Reruns:
        newer = list(takewhile(lambda entry: entry[0] > order, reversed(self._copies)))
        piece = [entry for entry in reversed(newer) if caller.may_touch(entry[1].user)][: limits.JOBS_PER_MESSAGE]
        last = piece or self._copies
        return m.Reruns([copy for _, copy in piece], last[-1][0] if last else 0)
