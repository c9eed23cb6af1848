"""How a GPU's memory is divided between high and low jobs. The master places by this, and the worker enforces it."""

from __future__ import annotations

from remote.protocol.records import GpuShare
from remote.resources import UNIT, Resources


def states_its_need(wanted: Resources) -> bool:
    return bool(wanted.gpu_memory) or wanted.gpu < UNIT


def can_be_throttled(wanted: Resources) -> bool:
    """Whether SIGSTOP quiets a low job's GPU.

    An engine may run a container out of the signal's reach. With several GPUs or ranks, NCCL's kernels go on spinning
    while they wait for a peer that has been stopped.
    """
    return not (wanted.container or wanted.has_peers or wanted.gpu > UNIT)


def booking(wanted: Resources, size: int) -> int:
    """The bytes that a job is taken to need. "A whole GPU" cannot mean all of its memory if two are to share it."""
    if not states_its_need(wanted):
        return max(size // (2 if wanted.priority == "high" else 4), 1)
    return max(wanted.gpu_memory, wanted.gpu % UNIT * size // UNIT, 1)


def headroom(size: int) -> int:
    return size // 20


def claim(share: GpuShare, held: int, size: int) -> int:
    """The bytes that low jobs must leave to a high one. With a whole GPU it may go on growing."""
    return max(share.expected, held + (headroom(size) if share.gpu == UNIT else 0))


def next_booking(held: int, size: int, growth: float = 1.1) -> int:
    """For a low job that gave way with that much. Its margin must not let a desktop keep it off every GPU."""
    return max(min(int(held * growth), size * 9 // 10), held)
