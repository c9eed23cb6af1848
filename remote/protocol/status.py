"""The cluster as `xparl status --json` shows it. These field names are public.

CPUs and GPUs are counted as users count them, memory is in bytes, and times are Unix seconds.
"""

from typing import Annotated

import msgspec

from remote.protocol.records import Capacity, Label, Throttle

Duration = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


class Total(msgspec.Struct):
    total: int | float
    free: int | float
    """What a new job could book. A worker that takes no job has nothing free, and nor has a lost GPU."""
    booked: int | float = 0


class ValuesView(msgspec.Struct, frozen=True):
    """The values that workers hold for programs, and their bytes. A value counts once for each worker that has it."""

    count: int = 0
    memory: int = 0
    disk: int = 0


class FunctionView(msgspec.Struct):
    """The calls of one program's remote functions of one name. The program reports this itself, hence the bounds."""

    name: Label
    waiting: Capacity
    running: Capacity
    done: Capacity
    failed: Capacity
    cancelled: Capacity
    total_s: Duration
    mean_s: Duration | None
    longest_s: Duration | None
    """The times are those of the calls that have run to an end, and None while there is none."""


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
    """The jobs in `high` and `low` are also in `jobs`. What is booked does not count low jobs."""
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
    """Files of ended jobs that nobody has fetched. Workers that share a state folder report the same files."""
    machine_cpus: int = 0
    machine_memory: int = 0
    """The whole machine's amounts, which `cpu_percent` and `memory_used` refer to. 0 until the worker reports."""
    resources: dict[str, Total] = {}
    """The custom resources that the worker offers, by name."""
    values: ValuesView = ValuesView()


class ClientView(msgspec.Struct):
    id: str
    user: str
    hostname: str
    pid: int
    script: str
    connected_at: float
    actors: int
    values: ValuesView = ValuesView()
    functions: list[FunctionView] = []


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
    """The total running time of the attempts that have ended."""
    rerun_of: str | None = None
    plain_exit: bool = False
    """The command exited of its own accord, so `reason` says no more than `exit_code`."""
    resources: dict[str, int | float] = {}
    """The custom resources that the job asks for, by name."""

    @property
    def is_live(self) -> bool:
        return self.state in ("queued", "running")

    def duration_s(self, now: float) -> float:
        """Return how long a queued job has waited, or else how long the job's latest attempt has run."""
        since = self.submitted_at if self.state == "queued" else self.started_at or self.submitted_at
        return max((self.ended_at or now) - since, 0)


class ShareView(msgspec.Struct):
    user: str
    usage: float
    """Recent use, in CPU seconds."""
    share: float
    """`usage` as a fraction of all users' use."""
    running: int
    queued: int
    next: bool


class Event(msgspec.Struct):
    time: float
    kind: str
    subject: str
    text: str
    count: int = 1
    """A count above 1 includes earlier, similar events that are no longer listed."""
    user: str = ""
    """The user of the job that the event is about, if the master still knows the job."""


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
    """How many jobs the master knows in each state. `jobs` may list only some of them."""
    events: list[Event]
    shares: list[ShareView] = []
    """The user with the least recent use comes first."""
    latest_rerun: str | None = None
    """The id of the newest rerun. The views of ended jobs change only when this id does."""
    resources: dict[str, Total] = {}
    """The custom resources of all workers together, by name."""
