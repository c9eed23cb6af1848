"""The master's entries for the workers and clients that it believes alive."""

from dataclasses import dataclass, field

from remote.protocol.messages import Attach
from remote.protocol.records import WorkerLoad, WorkerSpec
from remote.protocol.status import FunctionView
from remote.transport.listener import Peer


@dataclass(eq=False)
class WorkerEntry:
    spec: WorkerSpec
    deadline: float
    """When the master gives up on the worker, unless it hears from the worker first."""
    peer: Peer | None = None
    """None while the worker is away."""
    epoch: int = -1
    load: WorkerLoad = field(default_factory=WorkerLoad)
    user: str = ""
    """The user whose token the worker joined with."""
    draining: bool = False
    used_at: float = 0.0
    """When the worker last had a job."""


@dataclass(eq=False)
class ClientEntry:
    greeting: Attach
    user: str
    program: str
    connected_at: float
    peer: Peer | None = None
    deadline: float = 0.0
    """When the master gives up on the client. This counts only while the client is away."""
    recovered: bool = False
    """The client is known only from the store, and has not yet attached to this master."""
    functions: list[FunctionView] = field(default_factory=list)
