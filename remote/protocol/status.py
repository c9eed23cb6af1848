"""The cluster as `xparl status --json` shows it. These field names are public.

CPUs and GPUs are counted as users count them, memory is in bytes, and times are Unix seconds.
"""

import msgspec

from remote.protocol.records import Throttle


class Total(msgspec.Struct):
    total: int | float
    free: int | float
    """What a new job could book. A worker that takes no job has nothing free, and nor has a lost GPU."""
    booked: int | float = 0


class GpuView(msgspec.Struct):
    index: int
    uuid: str
    model: str
    memory: int
    booked: int | float
    memory_booked: int
    memory_outside: int
    memory_used: int | None
    utilisation: int | None
    temperature: int | None
    jobs: list[str]
    high: list[str] = []
    low: list[str] = []
    """Both are among `jobs`. Low jobs are not counted in what is booked."""
    throttle: Throttle | None = None
    lost: bool = False
    """The GPU no longer answers, and is given to no job."""


class WorkerView(msgspec.Struct):
    id: str
    hostname: str
    pid: int
    state: str
    reason: str
    ip: str
    port: int
    version: str
    python: str
    cpu: Total
    gpu: Total
    memory: Total
    slots: Total
    cpu_percent: float
    memory_used: int
    gpus: list[GpuView] = msgspec.field(name="cards")
    origin: str = ""
    ends_at: float | None = None
    unfetched_jobs: int = 0
    unfetched_bytes: int = 0
    """Of ended jobs' files that nobody has fetched. Workers that share a state folder show the same ones."""
    machine_cpus: int = 0
    machine_memory: int = 0
    """What `cpu_percent` and `memory_used` are parts of. The worker may offer less. They are 0 until it has said."""


class ClientView(msgspec.Struct):
    id: str
    user: str
    hostname: str
    pid: int
    script: str
    connected_at: float
    actors: int


class JobView(msgspec.Struct):
    id: str
    kind: str
    name: str
    user: str
    state: str
    worker: str | None
    pid: int | None
    reason: str
    client: str | None
    hostname: str | None
    n_cpu: int | float
    n_gpu: int | float
    gpu_memory: int
    max_memory: int
    gpus: list[int]
    attempts: int
    exit_code: int | None
    signal: int | None
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    item: str | None = None
    time_limit: float | None = None
    rerun_as: str | None = None
    priority: str = "normal"
    preemptions: int = 0
    first_started_at: float | None = None
    run_s: float = 0.0
    """Of all the attempts that have ended."""
    rerun_of: str | None = None
    plain_exit: bool = False
    """The command exited of its own accord, so `reason` says no more than `exit_code`."""

    @property
    def is_live(self) -> bool:
        return self.state in ("queued", "running")

    def duration_s(self, now: float) -> float:
        """How long it has waited, or else how long its latest attempt has run."""
        since = self.submitted_at if self.state == "queued" else self.started_at or self.submitted_at
        return max((self.ended_at or now) - since, 0)


class ShareView(msgspec.Struct):
    user: str
    usage: float
    """Recent use, in CPU seconds."""
    share: float
    """That as a part of everyone's."""
    running: int
    queued: int
    next: bool


class Event(msgspec.Struct):
    time: float
    kind: str
    subject: str
    text: str
    count: int = 1
    """Above 1, it also stands for earlier events that were like it."""
    user: str = ""
    """Whose job it is about, if the master still knows the job."""


class ClusterView(msgspec.Struct):
    address: str
    monitor_url: str | None
    version: str
    cpu: Total
    gpu: Total
    memory: Total
    workers: list[WorkerView]
    clients: list[ClientView]
    jobs: list[JobView]
    job_counts: dict[str, int]
    """Of every job that the master knows, by state; `jobs` may be cut short."""
    events: list[Event]
    shares: list[ShareView] = []
    """Least recent use first."""
    latest_rerun: str | None = None
    """The newest copy's id. Only when this changes does anything change about a job that has ended."""
