"""Which GPUs a worker offers, and how much of each is taken by processes outside the cluster."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from remote.exceptions import ClusterError
from remote.protocol.records import Gpu, GpuLoad, Grant
from remote.worker.options import WorkerOptions


class Inventory(NamedTuple):
    gpus: list[Gpu]
    unusable: dict[int, str]
    """Why a GPU cannot be offered, by index, completing "GPU 3 ..."."""
    error: str = ""
    """Why no GPU can be seen at all."""


class GpuReading(NamedTuple):
    used: int | None
    utilisation: int | None
    temperature: int | None
    processes: dict[int, int | None]
    """Bytes by pid. In a container these may be the host's pids, so never act on a process by them."""


def inventory() -> Inventory:
    """pynvml takes 40 ms and 3 MiB to import, which a machine without the driver is spared."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError as error:
        return Inventory([], {}, f"The NVIDIA driver's library, NVML, cannot be loaded: {error}")
    from remote.worker.machine import nvml

    return nvml.inventory()


def choose(options: WorkerOptions, found: Inventory, inherited: str | None) -> tuple[list[Gpu], list[str]]:
    """The GPUs to offer, and remarks for the user. `inherited` is the worker's own `CUDA_VISIBLE_DEVICES`."""
    visible = found.gpus if inherited is None else _inherit(found.gpus, inherited)
    usable = [gpu for gpu in visible if gpu.index not in found.unusable]
    remarks = [
        f"GPU {gpu.index} {found.unusable[gpu.index]}; it is not offered." for gpu in visible if gpu not in usable
    ]
    if options.gpu_ids:
        chosen = [_named(name, found, visible) for name in options.gpu_ids]
        if len(set(chosen)) < len(chosen):
            raise ClusterError(f"--gpu {','.join(options.gpu_ids)} names a GPU twice")
        return chosen, []
    count = max(len(usable), options.gpu_required) if options.gpu_num == "all" else options.gpu_num
    if count > len(usable):
        why = found.error or ("" if inherited is None else f"CUDA_VISIBLE_DEVICES is {inherited!r}")
        shortfall = f"asked for {options.gpu_num} GPU(s), but {len(usable) or 'none'} can be used here."
        raise ClusterError(" ".join([shortfall, *remarks, why]).strip())
    if usable and not count:
        remarks.append(
            f"This machine has {len(usable)} GPU(s), which are not offered. To offer them, add --gpu_num all."
        )
    return usable[:count], remarks


def _matching(gpus: list[Gpu], name: str) -> Gpu | None:
    if name.isascii() and name.isdigit():
        return next((gpu for gpu in gpus if gpu.index == int(name)), None)
    matches = [gpu for gpu in gpus if len(name) > len("GPU-") and gpu.uuid.casefold().startswith(name.casefold())]
    return matches[0] if len(matches) == 1 else None


def _inherit(gpus: list[Gpu], inherited: str) -> list[Gpu]:
    """As CUDA reads the list: it ends at the first entry that names no GPU, and numbers only readable GPUs."""
    by_number = {str(number): gpu for number, gpu in enumerate(gpu for gpu in gpus if gpu.uuid)}
    visible: list[Gpu] = []
    for name in inherited.split(","):
        name = name.strip()
        gpu = by_number.get(name.lstrip("0") or "0") if name.isdigit() else _matching(gpus, name)
        if gpu is None or gpu in visible:
            break
        visible.append(gpu)
    return visible


def _named(name: str, found: Inventory, visible: list[Gpu]) -> Gpu:
    gpu = _matching(found.gpus, name)
    if gpu is None:
        present = found.error or f"The GPUs here are: {', '.join(str(gpu.index) for gpu in found.gpus) or 'none'}"
        raise ClusterError(f"there is no GPU {name} on this machine. {present}")
    if gpu not in visible:
        raise ClusterError(f"GPU {name} is not in this shell's CUDA_VISIBLE_DEVICES")
    if gpu.index in found.unusable:
        raise ClusterError(f"GPU {name} {found.unusable[gpu.index]}")
    return gpu


def for_cuda(offered: Iterable[Gpu], grant: Grant, loads: Iterable[GpuLoad]) -> str:
    """A job's `CUDA_VISIBLE_DEVICES`. It has indices unless they could mislead, since libraries call `int` on them."""
    granted, by_uuid = {share.uuid for share in grant.gpus}, any(load.index_differs for load in loads)
    gpus = sorted((gpu for gpu in offered if gpu.uuid in granted), key=lambda gpu: gpu.index)
    return ",".join(gpu.uuid if by_uuid else str(gpu.index) for gpu in gpus)


def outside_memory(reading: GpuReading, our_pids: Collection[int], booked: int, before: int, unseen: int = 0) -> int:
    """The bytes that outsiders hold on a GPU on which our jobs have `booked` bytes. `before` is the last answer.

    `unseen` is the part of `booked` that belongs to containers whose processes are not among `our_pids`.
    """
    if reading.used is None:
        return before
    if not booked:
        return reading.used
    ours = [size for pid, size in reading.processes.items() if pid in our_pids]
    rest, ours_at_most = reading.used, booked
    if ours and None not in ours:
        rest, ours_at_most = max(reading.used - sum(size or 0 for size in ours), 0), unseen
    # Of what cannot be told apart, blame outsiders for what they had, or for what exceeds our bookings.
    return max(min(before, rest), rest - ours_at_most)


def held_by_job(reading: GpuReading, jobs: Mapping[int, str]) -> dict[str, int]:
    """Bytes by job, given the jobs by pid. Empty if the driver does not say."""
    held: Counter[str] = Counter()
    for pid, size in reading.processes.items():
        if pid in jobs:
            if size is None:
                return {}
            held[jobs[pid]] += size
    return dict(held)


def held_by_guess(ours: int, booked: Mapping[str, int]) -> dict[str, int]:
    """Divide `ours` bytes among jobs that the driver does not tell apart, as their bookings are."""
    total = sum(booked.values())
    return {job: ours * memory // total for job, memory in booked.items() if ours}
