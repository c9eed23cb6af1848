"""Works out how much of a GPU's memory each job holds, and how much is held by processes outside the cluster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple


class GpuReading(NamedTuple):
    used: int | None
    utilisation: int | None
    temperature: int | None
    processes: dict[int, int | None]
    """The bytes that each pid holds. In a container these may be the host's pids, so never signal them."""


def outside_memory(reading: GpuReading, our_pids: Collection[int], booked: int, before: int, unseen: int = 0) -> int:
    """Return the bytes that other processes hold on a GPU on which the jobs have `booked` bytes.

    `before` is the last result. `unseen` is the part of `booked` for containers whose pids are not in `our_pids`.
    """
    if reading.used is None:
        return before
    if not booked:
        return reading.used
    ours = [size for pid, size in reading.processes.items() if pid in our_pids]
    rest, ours_at_most = reading.used, booked
    if ours and None not in ours:
        rest, ours_at_most = max(reading.used - sum(size or 0 for size in ours), 0), unseen
    # The owner of the rest is unknown. Outsiders are taken to hold what they held before, or what exceeds the bookings.
    return max(min(before, rest), rest - ours_at_most)


def held_by_job(reading: GpuReading, jobs: Mapping[int, str]) -> dict[str, int]:
    """Return the bytes that each job holds, or nothing if the driver does not say. `jobs` maps pids to job ids."""
    held: Counter[str] = Counter()
    for pid, size in reading.processes.items():
        if pid in jobs:
            if size is None:
                return {}
            held[jobs[pid]] += size
    return dict(held)


def held_by_guess(ours: int, booked: Mapping[str, int]) -> dict[str, int]:
    """Divide `ours` bytes in proportion to the bookings, for jobs that the driver does not tell apart."""
    total = sum(booked.values())
    return {job: ours * memory // total for job, memory in booked.items() if ours}
