"""Between a client and the master: actors, listings, tokens and blobs."""

from typing import Annotated, Literal

import msgspec

from remote.protocol import limits, records
from remote.protocol.error_codes import ErrorCode
from remote.protocol.messages.common import Message
from remote.protocol.records import Digest, Ending, Id, Label, Principal, Route, WorkerSpec
from remote.protocol.status import ClusterView, FunctionView, JobView, WorkerView
from remote.resources import Amount, Resources


class Attach(Message):
    """Join as a client, or come back after a lost connection. `epoch` rises with each connection."""

    client: Id
    epoch: Amount
    hostname: Label = ""
    pid: int = 0
    script: Label = ""
    pid_namespace: Label = ""


class Detach(Message):
    """Leave as a client, which ends the client's actors unless they are detached."""


class ReportFunctions(Message):
    """The totals of the client's remote functions, in place of the earlier ones. Answered by `Done`."""

    functions: Annotated[list[FunctionView], msgspec.Meta(max_length=limits.FUNCTION_NAMES)]


class Submit(Message):
    spec: records.JobSpec


class NeedBlobs(Message):
    """Upload these, then submit the job again."""

    job: Id
    digests: list[Digest]


class Declined(Message):
    job: Id
    code: ErrorCode
    text: str


class Follow(Message):
    """Ask for a `JobUpdate` now, and whenever the job gets a route, loses it, or ends."""

    job: Id


class JobUpdate(Message):
    """`ending` belongs to attempt `ended_attempt`, which is an earlier one if the job was started again."""

    job: Id
    state: records.JobState
    route: Route | None = None
    ending: Ending | None = None
    ended_attempt: int = 0
    worker_is_away: bool = False
    """The master has no connection to the route's worker, and will give up on the attempt unless that returns."""


class Cancel(Message):
    job: Label
    why: Label = ""


class FindActor(Message):
    name: Label


class Actor(Message):
    job: Id
    label: str
    interface: records.Interface
    route: Route | None = None


class Existing(Message):
    """Answers the `Submit` of `job` with `if_exists="get"`: that job was not made, since `actor` has its name."""

    job: Id
    actor: Actor


class Explain(Message):
    """`job` may be the start of an id, or a name."""

    job: Label


class Explanation(Message):
    job: JobView
    stderr: str = ""
    holder: WorkerSpec | None = None
    """A live worker that has the job's log and files."""
    log_offset: int = 0
    command: list[bytes] = []
    """Like the fields above, this is filled in only for the job's user and the owner."""
    place: str = ""
    """Where a waiting job stands in the queue, completing "It ..."."""


class GetStatus(Message):
    """How many jobs to list: the first of the queued, the latest of the ended, and by default all that run."""

    queued: Amount = 1000
    ended: Amount = 100
    running: Amount | None = None
    functions: bool = False
    """List the clients' functions too, which can make the answer much longer."""
    workers: bool = True
    """Without the workers, the totals are 0."""


FULL_STATUS = GetStatus(queued=5000, ended=1000, functions=True)
"""What `xparl status --json` and the monitor's `/api/v1/cluster` ask."""


class StatusPart(Message):
    """Some rows of a long `Status`, sent ahead of it with the same `ref`. The asker's connection joins them."""

    workers: list[WorkerView]
    jobs: list[JobView]


class Status(Message):
    cluster: ClusterView

    def prepend(self, parts: list[StatusPart]) -> None:
        self.cluster.workers[:0] = [worker for part in parts for worker in part.workers]
        self.cluster.jobs[:0] = [job for part in parts for job in part.jobs]


class GetTurn(Message):
    """Ask whether the turn is another user's. Answered by `Turn`."""

    workers: Annotated[list[Id], msgspec.Meta(max_length=limits.JOBS_PER_MESSAGE)] = []
    """The workers that run the asker's processes."""


class Turn(Message):
    ask_again_s: float
    others_run: bool
    """Other users have running jobs."""
    requests: dict[str, Resources] = {}
    """If the user who goes next is another one, and has used no more than the asker, that user's first jobs."""
    free_cpu: int = 0
    """With `requests`, the most CPUs that any one worker has free."""
    draining: list[str] = []
    """Those of the asker's workers that are draining."""


class GetWorkers(Message):
    """Answered by `Workers`, which lists only those that meet every condition that is given."""

    ids: Annotated[list[Id], msgspec.Meta(max_length=limits.JOBS_PER_MESSAGE)] | None = None
    machine: Label | None = None
    most: Annotated[int, msgspec.Meta(ge=1, le=1 << 30)] | None = None
    """Of more workers than this, the answer has a sample that differs from time to time."""


class Workers(Message):
    workers: list[WorkerSpec]


class Drain(Message):
    """`worker` is an id, the start of one, or a host's name. Answered by `Workers`, and passed on to each of them."""

    worker: Label
    draining: bool


class Launchable(Message):
    """Up to `count` more workers like this could join, those on their way included. Answered by `Demand`.

    For a while the master counts them when it judges whether a request could ever fit. An empty GPU model matches all.
    """

    shape: WorkerSpec
    count: Amount


class Demand(Message):
    """How many of the `Launchable` workers the waiting requests would use."""

    workers: int


class AddToken(Message):
    user: Annotated[str, msgspec.Meta(max_length=64)]
    role: Literal["user", "worker"] = "user"
    until_stop: bool = False


class RevokeToken(Message):
    user: Label


class ListTokens(Message):
    """Answered by `Tokens`."""


class NewToken(Message):
    secret: bytes


class Tokens(Message):
    holders: list[Principal]


class GetMonitorKey(Message):
    """Answered by `MonitorKey`."""


class MonitorKey(Message):
    """Opens the monitor, and nothing else, as the user who asked."""

    key: str


class RevokeMonitorKey(Message):
    """Revoke the caller's own key, unless the owner names a user. That user then gets a different key."""

    user: Label = ""


class GetViewers(Message):
    """Answered by `Viewers`."""


class Viewers(Message):
    """Who may open the monitor, by the `password_key` of their monitor key."""

    by_digest: dict[bytes, Principal]


class PutBlob(Message):
    """Answered by `Done` once the master has the whole blob, else by `BlobChunk` with no data."""

    digest: Digest
    size: Amount
    offset: Amount = 0
    data: bytes = b""


class GetBlob(Message):
    digest: Digest
    offset: Amount = 0


class BlobChunk(Message):
    size: int
    data: bytes = b""
