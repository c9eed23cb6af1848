"""Between a worker and the master."""

from remote.protocol.messages.common import Message
from remote.protocol.records import Grant, Id, JobSpec, Label, Principal, Report, Settings, WorkerLoad, WorkerSpec
from remote.resources import Amount


class Register(Message):
    """Join, or come back, with every attempt whose end the master has not acknowledged."""

    spec: WorkerSpec
    epoch: Amount
    reports: list[Report] = []
    load: WorkerLoad = WorkerLoad()
    draining: bool = False


class Registered(Message):
    principals: list[Principal]
    settings: Settings


class Purge(Message):
    """The master gave up on these attempts. End them, then register again."""

    attempts: list[tuple[Id, int]]


class Rejoin(Message):
    """The master does not know this connection."""


class Heartbeat(Message):
    load: WorkerLoad | None = None
    clients: list[Id] = []
    """Clients with an open connection to the worker, which are therefore alive."""
    backup_for: Label = ""
    """The id of a stalled worker, if this heartbeat comes from that worker's backup thread and connection."""
    skips: Amount = 0
    """What the last `SkipHeartbeats` said."""


class SkipHeartbeats(Message):
    """The cluster is large, so leave out up to this many heartbeats in a row if they would tell nothing new."""

    count: Amount


class Leave(Message):
    why: Label
    failed: bool = False


class Dismiss(Message):
    """The master has removed the worker, which should now exit. `why` completes "The worker ..."."""

    why: str


class Principals(Message):
    principals: list[Principal]


class Launch(Message):
    spec: JobSpec
    attempt: int
    user: str
    grant: Grant
    secret: bytes = b""
    """The job's own credential, which the master honours until the attempt ends."""
    call_secret: bytes = b""
    """What all jobs of this user present to workers and actors."""
    preempts: list[Id] = []
    """Low jobs that must be ended, and be gone, before this one starts."""
    resumes: bool = False
    """The attempt starts with the files of the attempt before it."""


class Kill(Message):
    job: Id
    attempt: int
    why: str
    preempted: bool = False


class Reported(Message):
    """The worker sends this to the master, and to the clients that watch the job."""

    report: Report


class Forget(Message):
    """The master has stored this attempt's end."""

    job: Id
    attempt: int
