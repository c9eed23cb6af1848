"""Reads this process's Slurm allocation from Slurm's variables, since many sites set no cgroup limits to read."""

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
    """The part of an allocation that this process may use on this node."""

    job: str
    cpus: int
    memory: int | None
    gpus: int
    ends_at: float | None


def origin(job: str) -> str:
    return f"slurm:{job}"


def find(env: Mapping[str, str]) -> Allocation | None:
    """Return None outside an allocation. The shell that `salloc` opens on a login node has a job id, but no node."""

    def number(name: str) -> int:
        return int(env[name]) if env.get(name, "").isdecimal() else 0

    job, cpus = env.get("SLURM_JOB_ID"), number("SLURM_CPUS_ON_NODE")
    if not (job and env.get("SLURMD_NODENAME") and cpus):
        return None
    gpus = number("SLURM_GPUS_ON_NODE") or len(env.get("SLURM_JOB_GPUS", "").replace(",", " ").split())
    mib = number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * cpus or number("SLURM_MEM_PER_GPU") * gpus
    tasks = env.get("SLURM_GTIDS", "").count(",") + 1  # `srun` runs the command once for each task on the node.
    ends_at = number("SLURM_JOB_END_TIME") or None
    return Allocation(job, max(cpus // tasks, 1), mib * MIB // tasks or None, gpus, ends_at)


def fit_options(options: WorkerOptions, allocation: Allocation, with_gpus: bool) -> tuple[WorkerOptions, list[str]]:
    """Return a worker's options within the allocation, and remarks. CUDA_VISIBLE_DEVICES says which GPUs are meant."""
    ends_at, remarks = allocation.ends_at, []
    if ends_at is None:  # Slurm sets SLURM_JOB_END_TIME only since 23.02.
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
