"""The configuration that a daemon is given when it is started, and the outcome that it answers with."""

import os
from collections.abc import Sized
from pathlib import Path
from typing import Any

import msgspec

from remote.exceptions import ClusterError
from remote.home import locations
from remote.protocol.records import Settings
from remote.resources import UNIT, Custom, format_count, format_custom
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
    """The monitor's address, which the master needs to restart the monitor."""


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
    """Whether `xparl start` ran this worker beside its master."""
    launched: bool = False
    """Whether `xparl launch` started the worker. If so, the worker offers the GPUs of its Slurm allocation too."""


class Ticket(msgspec.Struct, tag=True):
    """A worker's configuration for another machine, which chooses the state folder. Slurm launches store it."""

    address: str
    token: str
    options: WorkerOptions
    state_dir: bytes = b""
    debug: bool = False

    def config(self, foreground: bool = False) -> WorkerConfig:
        state_dir = Path(os.fsdecode(self.state_dir)) if self.state_dir else None
        folder = os.fsencode(locations.state_folder(Address.parse(self.address).port, state_dir))
        fields: dict[str, Any] = {"folder": folder, "foreground": foreground, "debug": self.debug}
        return WorkerConfig(self.address, self.token, self.options, launched=True, **fields)


class LauncherConfig(DaemonConfig):
    ticket: Ticket
    """Holds the launcher's own address and token. The workers get a copy with theirs."""
    workers: int
    max_workers: int
    sbatch_arguments: list[bytes]
    cwd: bytes
    wait_s: float


AnyConfig = MasterConfig | MonitorConfig | WorkerConfig | LauncherConfig | Ticket


class StartOutcome(msgspec.Struct):
    error: str = ""
    master_unreachable: bool = False
    address: str = ""
    worker: str = ""
    offer: str = ""
    remarks: list[str] = []
    failed_workers: int = 0
    """How many of a Slurm launcher's first workers did not start."""


class StartError(ClusterError):
    """A daemon has answered that it cannot start."""

    def __init__(self, text: str, master_unreachable: bool = False) -> None:
        super().__init__(text)
        self.master_unreachable = master_unreachable


def describe_offer(cpu: int, gpus: Sized, custom: Custom = ()) -> str:
    parts = [format_count(cpu, "CPU"), *(format_custom(name, amount) for name, amount in custom)]
    return f"{', '.join(parts)} and {format_count(len(gpus) * UNIT, 'GPU')}"
