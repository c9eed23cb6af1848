"""The ended jobs that the master remembers. Actors come and go fast, so they cannot crowd out commands."""

from __future__ import annotations

from collections import Counter, OrderedDict, deque

from remote.master.state.job import Job
from remote.protocol import limits


class EndedJobs(OrderedDict[str, Job]):
    """By id, oldest end first. Add only through `remember`."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.originals: dict[str, str] = {}
        """For each job that is a rerun, the job that it is a copy of. The newest is last."""
        self._actors: deque[str] = deque()
        self._commands: deque[str] = deque()

    def remember(self, job: Job) -> Job | None:
        """Returns the job that is forgotten to make room."""
        ids, limit = (self._commands, limits.ENDED_COMMANDS) if job.spec.command else (self._actors, limits.ENDED_JOBS)
        self[job.spec.id] = job
        self.counts[job.state] += 1
        ids.append(job.spec.id)
        if job.rerun_as:
            self.originals[job.rerun_as] = job.spec.id
        if len(ids) <= limit:
            return None
        forgotten = self.pop(ids.popleft())
        self.counts[forgotten.state] -= 1
        self.originals.pop(forgotten.spec.id, None)
        self.originals.pop(forgotten.rerun_as, None)
        return forgotten
