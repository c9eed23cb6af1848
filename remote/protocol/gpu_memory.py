"""How a GPU's memory is divided between high and low jobs. The master plans by these rules, as does the worker."""

from remote.protocol.records import GpuShare
from remote.resources import UNIT, Resources


def states_its_need(wanted: Resources) -> bool:
    """Whether the job says how much GPU memory it needs, in bytes or as a fraction of a GPU."""
    return bool(wanted.gpu_memory) or wanted.gpu < UNIT


def can_be_throttled(wanted: Resources) -> bool:
    """Whether SIGSTOP makes a low job stop using its GPU.

    A container engine may run the job where the signal does not reach it. With several GPUs or ranks, NCCL's kernels go
    on spinning while they wait for a peer that has been stopped.
    """
    return not (wanted.container or wanted.has_peers or wanted.gpu > UNIT)


def booking(wanted: Resources, size: int) -> int:
    """Return the bytes that a job is assumed to need. Two jobs can share "a whole GPU", so it means only a part."""
    if not states_its_need(wanted):
        return max(size // (2 if wanted.priority == "high" else 4), 1)
    return max(wanted.gpu_memory, wanted.gpu % UNIT * size // UNIT, 1)


def headroom(size: int) -> int:
    return size // 20


def claim(share: GpuShare, held: int, size: int) -> int:
    """Return the bytes that low jobs must leave to a high job. A job with a whole GPU gets room to grow."""
    return max(share.expected, held + (headroom(size) if share.gpu == UNIT else 0))


def next_booking(held: int, size: int, growth: float = 1.1) -> int:
    """Return a preempted job's next booking. The margin stops at 90% of the GPU, since a desktop may use the rest."""
    return max(min(int(held * growth), size * 9 // 10), held)
