"""Chooses which of the machine's GPUs a worker offers."""

from __future__ import annotations

from typing import NamedTuple

from remote.exceptions import ClusterError
from remote.protocol.records import Gpu
from remote.worker.options import WorkerOptions


class Inventory(NamedTuple):
    gpus: list[Gpu]
    unusable: dict[int, str]
    """For each index of a GPU that cannot be offered, the reason, which completes "GPU 3 ..."."""
    error: str = ""
    """Why no GPU can be seen at all."""


def choose(options: WorkerOptions, found: Inventory, inherited: str | None) -> tuple[list[Gpu], list[str]]:
    """Return the GPUs to offer, and remarks for the user. `inherited` is the worker's own `CUDA_VISIBLE_DEVICES`."""
    visible = found.gpus if inherited is None else _inherit(found.gpus, inherited)
    usable = [gpu for gpu in visible if gpu.index not in found.unusable]
    unusable = [gpu for gpu in visible if gpu.index in found.unusable]
    remarks = [f"GPU {gpu.index} {found.unusable[gpu.index]}; it is not offered." for gpu in unusable]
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
    """Read the list as CUDA does: it ends at the first entry that names no GPU, and numbers only readable GPUs."""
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
