"""Chooses the low job to preempt when a high job on the same GPU could run out of memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from remote.protocol import gpu_memory
from remote.protocol.records import Ending, GpuShare
from remote.resources import format_size


class GpuJob(NamedTuple):
    job: str
    share: GpuShare
    stated: bool
    """Whether the job said how much memory it needs, rather than only asking for a whole GPU."""


class GpuMemoryUsage(NamedTuple):
    size: int
    used: int
    outside: int
    held: Mapping[str, int]
    """The bytes that each job holds. This is empty if the driver does not tell the jobs apart."""


def job_to_preempt(usage: GpuMemoryUsage, highs: Sequence[GpuJob], lows: Sequence[GpuJob]) -> tuple[str, Ending] | None:
    """Choose a job that exceeds its booking, or else the last of `lows`, which is the newest. One may be enough."""
    if not (highs and lows):
        return None
    size, held = usage.size, usage.held
    for low in lows:
        if low.stated and held.get(low.job, 0) > low.share.memory:
            why = f"it held {format_size(held[low.job])} of GPU memory and had booked {format_size(low.share.memory)}"
            return _preempt(low, usage, why)
    if held:
        claimed = sum(_claim(high, usage) for high in highs)
        short = usage.outside + claimed + sum(held.get(low.job, 0) for low in lows) > size
    elif all(one.stated for one in (*highs, *lows)):
        short = usage.used - usage.outside > sum(one.share.expected for one in (*highs, *lows))
    else:
        short = size - usage.used < gpu_memory.headroom(size)
    return _preempt(lows[-1], usage, "the GPU's memory was running out") if short else None


def _claim(high: GpuJob, usage: GpuMemoryUsage) -> int:
    """Return the bytes to leave to a high job. One that keeps within its stated need gets no headroom beyond it."""
    held = usage.held.get(high.job, 0)
    within = high.stated and held <= high.share.expected
    return high.share.expected if within else gpu_memory.claim(high.share, held, usage.size)


def _preempt(low: GpuJob, usage: GpuMemoryUsage, why: str) -> tuple[str, Ending]:
    """The job's next attempt must book more memory, or the master would put it straight back on this GPU."""
    if usage.held:
        needed = gpu_memory.next_booking(usage.held.get(low.job, 0), usage.size)
    else:
        needed = gpu_memory.next_booking(low.share.memory, usage.size, growth=1.5)
        if needed == low.share.memory:  # The booking can grow no more, so book all that the job may have held.
            needed = usage.used - usage.outside
    text = f"was preempted for a high job, since {why}"
    return low.job, Ending("preempted", text, gpu_memory=max(needed, low.share.memory))
