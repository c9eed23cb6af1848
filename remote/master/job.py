"""The master's record of one job. It is stored as it stands, so its fields follow the rule in `wire.records`."""

from __future__ import annotations

import msgspec

from remote.wire import limits
from remote.wire.records import Ending, Grant, JobSpec, JobState, Place


class Job(msgspec.Struct, omit_defaults=True):
    spec: JobSpec
    user: str
    client: str
    program: str
    submitted_at: float
    state: JobState = "queued"
    """`running` from the grant until no process is left, so it covers starting and dying."""
    attempt: int = 0
    grant: Grant | None = None
    """Of the latest attempt. It is held only while the job is `running`."""
    hostname: str = ""
    storage: str = ""
    place: Place | None = None
    ending: Ending | None = None
    ended_attempt: int = 0
    cancelled: str = ""
    """Who or what asked for the end, completing "The job ..."."""
    started_at: float | None = None
    ended_at: float | None = None
    order: int = 0
    """Rises with each job that is submitted."""
    losses: int = 0
    """Attempts of a command that ended with their worker, and did not use up a retry."""
    rerun_as: str = ""

    @property
    def is_live(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def kind(self) -> str:
        return "command" if self.spec.command else "actor"

    def takes_another_attempt(self, ending: Ending) -> bool:
        """Decide, and count, what follows an attempt that ended so."""
        command = self.spec.command
        if not ending.invites_restart:
            return False
        if command is None:
            return self.attempt <= self.spec.interface.max_restarts
        # In the submitter's folder, an attempt on a worker that is only cut off may still be writing.
        if ending.cause == "lost" and not self.spec.cwd and self.losses < limits.LOSSES:
            self.losses += 1
            return True
        return self.attempt - self.losses <= command.retries

    @property
    def title(self) -> str:
        return f"{self.spec.name or self.spec.label} ({self.spec.id})"
