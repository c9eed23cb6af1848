"""Reads GPUs through NVML, NVIDIA's management library. Any one query can fail while the others work."""

from __future__ import annotations

from typing import Any

import psutil
import pynvml

from remote.protocol.records import Gpu
from remote.worker.machine.gpu_inventory import Inventory
from remote.worker.machine.gpu_memory_use import GpuReading

_ERRORS = pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, UnicodeDecodeError
"""A driver that is older than pynvml causes the second error, and the GPU names under WSL cause the third."""


def _query(name: str, *args: Any) -> Any:
    """Return an NVML function's result, or None. It is looked up by name, since each release of pynvml lacks some."""
    function = getattr(pynvml, f"nvmlDevice{name}", None)
    try:
        return function(*args) if function else None
    except _ERRORS:
        return None


def _memory(handle: Any) -> Any:
    """Return the GPU's memory figures, or None if it uses the machine's memory. Raise if the GPU does not answer."""
    # Version 2, from driver 510 on, tells apart what the driver reserves for itself.
    if memory := _query("GetMemoryInfo", handle, pynvml.nvmlMemory_v2):
        return memory
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError_NotSupported:
        return None


def inventory() -> Inventory:
    try:
        pynvml.nvmlInit()
    except _ERRORS as error:
        return Inventory([], {}, f"NVML says: {error}")
    return _list_gpus()


def _list_gpus() -> Inventory:
    try:
        count = pynvml.nvmlDeviceGetCount()
    except _ERRORS as error:
        return Inventory([], {}, f"NVML says: {error}")
    found = Inventory([], {})
    for index in range(count):
        try:
            gpu, why_unusable = _describe(index)
        except _ERRORS as error:
            gpu, why_unusable = Gpu(index, "", "", 1), f"cannot be read: {error}"
        found.gpus.append(gpu)
        if why_unusable:
            found.unusable[index] = why_unusable
    return found


def _describe(index: int) -> tuple[Gpu, str]:
    """Return the GPU, and the reason that it cannot be offered, if there is one."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    uuid, model = pynvml.nvmlDeviceGetUUID(handle), _query("GetName", handle) or "unknown model"
    mig, mode = _query("GetMigMode", handle), _query("GetComputeMode", handle)
    if mig and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
        return Gpu(index, uuid, model, 1), "is in MIG mode, which xparl does not schedule"
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        return Gpu(index, uuid, model, 1), "is in the compute mode Prohibited"
    memory = _memory(handle)
    size = memory.total - getattr(memory, "reserved", 0) if memory and memory.total else psutil.virtual_memory().total
    return Gpu(index, uuid, model, size, exclusive=mode not in (None, pynvml.NVML_COMPUTEMODE_DEFAULT)), ""


def indices_may_differ() -> bool:
    """Return whether CUDA may number GPUs differently: it skips any that is hidden, has failed or is in MIG mode."""
    found = _list_gpus()
    return bool(found.error or found.unusable)


def read(gpu: Gpu) -> GpuReading | None:
    """Return the GPU's current use, or None if it no longer answers."""
    handle = _query("GetHandleByIndex", gpu.index)
    if handle is None:
        return None
    rates = _query("GetUtilizationRates", handle)
    processes = {
        process.pid: process.usedGpuMemory
        for kind in ("Compute", "Graphics")
        for process in _query(f"Get{kind}RunningProcesses", handle) or ()
    }
    try:
        memory = _memory(handle)
        used_by_processes = None if None in processes.values() else sum(processes.values())
        used = memory.used if memory else used_by_processes
    except _ERRORS:
        if rates is None:  # NVML may still give out the handle of a GPU that has fallen off the bus.
            return None
        used = None
    temperature = _query("GetTemperatureV", handle, pynvml.NVML_TEMPERATURE_GPU)
    if temperature is None:  # Older drivers have only this function, which CUDA 14 removes.
        temperature = _query("GetTemperature", handle, pynvml.NVML_TEMPERATURE_GPU)
    return GpuReading(used, rates.gpu if rates else None, temperature, processes)
