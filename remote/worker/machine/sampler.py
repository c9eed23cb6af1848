"""Measures the machine and its jobs on a thread of its own, since NVML and /proc can both be slow."""

from __future__ import annotations

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from remote.protocol.records import Gpu, GpuLoad, Grant, WorkerLoad
from remote.worker.containers.engine_abilities import Abilities
from remote.worker.gpu_sharing.manager import GpuSharing
from remote.worker.gpu_sharing.preemption import GpuMemoryUsage
from remote.worker.jobs.process import JobProcess
from remote.worker.machine import gpu_inventory

log = logging.getLogger(__name__)

_LOAD_PERIOD_S = 1.0
_MEMORY_PERIOD_S = 0.2


class Subject(NamedTuple):
    job: str
    keeper_pid: int
    grant: Grant
    on_excess: Callable[[int], None]
    contained: bool = False

    @classmethod
    def of(cls, process: JobProcess, engine: Abilities, on_excess: Callable[[int], None]) -> Subject:
        """Where the kernel holds a container to its memory, we leave that to it, or the engine's own would count."""
        grant, command = process.launch.grant, process.launch.spec.command
        contained = bool(command and command.image)
        watched = replace(grant, memory=0) if contained and engine.limits_memory else grant
        return cls(process.id[0], process.keeper_pid, watched, on_excess, contained)


class Family:
    """The process tree at one moment."""

    def __init__(self) -> None:
        self._children: defaultdict[int, list[psutil.Process]] = defaultdict(list)
        for pid in psutil.pids():
            try:
                process = psutil.Process(pid)
                self._children[process.ppid()].append(process)
            except psutil.Error:
                continue

    def below(self, pid: int) -> list[psutil.Process]:
        found = list(self._children.get(pid, ()))
        for process in found:
            found += self._children.get(process.pid, ())
        return found


def memory_of(processes: Sequence[psutil.Process], above: int = 0) -> int:
    """Proportional set size, so that shared pages count once. It is slow to read, so not unless RSS is `above` that."""
    resident = _total(processes, lambda process: process.memory_info().rss)
    return _total(processes, lambda process: process.memory_full_info().pss) if resident > above else resident


def cpu_seconds_of(processes: Sequence[psutil.Process]) -> float:
    return _total(processes, lambda process: int(sum(process.cpu_times()[:4]) * 1000)) / 1000


def _total(processes: Sequence[psutil.Process], measure: Callable[[psutil.Process], int]) -> int:
    total = 0
    for process in processes:
        try:
            total += measure(process)
        except psutil.Error:
            continue
    return total


class Sampler:
    """`subjects` and `on_load` are called on the sampler's thread."""

    def __init__(
        self,
        offered: Sequence[Gpu],
        subjects: Callable[[], list[Subject]],
        gpu_sharing: GpuSharing,
        on_load: Callable[[WorkerLoad], None],
    ) -> None:
        self._gpu_sharing = gpu_sharing
        self._gpus, self._subjects, self._on_load = offered, subjects, on_load
        self._outside = dict.fromkeys((gpu.uuid for gpu in offered), 0)
        self._indices_differ = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="xparl-sampler", daemon=True)
        self.silent_gpus: list[int] = []

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        period_s, next_load = _MEMORY_PERIOD_S, 0.0
        while not self._stopped.wait(period_s):
            try:
                subjects = self._subjects()
                limited = [subject for subject in subjects if subject.grant.memory]
                sharing = self._gpu_sharing.are_sharing
                period_s = _MEMORY_PERIOD_S if limited or sharing else _LOAD_PERIOD_S
                self._enforce(limited)
                if time.monotonic() >= next_load:
                    next_load = time.monotonic() + 0.9 * _LOAD_PERIOD_S
                    self._on_load(self.load(subjects))
                elif sharing:
                    self._gpu_loads(subjects)
            except Exception:
                log.exception("failed to take a sample")

    def _enforce(self, limited: list[Subject]) -> None:
        if limited:
            family = Family()
            for subject in limited:
                if (used := memory_of(family.below(subject.keeper_pid), subject.grant.memory)) > subject.grant.memory:
                    subject.on_excess(used)

    def load(self, subjects: Sequence[Subject] = ()) -> WorkerLoad:
        memory = psutil.virtual_memory()
        loads: tuple[GpuLoad, ...] = ()
        if self._gpus:
            from remote.worker.machine import nvml

            self._indices_differ = self._indices_differ or nvml.indices_may_differ()
            loads = tuple(replace(load, index_differs=self._indices_differ) for load in self._gpu_loads(subjects))
        return WorkerLoad(
            psutil.cpu_percent(),
            memory.total - memory.available,
            loads,
            machine_cpus=psutil.cpu_count() or 0,
            machine_memory=memory.total,
        )

    def _gpu_loads(self, subjects: Sequence[Subject]) -> tuple[GpuLoad, ...]:
        subjects = [subject for subject in subjects if subject.grant.gpus]
        family, jobs = Family() if subjects else None, {}
        for subject in subjects if family else ():
            assert family
            pids = [process.pid for process in family.below(subject.keeper_pid)]
            jobs.update(dict.fromkeys(pids, subject.job))
            self._gpu_sharing.note_processes(subject.job, pids)
        loads = tuple(self._gpu_load(gpu, subjects, jobs) for gpu in self._gpus)
        self.silent_gpus = [gpu.index for gpu, load in zip(self._gpus, loads, strict=True) if load.silent]
        return loads

    def _gpu_load(self, gpu: Gpu, subjects: list[Subject], jobs: dict[int, str]) -> GpuLoad:
        """`jobs` is by pid."""
        from remote.worker.machine import nvml

        reading, before = nvml.read(gpu), self._outside[gpu.uuid]
        if reading is None:
            return GpuLoad(gpu.uuid, before, silent=True)
        here = [(subject, share) for subject in subjects for share in subject.grant.gpus if share.uuid == gpu.uuid]
        booked = {subject.job: share.memory for subject, share in here}
        lows = [subject for subject, _ in here if subject.grant.priority == "low"]
        # A low job may fill an idle GPU. If that passed for an outsider's, no job could come and have it make room.
        ours_at_most = gpu.memory if lows else sum(booked.values())
        seen = {jobs.get(pid) for pid in reading.processes}
        unseen = sum(
            gpu.memory if subject.grant.priority == "low" else share.memory
            for subject, share in here
            if subject.contained and subject.job not in seen
        )
        self._outside[gpu.uuid] = outside = gpu_inventory.outside_memory(reading, jobs, ours_at_most, before, unseen)
        held = gpu_inventory.held_by_job(reading, jobs) if any(share.expected for _, share in here) else {}
        # What a process has just freed can pass for an outsider's, so a rise counts once it has been seen twice.
        usage = None if reading.used is None else GpuMemoryUsage(gpu.memory, reading.used, min(outside, before), held)
        throttle = self._gpu_sharing.watch(gpu.uuid, usage)
        if not held and reading.used and lows and len(lows) == len(here):
            held = gpu_inventory.held_by_guess(reading.used - outside, booked)
        return GpuLoad(
            gpu.uuid, outside, reading.used, reading.utilisation, reading.temperature, tuple(held.items()), throttle
        )
