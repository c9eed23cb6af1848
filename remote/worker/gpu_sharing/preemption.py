"""Which low job must leave a GPU so that a high one does not run out of memory."""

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
    """It said how much memory it needs, and did not just ask for a whole GPU."""


class GpuMemoryUsage(NamedTuple):
    size: int
    used: int
    outside: int
    held: Mapping[str, int]
    """By job. Empty if the driver does not tell the jobs apart."""


def job_to_preempt(usage: GpuMemoryUsage, highs: Sequence[GpuJob], lows: Sequence[GpuJob]) -> tuple[str, Ending] | None:
    """`lows` are in the order of their coming. One is chosen at a time, since that may be enough."""
    if not (highs and lows):
        return None
    size, held = usage.size, usage.held
    for low in lows:
        if low.stated and held.get(low.job, 0) > low.share.memory:
            sizes = format_size(held[low.job]), format_size(low.share.memory)
            return _verdict(
                low, usage, "gave way to a high job, since it held {} of GPU memory and had booked {}".format(*sizes)
            )
    if held:
        claimed = sum(_claim(high, usage) for high in highs)
        short = usage.outside + claimed + sum(held.get(low.job, 0) for low in lows) > size
    elif all(one.stated for one in (*highs, *lows)):
        short = usage.used - usage.outside > sum(one.share.expected for one in (*highs, *lows))
    else:
        short = size - usage.used < gpu_memory.headroom(size)
    return (
        _verdict(lows[-1], usage, "gave way to a high job, since the GPU's memory was running out") if short else None
    )


def _claim(high: GpuJob, usage: GpuMemoryUsage) -> int:
    """One that keeps to what it said needs no headroom beyond that."""
    held = usage.held.get(high.job, 0)
    within = high.stated and held <= high.share.expected
    return high.share.expected if within else gpu_memory.claim(high.share, held, usage.size)


def _verdict(low: GpuJob, usage: GpuMemoryUsage, text: str) -> tuple[str, Ending]:
    """It books more from now on, or it would be put straight back."""
    if usage.held:
        needed = gpu_memory.next_booking(usage.held.get(low.job, 0), usage.size)
    else:
        needed = gpu_memory.next_booking(low.share.memory, usage.size, growth=1.5)
        if needed == low.share.memory:  # with no margin left to add, only all that may be its own is more
            needed = usage.used - usage.outside
    return low.job, Ending("preempted", text, gpu_memory=max(needed, low.share.memory))
