"""The records of this user's masters, workers, monitors and launchers on this machine."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Literal

import msgspec

from remote.home.locations import host_folder, write_private
from remote.system import host
from remote.system.host import Address

DaemonRole = Literal["master", "worker", "monitor", "launcher"]


class Daemon(msgspec.Struct, frozen=True):
    """A recorded process. The boot id and start time tell it from a later process that has the same pid."""

    role: DaemonRole
    address: str
    pid: int
    boot_id: str
    start_ticks: int | None
    with_master: bool = False
    """For a worker, whether `xparl start` started it along with a master."""

    @classmethod
    def of_this_process(cls, role: DaemonRole, address: Address, with_master: bool = False) -> Daemon:
        return cls(role, str(address), os.getpid(), host.boot_id(), _start_ticks(os.getpid()), with_master)

    @property
    def path(self) -> Path:
        return host_folder() / "daemons" / f"{self.role}-{self.pid}.json"

    def is_running(self) -> bool:
        ticks = _start_ticks(self.pid)
        return self.boot_id == host.boot_id() and ticks is not None and ticks == self.start_ticks

    def record(self) -> None:
        write_private(self.path, msgspec.json.encode(self))

    def erase(self) -> None:
        self.path.unlink(missing_ok=True)


def _start_ticks(pid: int) -> int | None:
    """Return the start in ticks since boot, which no change of the clock moves, or None if the process has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else int(fields[19])


def running_daemons() -> list[Daemon]:
    """Return this user's daemons on this machine, and remove the records of those that have ended."""
    daemons = []
    for path in sorted((host_folder() / "daemons").glob("*.json")):
        try:
            daemon = msgspec.json.decode(path.read_bytes(), type=Daemon)
        except (OSError, msgspec.DecodeError):
            continue
        if daemon.is_running():
            daemons.append(daemon)
        else:
            path.unlink(missing_ok=True)
    return daemons
