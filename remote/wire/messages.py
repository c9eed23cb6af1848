"""The control messages, and their framing.

A frame is one byte of protocol version, then MessagePack of `(ref, message)`. A question has a `ref` above zero, and
its answer repeats it. The version byte stands outside the encoding so that any two releases can tell that they differ.
"""

# The wire's records do not postpone their annotations: every process would compile each one to build its decoder.
from typing import Annotated, Any, Literal, Union

import msgspec

from remote._version import VERSION
from remote.exceptions import ClusterError
from remote.resources import Amount
from remote.wire import limits
from remote.wire.errors import ErrorCode
from remote.wire.invitations import Step
from remote.wire.receipts import Receipt, Stamp
from remote.wire.records import (
    Digest,
    Ending,
    Grant,
    Id,
    Interface,
    JobSpec,
    JobState,
    Label,
    Principal,
    Report,
    Role,
    Route,
    Settings,
    Variables,
    WorkerLoad,
    WorkerSpec,
)
from remote.wire.status import ClusterView, JobView

PROTOCOL = 2
VERSION_FRAME = bytes([PROTOCOL]) + VERSION.encode()
"""The answer to a frame of another protocol."""

_PIECE = msgspec.Meta(max_length=limits.JOBS_PER_MESSAGE)
_PREFIX = bytes([PROTOCOL])


class Message(msgspec.Struct, tag=True, omit_defaults=True):
    pass


# Between any two peers


class Done(Message):
    pass


class Refused(Message):
    """The request was not carried out."""

    code: ErrorCode
    text: str

    @property
    def fatal(self) -> bool:
        """Whether every later request with this token will be refused too."""
        return self.code == "revoked"


REVOKED = Refused("revoked", "wrong token: it has been revoked")


class Hello(Message):
    """Ask who is there, without joining as a client."""


class Welcome(Message):
    user: str
    role: Role
    settings: Settings
    machine: str
    version: str
    time: float


class Closing(Message):
    """The cluster is being stopped for good."""


# From a client to the master


class Attach(Message):
    """Join as a client, or come back after a lost connection. `epoch` rises with each connection."""

    client: Id
    epoch: Amount
    hostname: Label = ""
    pid: int = 0
    script: Label = ""


class Detach(Message):
    pass


class Submit(Message):
    spec: JobSpec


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
    state: JobState
    route: Route | None = None
    ending: Ending | None = None
    ended_attempt: int = 0


class Cancel(Message):
    job: Label
    why: Label = ""


class FindActor(Message):
    name: Label


class Actor(Message):
    job: Id
    label: str
    interface: Interface
    route: Route | None = None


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
    """Like the fields above, only for the job's user and the owner."""
    place: str = ""
    """Of a waiting job, completing "It ..."."""


class GetStatus(Message):
    """How many jobs to list: the first of the queued, the latest of the ended, and by default all that run."""

    queued: Amount = 1000
    ended: Amount = 100
    running: Amount | None = None


FULL_STATUS = GetStatus(queued=5000, ended=1000)
"""What `xparl status --json` and the monitor's `/api/v1/cluster` ask."""


class Status(Message):
    cluster: ClusterView


class GetWorkers(Message):
    pass


class Workers(Message):
    workers: list[WorkerSpec]


class Drain(Message):
    """`worker` is an id, the start of one, or a host's name. Answered by `Workers`, and passed on to each of them."""

    worker: Label
    draining: bool


class Launchable(Message):
    """Up to `count` more workers like this could join, those on their way included. Answered by `Demand`.

    For a while the master counts them when it judges whether a request could ever fit. A card with no model is any.
    """

    shape: WorkerSpec
    count: Amount


class Demand(Message):
    """How many of those workers the waiting requests would use."""

    workers: int


class AddToken(Message):
    user: Annotated[str, msgspec.Meta(max_length=64)]
    role: Literal["user", "worker"] = "user"
    until_stop: bool = False


class RevokeToken(Message):
    user: Label


class ListTokens(Message):
    pass


class NewToken(Message):
    secret: bytes


class Tokens(Message):
    holders: list[Principal]


class GetMonitorKey(Message):
    pass


class MonitorKey(Message):
    """Opens the monitor, and nothing else, as the user who asked."""

    key: str


class RevokeMonitorKey(Message):
    """The caller's own key, unless the owner names a user. That user's next key is another."""

    user: Label = ""


class GetViewers(Message):
    pass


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


# About commands


class Task(msgspec.Struct, array_like=True):
    id: Id
    argv: tuple[bytes, ...]
    item: bytes = b""


class SubmitCommands(Message):
    """One job for each task, alike in all else. Answered by `Queued` once they are stored, or by `NeedBlobs`."""

    spec: JobSpec
    tasks: Annotated[list[Task], _PIECE]
    user: Annotated[str, msgspec.Meta(max_length=255)] = ""
    """Whom they belong to and are charged to. Only the owner may name another."""
    secrets: Variables = ()
    """The submitter's variables that look like secrets, which are left out of `Command.environment`."""


class Rerun(Message):
    """Pairs of an ended command's id, and the id for its copy. Answered by `Queued`."""

    jobs: Annotated[list[tuple[Id, Id]], _PIECE]
    secrets: Variables = ()
    """The caller's values for `SecretNames`. Only the caller's own jobs get them."""


class ListReruns(Message):
    """Answered by `Reruns`. `after` is the last answer's `up_to`."""

    after: Amount = 0


class Copy(msgspec.Struct, array_like=True):
    job: str
    first_run: str
    user: str
    item: bytes


class Reruns(Message):
    """The next of the reruns that have shipped files and an item, and that the caller may touch."""

    copies: list[Copy]
    up_to: int


class GetSecretNames(Message):
    """Answered by `SecretNames`, for those of the jobs that are the caller's own."""

    ids: Annotated[list[Id], _PIECE]


class SecretNames(Message):
    names: list[bytes]


class NoteReported(Message):
    """The caller has been shown that these jobs failed. Those of other users are passed over."""

    ids: Annotated[list[Id], _PIECE]


class Queued(Message):
    unfit: str = ""
    """If no present worker could ever run them, why, completing "It ..."."""
    missing: list[str] = []
    """The secret variables that the originals had, and that their reruns go without."""


class FindJobs(Message):
    """Answered by `JobIds`. Each text is an id, the start of one, or a name; one that means no job is refused."""

    texts: Annotated[list[Label], _PIECE]
    classes: bool = False
    """A text may also be the name of a class, for all the caller's actors of it."""


class ListJobs(Message):
    """Answered by `JobIds`, in the order of submission."""

    ended: bool = False


class JobIds(Message):
    ids: list[str]


class GetJobs(Message):
    """Answered by `JobViews`, which leaves out those that the master does not know."""

    ids: Annotated[list[Id], _PIECE]


class JobViews(Message):
    jobs: list[JobView]


class CancelJobs(Message):
    """All, or none if one is another user's."""

    ids: Annotated[list[Id], _PIECE]


# Between a worker and the master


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
    stands_in_for: Label = ""
    """The id of a worker whose loop is held up, when this comes over another connection than that worker's own."""


class Leave(Message):
    why: Label
    failed: bool = False


class Dismiss(Message):
    """The master has struck the worker off, and it should exit. `why` completes "The worker ..."."""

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
    displaces: list[Id] = []
    """Low jobs that must be ended, and be gone, before this one starts."""
    resumes: bool = False
    """The attempt is to find the files of the last one."""


class Kill(Message):
    job: Id
    attempt: int
    why: str
    preempted: bool = False


class Reported(Message):
    """Also sent to the clients that watch the job."""

    report: Report


class Forget(Message):
    """The master has stored this attempt's end."""

    job: Id
    attempt: int


# Between a client and a worker


class Watch(Message):
    """Ask for the attempt's end and, from `log_offset` on, for the job's log."""

    job: Id
    attempt: Amount
    client: Id | None = None
    log_offset: Amount | None = None


class Unwatch(Message):
    job: Id


class ReadLog(Message):
    """With `tail`, start about that many bytes before the end. With `hold`, the job waits for this reader."""

    job: Id
    offset: Amount = 0
    tail: Amount | None = None
    hold: bool = False


class Log(Message):
    """Pieces of output, each with its descriptor (1 or 2). A watcher gets the next `Log` after `LogTaken`."""

    job: Id
    pieces: list[tuple[int, bytes]]
    next_offset: int
    final: bool = False


class LogTaken(Message):
    job: Id


class ListFiles(Message):
    """With `beside`, also what lies beside the job's working folder, such as the files of earlier attempts."""

    job: Id
    start: Amount = 0
    beside: bool = False


class FileEntry(msgspec.Struct, array_like=True):
    name: bytes
    """As `wire.written` has it. In a mirror it is the client's absolute path."""
    stamp: Stamp
    mode: int
    """The whole `st_mode`. Only a mirror has links and empty folders."""
    link: bytes = b""
    receipt: Receipt | None = None


class Files(Message):
    """What the job wrote, less what has gone home."""

    files: list[FileEntry]
    more: bool = False
    keep_s: float | None = None
    """How long the worker keeps an ended job's log, and its files once they are fetched."""
    cwd: bytes = b""
    """The client's working folder, for a job that has a mirror."""
    discarded: bool = False


class Fetched(Message):
    """These files have arrived. Answered by `Done`."""

    job: Id
    receipts: list[Receipt]
    more: bool = False
    """Another piece follows at once, so the worker need not yet go over the job's folder."""


class JobFolder(msgspec.Struct, array_like=True):
    """An ended job's folder on a worker, with the number and the bytes of the files that nobody has fetched."""

    job: str
    user: str
    files: int
    size: int


class ListFolders(Message):
    """Ask for the folders with unfetched files or, with `prefix`, for all those whose ids start so."""

    prefix: Label = ""


class Folders(Message):
    """Only those that the caller may see."""

    folders: list[JobFolder]


class Discard(Message):
    """Remove an ended job's files. Answered by `Folders`, with its folder as it was, if it had files."""

    job: Id


class ReadFile(Message):
    job: Id
    path: bytes
    offset: Amount = 0


class FileChunk(Message):
    data: bytes


class Inspect(Message):
    job: Id
    stack: bool = False


class Activity(Message):
    cpu_s: float
    memory: int
    calls: int
    method: str
    method_s: float
    stack: str = ""
    serving_port: int = 0
    """A command's `XPARL_PORT`, if something listens there."""


class Examine(Message):
    pass


class Health(Message):
    """What `xparl doctor` needs of a worker. `job_ports` are open now: some of its jobs', and one for the test."""

    time: float
    version: str
    python: str
    open_files: int
    disk_free: int
    job_ports: list[int]
    port_range: tuple[int, int]
    silent_gpus: list[int]


# Between `xparl invite` and `xparl offer`


class Invitation(Message):
    step: Step


_Any: Any = Union[tuple(Message.__subclasses__())]  # noqa: UP007 - built at run time
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[Amount, _Any]).decode


class BadMessage(Exception):
    """A peer sent bytes that are no message."""


class VersionMismatch(ClusterError):
    """A peer speaks another protocol."""


def encode(message: Message, ref: int = 0) -> bytes:
    return _PREFIX + _encode((ref, message))


def decode(frame: bytes) -> tuple[int, Message]:
    if not frame:
        raise BadMessage("an empty frame")
    if frame[0] != PROTOCOL:
        release = frame[1:33].decode(errors="replace")
        raise VersionMismatch(
            f"version mismatch: the other side runs xparl {release} (protocol {frame[0]}), and this side runs "
            f"xparl {VERSION} (protocol {PROTOCOL}). Install the same release on both"
        )
    try:
        decoded: tuple[int, Message] = _decode(memoryview(frame)[1:])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadMessage(str(error)) from None
    return decoded
