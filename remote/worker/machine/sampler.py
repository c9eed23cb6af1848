"""Measures the machine and its jobs on a thread of its own, since NVML and /proc can both be slow."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from remote.protocol.records import Gpu, GpuLoad, Grant, WorkerLoad
from remote.worker.gpu_sharing.manager import GpuSharing
from remote.worker.gpu_sharing.preemption import GpuMemoryUsage
from remote.worker.machine import gpu_memory_use

log = logging.getLogger(__name__)

_LOAD_PERIOD_S = 1.0
_MEMORY_PERIOD_S = 0.2


class SampledJob(NamedTuple):
    id: str
    keeper_pid: int
    grant: Grant
    on_excess: Callable[[int], None]
    """Is called with the bytes in use if the job exceeds the memory of its grant."""
    contained: bool = False


class ProcessTree:
    """All processes at one moment. One scan serves every job, where `psutil`'s `children` would scan for job."""

    def __init__(self) -> None:
        self._children: defaultdict[int, list[psutil.Process]] = defaultdict(list)
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                self._children[process.ppid()].append(process)

    def descendants(self, pid: int) -> list[psutil.Process]:
        found = list(self._children.get(pid, ()))
        for process in found:
            found += self._children.get(process.pid, ())
        return found


def memory_of(processes: Sequence[psutil.Process], above: int = 0) -> int:
    """Return the PSS, which counts shared pages once. PSS is slow to read, so an RSS up to `above` stands in for it."""
    resident = _total(processes, lambda process: process.memory_info().rss)
    return _total(processes, lambda process: process.memory_full_info().pss) if resident > above else resident


def cpu_seconds_of(processes: Sequence[psutil.Process]) -> float:
    return _total(processes, lambda process: int(sum(process.cpu_times()[:4]) * 1000)) / 1000


def _total(processes: Sequence[psutil.Process], measure: Callable[[psutil.Process], int]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += measure(process)
    return total


class Sampler:
    """`run` calls `running` and `on_load`. It samples faster while a job has a memory limit or a GPU is shared."""

    def __init__(
        self,
        offered: Sequence[Gpu],
        running: Callable[[], list[SampledJob]],
        gpu_sharing: GpuSharing,
        on_load: Callable[[WorkerLoad], None],
    ) -> None:
        self._gpu_sharing = gpu_sharing
        self._gpus, self._running, self._on_load = offered, running, on_load
        self._outside = dict.fromkeys((gpu.uuid for gpu in offered), 0)
        self._indices_differ = False
        self.silent_gpus: list[int] = []

    def run(self, stopped: threading.Event) -> None:
        period_s, next_load = _MEMORY_PERIOD_S, 0.0
        while not stopped.wait(period_s):
            try:
                running = self._running()
                limited = [job for job in running if job.grant.memory]
                sharing = self._gpu_sharing.are_sharing
                period_s = _MEMORY_PERIOD_S if limited or sharing else _LOAD_PERIOD_S
                self._enforce_memory_limits(limited)
                if time.monotonic() >= next_load:
                    next_load = time.monotonic() + 0.9 * _LOAD_PERIOD_S
                    self._on_load(self.load(running))
                elif sharing:
                    self._gpu_loads(running)
            except Exception:
                log.exception("failed to take a sample")

    def _enforce_memory_limits(self, limited: list[SampledJob]) -> None:
        if limited:
            tree = ProcessTree()
            for job in limited:
                used = memory_of(tree.descendants(job.keeper_pid), job.grant.memory)
                if used > job.grant.memory:
                    job.on_excess(used)

    def load(self, running: Sequence[SampledJob] = ()) -> WorkerLoad:
        memory = psutil.virtual_memory()
        loads: tuple[GpuLoad, ...] = ()
        if self._gpus:
            from remote.worker.machine import nvml

            self._indices_differ = self._indices_differ or nvml.indices_may_differ()
            loads = tuple(replace(load, index_differs=self._indices_differ) for load in self._gpu_loads(running))
        return WorkerLoad(
            psutil.cpu_percent(),
            memory.total - memory.available,
            loads,
            machine_cpus=psutil.cpu_count() or 0,
            machine_memory=memory.total,
        )

    def _gpu_loads(self, running: Sequence[SampledJob]) -> tuple[GpuLoad, ...]:
        running = [job for job in running if job.grant.gpus]
        jobs: dict[int, str] = {}
        if running:
            tree = ProcessTree()
            for job in running:
                pids = [process.pid for process in tree.descendants(job.keeper_pid)]
                jobs.update(dict.fromkeys(pids, job.id))
                self._gpu_sharing.update_process_groups(job.id, pids)
        loads = tuple(self._gpu_load(gpu, running, jobs) for gpu in self._gpus)
        self.silent_gpus = [gpu.index for gpu, load in zip(self._gpus, loads, strict=True) if load.silent]
        return loads

    def _gpu_load(self, gpu: Gpu, running: list[SampledJob], jobs: dict[int, str]) -> GpuLoad:
        """Read one GPU, and pass its memory use on to GPU sharing. `jobs` maps pids to job ids."""
        from remote.worker.machine import nvml

        reading, before = nvml.read(gpu), self._outside[gpu.uuid]
        if reading is None:
            return GpuLoad(gpu.uuid, before, silent=True)
        here = [(job, share) for job in running for share in job.grant.gpus if share.uuid == gpu.uuid]
        booked = {job.id: share.memory for job, share in here}
        lows = [job for job, _ in here if job.grant.priority == "low"]
        # A low job may fill an idle GPU. If that memory counted as an outsider's, no job could come and preempt it.
        ours_at_most = gpu.memory if lows else sum(booked.values())
        seen = {jobs.get(pid) for pid in reading.processes}
        unseen = 0
        for job, share in here:
            if job.contained and job.id not in seen:
                unseen += gpu.memory if job.grant.priority == "low" else share.memory
        self._outside[gpu.uuid] = outside = gpu_memory_use.outside_memory(reading, jobs, ours_at_most, before, unseen)
        held = gpu_memory_use.held_by_job(reading, jobs) if any(share.expected for _, share in here) else {}
        # Memory that a job has just freed can look like an outsider's, so a rise counts only when it is seen twice.
        usage = None if reading.used is None else GpuMemoryUsage(gpu.memory, reading.used, min(outside, before), held)
        throttle = self._gpu_sharing.watch(gpu.uuid, usage)
        if not held and reading.used and lows and len(lows) == len(here):
            held = gpu_memory_use.held_by_guess(reading.used - outside, booked)
        return GpuLoad(
            gpu.uuid, outside, reading.used, reading.utilisation, reading.temperature, tuple(held.items()), throttle
        )
