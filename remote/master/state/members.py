"""The master's entries for the workers and clients that it believes alive."""

from __future__ import annotations

from dataclasses import dataclass, field

from remote.protocol.messages import Attach
from remote.protocol.records import WorkerLoad, WorkerSpec
from remote.transport.listener import Peer


@dataclass(eq=False)
class WorkerEntry:
    spec: WorkerSpec
    deadline: float
    """When it is given up on, unless heard from."""
    peer: Peer | None = None
    """None while it is away."""
    epoch: int = -1
    load: WorkerLoad = field(default_factory=WorkerLoad)
    user: str = ""
    """Whose token it joined with."""
    draining: bool = False
    used_at: float = 0.0
    """When it last had a job."""


@dataclass(eq=False)
class ClientEntry:
    greeting: Attach
    user: str
    program: str
    connected_at: float
    peer: Peer | None = None
    deadline: float = 0.0
    """Counts only while it is away."""
    recovered: bool = False
    """Known only from the store: it has not yet attached to this master."""
