"""The options that a worker is started with."""

from __future__ import annotations

from typing import Literal

import msgspec

from remote.resources import Custom


class WorkerOptions(msgspec.Struct, frozen=True):
    cpu: int | None = None
    """The CPUs to offer, in parts of `UNIT`. None offers all that affinity and cgroups allow."""
    gpu_num: int | Literal["all"] = 0
    gpu_required: bool = False
    """With a `gpu_num` of "all", whether finding no GPU is an error."""
    gpu_ids: tuple[str, ...] = ()
    max_jobs: int | None = None
    advertise: str = ""
    ports: tuple[int, int] = (0, 0)
    preload: tuple[str, ...] = ()
    keep_s: float = 7 * 86400.0
    idle_timeout_s: float = 0.0
    memory: int | None = None
    """The bytes to offer. None offers all that the machine and cgroups allow."""
    ends_at: float | None = None
    origin: str = ""
    custom: Custom = ()
    value_memory: int | None = None
    """The bytes of shared values that are kept in memory. None gives a share of `memory`."""
    package_cache: str = ""
    """The folder for the environments of jobs' packages. By default it is in the state folder."""
