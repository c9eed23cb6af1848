"""The master's record of one job. It is stored as it stands, so its fields follow the rule in `wire.records`."""

from __future__ import annotations

import msgspec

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

    @property
    def is_live(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def title(self) -> str:
        return f"{self.spec.name or self.spec.label} ({self.spec.id})"
