"""The master's record of one job. It is stored as it stands, so its fields follow the rule in `protocol.records`."""

from __future__ import annotations

import msgspec
from msgspec.structs import replace

from remote.protocol import retries
from remote.protocol.records import Ending, Grant, JobSpec, JobState, Place, Variables
from remote.resources import Resources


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
    preemptions: int = 0
    resume_on: str = ""
    """The worker to wait for, since its files from the last attempt are there."""
    resumes: bool = False
    """The latest attempt started with those files."""
    gpu_memory_seen: int = 0
    """What it held when it gave way for want of GPU memory. From then on it books that much."""
    first_started_at: float | None = None
    run_s: float = 0.0
    secrets: Variables = ()
    """Dropped when the job ends. The store keeps them in a file of their own."""
    secrets_file: str = ""
    """That file, in a stored record. In a loaded one it is left only if the file was lost."""
    secret_names: tuple[bytes, ...] = ()
    """What a rerun needs again."""
    first_run: str = ""
    """Of a rerun: the job that was submitted, however many reruns lie between."""
    reported: bool = False
    """`xparl wait` has shown its user that it failed."""
    replaced: bool = False
    """It failed, and a later submission has taken its place under its name."""

    @property
    def is_live(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def bears_its_name(self) -> bool:
        return not (self.rerun_as or self.replaced)

    @property
    def kind(self) -> str:
        return "command" if self.spec.command else "actor"

    @property
    def resources(self) -> Resources:
        asked = self.spec.resources
        return replace(asked, gpu_memory=self.gpu_memory_seen) if self.gpu_memory_seen > asked.gpu_memory else asked

    def takes_another_attempt(self, ending: Ending) -> bool:
        """Decide, and count, what follows an attempt that ended so."""
        if command := self.spec.command:
            policy = retries.for_command(command.retries, private_folder=not self.spec.cwd)
            free_attempts = self.losses + self.preemptions
        else:
            policy, free_attempts = retries.Policy(self.spec.interface.max_restarts), 0
        decision = policy.decide(ending.cause, self.attempt - 1 - free_attempts, self.losses)
        if ending.cause == "preempted":
            self.preemptions += 1
            self.gpu_memory_seen = max(self.gpu_memory_seen, ending.gpu_memory)
        elif decision == "free_retry":
            self.losses += 1
        return decision != "stop"

    @property
    def keeps_its_folder(self) -> bool:
        """Whether the next attempt is to find the last one's files. After a loss, only if retries were asked for."""
        has_retries = bool(self.spec.command and self.spec.command.retries)
        return self.ending is not None and (self.ending.cause == "preempted" or has_retries)

    @property
    def title(self) -> str:
        return f"{self.spec.name or self.spec.label} ({self.spec.id})"
