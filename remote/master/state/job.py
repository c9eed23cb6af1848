"""The master's record of one job. It is stored as it stands, so its fields follow the rule in `protocol.records`."""

import msgspec
from msgspec.structs import replace

from remote.protocol import retries
from remote.protocol.records import Ending, Grant, JobSpec, JobState, Place, Variables
from remote.protocol.secret_names import looks_secret
from remote.resources import Resources


class Job(msgspec.Struct, omit_defaults=True):
    spec: JobSpec
    user: str
    client: str
    program: str
    submitted_at: float
    state: JobState = "queued"
    """A job is `running` from its grant until no process is left, which includes starting and dying."""
    attempt: int = 0
    grant: Grant | None = None
    """The latest attempt's grant. The job holds it only while `running`."""
    hostname: str = ""
    storage: str = ""
    place: Place | None = None
    ending: Ending | None = None
    ended_attempt: int = 0
    cancelled: str = ""
    """If the job was cancelled, who or what asked for that, completing "The job ..."."""
    started_at: float | None = None
    ended_at: float | None = None
    order: int = 0
    """Numbers the jobs in the order of their submission."""
    losses: int = 0
    """Attempts of a command that ended with their worker, and did not use up a retry."""
    rerun_as: str = ""
    preemptions: int = 0
    resume_on: str = ""
    """The worker that the job waits for, because the files of its last attempt are there."""
    resumes: bool = False
    """The latest attempt started with the files of the attempt before it."""
    gpu_memory_seen: int = 0
    """The bytes that the job books from now on, because it was preempted for lack of GPU memory."""
    first_started_at: float | None = None
    run_s: float = 0.0
    secrets: Variables = ()
    """The variables that look like secrets. The store keeps them in a file of their own, until the job ends."""
    secrets_file: str = ""
    """In a stored record, the name of that file. In a loaded record, the name remains only if the file was lost."""
    secret_names: tuple[bytes, ...] = ()
    """The names of those variables, whose values a rerun must be given again."""
    first_run: str = ""
    """For a rerun, the id of the job that was first submitted, however many reruns lie between."""
    reported: bool = False
    """`xparl wait` has shown the job's user that the job failed."""
    replaced: bool = False
    """The job failed, and a later submission has taken its place under its name."""
    shares_with: str = ""
    """Running jobs with the same value take turns on their CPUs. A borrower's grant books fewer than it asked for."""

    @property
    def is_live(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def is_ending(self) -> bool:
        """Whether a live actor will serve no more calls, and only waits for its processes to be gone."""
        if self.state == "running" and self.ending and self.ended_attempt == self.attempt:
            policy = retries.Policy(self.spec.interface.max_restarts)
            if policy.decide(self.ending.cause, self.attempt - 1) == "stop":
                return True
        return bool(self.cancelled)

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
        """Decide whether another attempt follows one with this ending, and count a loss or a preemption."""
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


def split_secrets(spec: JobSpec, inherited: Variables = ()) -> tuple[JobSpec, Variables]:
    """Return the spec without its secret variables, and those variables. The job's own override `inherited` ones."""
    if not (spec.env or inherited):
        return spec, ()
    plain = {name: value for name, value in dict(spec.env).items() if not looks_secret(name, value)}
    secrets = tuple(pair for pair in dict(inherited + spec.env).items() if pair[0] not in plain)
    return replace(spec, env=tuple(plain.items())), secrets
