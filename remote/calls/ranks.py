"""A process's place among ranks: the JOIN record that tells an actor its own, and other launchers' variables."""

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
    first: WorkerSpec
    """Where rank 0 runs. Each rank works out for itself at which address it reaches that."""
    port: Port
    spans_hosts: bool


def of_no_task(env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Less what Slurm or MPI tells one of its tasks. Libraries such as Lightning would take a job for that task."""
    return {name: value for name, value in env.items() if not _OF_A_TASK.fullmatch(name)}


def of_no_rank(env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Less torchrun's variables too. This is for a worker's own, since a submitter may have set these for the job."""
    return {name: value for name, value in of_no_task(env).items() if not _OF_TORCHRUN.fullmatch(name)}
