"""What a daemon is told when it is started, and what it answers."""

from __future__ import annotations

import os
from pathlib import Path

import msgspec

from remote.exceptions import ClusterError
from remote.home import locations
from remote.protocol.records import Settings, WorkerSpec
from remote.resources import UNIT, format_count
from remote.system.host import Address
from remote.worker.options import WorkerOptions


class DaemonConfig(msgspec.Struct, tag=True, kw_only=True):
    folder: bytes
    foreground: bool = False
    debug: bool = False

    @property
    def role(self) -> str:
        return type(self).__name__.removesuffix("Config").lower()


class MasterConfig(DaemonConfig):
    port: int
    settings: Settings
    monitor: tuple[str, int] | None
    """Where the monitor listens, for when it has to be started again."""


class MonitorConfig(DaemonConfig):
    master_port: int
    token: str
    listener: int
    """The descriptor of a listening socket, which the daemon inherits."""


class WorkerConfig(DaemonConfig):
    address: str
    token: str
    options: WorkerOptions
    with_master: bool = False
    """This is the worker that `xparl start` runs."""
    launched: bool = False
    """It came by a `Ticket`. A Slurm allocation that it finds itself in is then all its own, GPUs included."""


class Ticket(msgspec.Struct, tag=True):
    """A worker's order as it travels to another machine, which alone knows where its state belongs."""

    address: str
    token: str
    options: WorkerOptions
    state_dir: bytes = b""
    debug: bool = False

    def config(self, foreground: bool = False) -> WorkerConfig:
        top = Path(os.fsdecode(self.state_dir)) if self.state_dir else None
        folder = os.fsencode(locations.state_folder(Address.parse(self.address).port, top))
        return WorkerConfig(
            self.address,
            self.token,
            self.options,
            launched=True,
            folder=folder,
            foreground=foreground,
            debug=self.debug,
        )


class LauncherConfig(DaemonConfig):
    ticket: Ticket
    """With the launcher's own address and token, which it replaces for the workers."""
    workers: int
    most: int
    arguments: list[bytes]
    """For sbatch, which runs in `cwd`."""
    cwd: bytes
    wait_s: float


class StartOutcome(msgspec.Struct):
    error: str = ""
    master_unreachable: bool = False
    address: str = ""
    worker: str = ""
    offer: str = ""
    remarks: list[str] = []
    failed_workers: int = 0
    """Of a launcher: how many of its first workers did not start."""


class StartError(ClusterError):
    """A daemon has answered that it cannot start."""

    def __init__(self, text: str, master_unreachable: bool = False) -> None:
        super().__init__(text)
        self.master_unreachable = master_unreachable


def describe_offer(spec: WorkerSpec) -> str:
    return f"{format_count(spec.cpu, 'CPU')} and {format_count(len(spec.gpus) * UNIT, 'GPU')}"
