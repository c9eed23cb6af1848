"""The one place that talks to NVIDIA's management library. Any query can fail on its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pynvml

from remote.wire.records import Card
from remote.worker.cards import Inventory, Reading


def _query(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):  # the second: a driver older than pynvml
        return None


def inventory() -> Inventory:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return Inventory([], {}, f"NVML says: {error}")
    found = Inventory([], {})
    for index in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            model = _query(pynvml.nvmlDeviceGetName, handle) or "unknown model"
            mig = _query(pynvml.nvmlDeviceGetMigMode, handle)
            if mig and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
                found.unusable[index] = "is in MIG mode, which xparl does not schedule"
                found.cards.append(Card(index, uuid, model, 1))
            else:
                found.cards.append(Card(index, uuid, model, pynvml.nvmlDeviceGetMemoryInfo(handle).total))
        except pynvml.NVMLError as error:
            found.unusable[index] = f"cannot be read: {error}"
            found.cards.append(Card(index, "", "", 1))
    return found


def read(card: Card) -> Reading | None:
    """None if the card no longer answers."""
    handle = _query(pynvml.nvmlDeviceGetHandleByIndex, card.index)
    if handle is None:
        return None
    # Version 2, from driver 510 on, leaves out what the driver reserves for itself.
    memory = _query(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or _query(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _query(pynvml.nvmlDeviceGetUtilizationRates, handle)
    if memory is None and rates is None:  # NVML may still give out the handle of a card that has fallen off the bus
        return None
    processes = [
        *(_query(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()),
        *(_query(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or ()),
    ]
    return Reading(
        memory.used if memory else None,
        rates.gpu if rates else None,
        _query(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        {process.pid: process.usedGpuMemory for process in processes},
    )
