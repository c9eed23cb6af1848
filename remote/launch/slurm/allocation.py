"""The Slurm allocation that this process runs in. Many sites set no cgroup limits, so only its variables tell."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from remote.exceptions import ClusterError
from remote.launch.slurm import commands as slurm
from remote.resources import MIB, UNIT
from remote.worker.options import WorkerOptions

_ENDLESS_S = 364 * 24 * 3600
"""Slurm may show a job without a time limit as having a year left."""


class Allocation(NamedTuple):
    """This process's part of it, on this node."""

    job: str
    cpus: int
    memory: int | None
    gpus: int
    ends_at: float | None


def origin(job: str) -> str:
    return f"slurm:{job}"


def find(env: Mapping[str, str]) -> Allocation | None:
    """The shell that `salloc` opens on a login node has a job's id too, but no node's name."""

    def number(name: str) -> int:
        return int(env[name]) if env.get(name, "").isdecimal() else 0

    if not (env.get("SLURM_JOB_ID") and env.get("SLURMD_NODENAME") and (cpus := number("SLURM_CPUS_ON_NODE"))):
        return None
    gpus = number("SLURM_GPUS_ON_NODE") or len(env.get("SLURM_JOB_GPUS", "").replace(",", " ").split())
    mib = number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * cpus or number("SLURM_MEM_PER_GPU") * gpus
    tasks = env.get("SLURM_GTIDS", "").count(",") + 1  # `srun` runs the same command once for each
    return Allocation(
        env["SLURM_JOB_ID"],
        max(cpus // tasks, 1),
        mib * MIB // tasks or None,
        gpus,
        number("SLURM_JOB_END_TIME") or None,
    )


def fitted(options: WorkerOptions, allocation: Allocation, with_gpus: bool) -> tuple[WorkerOptions, list[str]]:
    """The options for a worker in there, and remarks for the user. Slurm names the GPUs, by CUDA_VISIBLE_DEVICES."""
    ends_at, remarks = allocation.ends_at, []
    if ends_at is None:  # Slurm has the variable only since 23.02
        try:
            left_s = slurm.seconds_left(allocation.job)
            ends_at = None if left_s is None or left_s > _ENDLESS_S else time.time() + left_s
        except (ClusterError, ValueError) as error:
            remarks.append(f"The end of Slurm job {allocation.job} is not known, so it may cut jobs short: {error}")
    return replace(
        options,
        cpu=allocation.cpus * UNIT if options.cpu is None else options.cpu,
        gpu_num=allocation.gpus if with_gpus else options.gpu_num,
        memory=options.memory or allocation.memory,
        ends_at=ends_at,
        origin=origin(allocation.job),
    ), remarks
