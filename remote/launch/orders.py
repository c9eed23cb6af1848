"""What a daemon is told when it is started, and what it answers."""

from __future__ import annotations

import msgspec

from remote.wire.records import Settings
from remote.worker.options import WorkerOptions


class Order(msgspec.Struct, tag=True, kw_only=True):
    folder: bytes
    foreground: bool = False
    debug: bool = False

    @property
    def role(self) -> str:
        return type(self).__name__.removesuffix("Order").lower()


class MasterOrder(Order):
    port: int
    settings: Settings
    monitor: tuple[str, int]
    """Where the monitor listens, for when it has to be started again."""


class MonitorOrder(Order):
    master_port: int
    token: str
    listener: int
    """The descriptor of a listening socket, which the daemon inherits."""


class WorkerOrder(Order):
    address: str
    token: str
    options: WorkerOptions
    with_master: bool = False
    """This is the worker that `xparl start` runs."""


class Outcome(msgspec.Struct):
    error: str = ""
    address: str = ""
    worker: str = ""
    offer: str = ""
    remarks: list[str] = []
