"""A process's rank: the body of the JOIN record that gives an actor its rank, and other launchers' rank variables."""

from __future__ import annotations

import re
from collections.abc import Mapping

from remote.protocol.records import Port, Record, WorkerSpec

_OF_A_TASK = re.compile(
    rb"SLURM_(NTASKS.*|NPROCS|PROCID|LOCALID|NODEID|GTIDS|TASK.*|STEP.*|SRUN_.*|NNODES|JOB_NUM_NODES|CPUS_PER_TASK)"
    rb"|(PMI|OMPI_COMM_WORLD|MV2_COMM_WORLD)_.*|PMIX_(?!MCA_).*|MPI_LOCAL(RANKID|NRANKS)"
)
_OF_TORCHRUN = re.compile(rb"((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")


class Membership(Record, frozen=True):
    rank: int
    size: int
    local_rank: int
    local_size: int
    worker_rank: int
    worker_count: int
    group: str
    first: WorkerSpec  # The worker that runs rank 0. Each rank works out its own address for that worker.
    port: Port
    spans_hosts: bool


def without_task_variables(env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Remove the variables of a Slurm or MPI task, since libraries such as Lightning would take a job for that task."""
    return {name: value for name, value in env.items() if not _OF_A_TASK.fullmatch(name)}


def without_rank_variables(env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Remove torchrun's variables too. Use this only on a worker's environment, since a submitter may set them."""
    return {name: value for name, value in without_task_variables(env).items() if not _OF_TORCHRUN.fullmatch(name)}
