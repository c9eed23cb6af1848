"""The records that describe workers, jobs and grants, in messages and in the master's store.

Fields are encoded by name. A new field needs a default, and none may be renamed: stored records must keep opening.
"""

from typing import Annotated, Literal

import msgspec

from remote.protocol import limits
from remote.resources import Amount, Custom, Priority, Resources

Id = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-z][0-9a-z-]{0,39}\Z")]
"""Ids become file names, so the pattern admits nothing that could name another path."""
Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Label = Annotated[str, msgspec.Meta(max_length=1000)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]
Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]
Capacity = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]
"""An amount on one machine. The bound lets the sum over a whole cluster fit in a message."""
Key = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
RequirementLine = Annotated[str, msgspec.Meta(pattern=r"\A[0-9A-Za-z][ -~]*\Z", max_length=limits.PACKAGES_BYTES)]
"""The pattern admits nothing that a requirements file would take for a flag, or for a second line."""
Variables = tuple[tuple[bytes, bytes], ...]

Role = Literal["owner", "user", "worker"]
JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Cause = Literal["finished", "cancelled", "crashed", "lost", "no_room", "not_started", "preempted"]
IfExists = Literal["error", "get", "replace"]


UNBUFFERED = {b"PYTHONUNBUFFERED": b"1"}
"""Set for every command. On a pipe, Python would buffer what is printed and lose it when the job is killed."""


def printable(text: str, limit: int = 1000) -> str:
    """Make text fit for a message: paths and names can hold lone surrogates, which UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()[:limit]


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """The base of all records: immutable, and encoded without the fields that have their defaults."""


class Settings(Record, frozen=True):
    """What `xparl start` chose for the whole cluster."""

    host: str = ""
    encrypted: bool = True
    worker_timeout_s: float = 8.0
    client_timeout_s: float = 60.0
    monitor_url: str | None = None

    @property
    def heartbeat_s(self) -> float:
        return min(1.0, self.worker_timeout_s / 4)

    @property
    def connection_timeout_s(self) -> float:
        """A little longer than the master waits, so that a dead machine is not reported as a broken connection."""
        return self.worker_timeout_s + 1


class Principal(Record, frozen=True):
    """The holder of a token. `keys` are the `tokens.keys_of` of the token, then those of the user's call secret."""

    user: str
    role: Role
    keys: tuple[bytes, ...] = ()
    until_stop: bool = False
    """The token is revoked when the cluster is stopped."""
    monitor_epoch: int = 0
    """How often this user's key to the monitor has been revoked."""


class Gpu(Record, frozen=True):
    index: Amount
    uuid: Label
    model: Label
    memory: Annotated[int, msgspec.Meta(ge=1, le=1 << 48)]
    exclusive: bool = False
    """The GPU's compute mode admits one process at a time."""


class MemoryLimit(Record, frozen=True):
    """A machine's memory, or a cgroup's limit. Workers that report equal limits share that memory."""

    id: Label
    size: Capacity


class WorkerSpec(Record, frozen=True):
    """What a worker offers, and how to reach it. `id` is new for each worker process."""

    id: Id
    hostname: Label
    cpu: Capacity
    memory: Capacity
    slots: Capacity
    gpus: tuple[Gpu, ...] = msgspec.field(default=(), name="cards")
    pid: int = 0
    ip: Label = "127.0.0.1"
    port: Port = 0
    key: bytes = b""
    machine: Label = ""
    beside_master: bool = False
    """The worker is reached at whichever address reaches the master."""
    storage: Label = ""
    """Workers with the same value see the same job folders."""
    version: Label = ""
    python: Label = ""
    engine: Label = ""
    """The container engine that works there, if any."""
    origin: Label = ""
    """What started the worker, such as "ssh:HOST" or "slurm:JOBID"."""
    ends_at: Annotated[float, msgspec.Meta(ge=0, le=1e12)] | None = None
    """When the worker's allocation ends, in Unix seconds."""
    idle_timeout_s: Seconds = 0.0
    """The master dismisses the worker after this long without a job. 0 means never."""
    memory_limits: Annotated[tuple[MemoryLimit, ...], msgspec.Meta(max_length=16)] = ()
    """The limits that the worker runs under, outermost first."""
    custom: Custom = ()
    sealed_port: Port = 0
    """Where sealed connections begin, or 0 if the worker has no port to spare."""


class Throttle(Record, frozen=True, omit_defaults=False):
    """How the low jobs on a GPU are held back. Listings show it, so these field names are public."""

    state: Literal["learning", "sharing", "idle", "no_signal"]
    share: float
    """The fraction of recent time in which the low jobs were allowed to run."""
    speed: float | None
    """The high job's recent speed, as a part of its speed alone."""
    note: Label
    """Completes "The low job ..."."""


class GpuLoad(Record, frozen=True):
    uuid: Label
    outside: Amount = 0
    """Bytes held by processes that are not the cluster's."""
    used: Amount | None = None
    utilisation: int | None = None
    temperature: int | None = None
    held: tuple[tuple[Id, Amount], ...] = ()
    """The bytes that each job holds. Filled in only while a high or low job is on the GPU, if the driver tells."""
    throttle: Throttle | None = None
    silent: bool = False
    """The GPU no longer answers, and is given to no job."""
    index_differs: bool = False
    """CUDA may know the GPU by another index than NVML does."""


class HeldValues(Record, frozen=True):
    """The values that a worker holds for one client: how many, and their bytes in memory and on disk."""

    client: Id
    count: Capacity
    memory: Capacity
    disk: Capacity


class WorkerLoad(Record, frozen=True):
    cpu_percent: float = 0.0
    memory_used: Amount = 0
    gpus: tuple[GpuLoad, ...] = msgspec.field(default=(), name="cards")
    trouble: Label = ""
    """Why the worker can take no job now, such as a full disk."""
    unfetched_jobs: Amount = 0
    unfetched_bytes: Amount = 0
    machine_cpus: Capacity = 0
    machine_memory: Capacity = 0
    """The whole machine's CPUs and memory, which `cpu_percent` and `memory_used` refer to."""
    values: tuple[HeldValues, ...] = ()
    """One entry for each client that owns values on the worker."""


class GpuShare(Record, frozen=True):
    uuid: str
    gpu: int
    memory: int
    expected: int = 0
    """The bytes that a high or low job is assumed to need, or 0 if it cannot share the GPU with the other kind."""


class Grant(Record, frozen=True):
    worker: str
    cpu: int = 0
    memory: int = 0
    gpus: tuple[GpuShare, ...] = msgspec.field(default=(), name="cards")
    priority: Priority = "normal"
    custom: Custom = ()


class Interface(Record, frozen=True):
    """What a handle must know of its class, so that a process can hold one without importing the class."""

    lineage: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    generators: tuple[str, ...] = ()
    wait: bool = True
    concurrency: Annotated[int, msgspec.Meta(ge=1)] = 1
    max_restarts: Amount = 0


class Group(Record, frozen=True):
    """Jobs that are granted together or not at all. With `per_worker`, that many ranks share each worker."""

    id: Id
    size: Annotated[int, msgspec.Meta(ge=1, le=10_000)]
    rank: Amount
    per_worker: Amount = 0


class Command(Record, frozen=True):
    """What makes a job a batch command. With `JobSpec.cwd` it runs in the submitter's folder, else in a private one."""

    argv: tuple[bytes, ...] = ()
    item: bytes = b""
    environment: Digest | None = None
    """The blob of the submitter's variables, less secrets, as MessagePack pairs. With None, the worker's apply."""
    time_limit_s: Seconds = 0.0
    retries: Amount = 0
    after: tuple[Id, ...] = ()
    image: Label = ""
    data_image: Label = ""
    followed: bool = False
    """The submitter reads all the output, so the worker pauses the job before its log would drop unread output."""
    variables: Label = ""
    """A digest of `environment`, less what differs between logins. It tells apart the jobs of a shell's loop."""


class JobSpec(Record, frozen=True):
    """What a client asks to have run."""

    id: Id
    label: Label
    resources: Resources
    interface: Interface = Interface()
    name: Label | None = None
    detached: bool = False
    group: Group | None = None
    start_timeout_s: Seconds = 300.0
    waits_if_unfit: bool = msgspec.field(default=False, name="patient")
    """Wait even if no present worker could ever fit the job."""
    python: bytes = b""
    python_required: bool = False
    python_version: Label = ""
    env: Variables = ()
    cwd: bytes = b""
    bundle: Digest | None = None
    constructor: Digest | None = None
    """Stored for an actor that must be built without its creator's help."""
    command: Command | None = None
    code: Digest | None = None
    """The client's own modules, as it imported them."""
    follows_client: bool = False
    """The job runs in its client's working folder, or in a mirror of that folder, and not in a private one."""
    if_exists: IfExists = "error"
    """What the master does if a live actor of the same user has `name`."""
    packages: Annotated[tuple[RequirementLine, ...], msgspec.Meta(max_length=limits.PACKAGES)] = ()
    """What the worker installs on top of the job's interpreter."""
    prefers_worker: Label = ""
    """The id of a worker that gets the job if it has room when the job's turn comes. The job never waits for it."""

    @property
    def blobs(self) -> list[str]:
        digests = self.bundle, self.code, self.constructor, self.command.environment if self.command else None
        return [digest for digest in digests if digest]


class Place(Record, frozen=True):
    """Where one attempt's process listens on its worker. For a command, `port` is its `XPARL_PORT`."""

    pid: int
    port: Port = 0
    ipc: bytes = b""
    gpus: tuple[int, ...] = ()
    encrypted: bool = True
    silence_s: Seconds = 9.0
    """How long a connection to the process may be silent before it counts as broken."""
    log_offset: Amount = 0
    """Where this attempt's output starts in the job's log."""
    key: bytes = b""
    """The public key that an actor shows over TCP. Each attempt has its own."""


class Route(Record, frozen=True):
    attempt: int
    worker: WorkerSpec
    place: Place


class Ending(Record, frozen=True):
    """How an attempt ended. `text` completes the sentence "The job ..."."""

    cause: Cause
    text: str
    exit_code: int | None = None
    signal: int | None = None
    stderr: str = ""
    gpu_memory: Amount = 0
    """If the job was preempted for lack of GPU memory, the bytes that its next attempt should book."""
    plain_exit: bool = False
    """The command exited of its own accord, so the text says no more than the exit code."""


PREEMPTED = Ending("preempted", "was preempted by a job of higher priority")


class Report(Record, frozen=True):
    """What a worker knows of one attempt. `gone` says that none of the attempt's processes is left."""

    job: Id
    attempt: Amount
    place: Place | None = None
    ending: Ending | None = None
    gone: bool = False
