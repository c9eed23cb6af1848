"""Tracks the jobs that share GPUs: hands them to the throttle, and preempts a low job when memory runs short."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from remote.job_protocol import messages as job_messages
from remote.job_protocol import steps
from remote.job_protocol.startup.xparl_steps import VARIABLE
from remote.protocol import gpu_memory
from remote.protocol.records import Settings, Throttle
from remote.transport.event_loop import EventLoop
from remote.worker.gpu_sharing import preemption
from remote.worker.gpu_sharing.throttle import HighJob, LowJob, Throttler
from remote.worker.jobs.process import JobProcess

_LONGEST_STOP_S = 3.0
_MEMORY_GRACE_S = 2.0
"""This is shorter than for other preemptions, since the high job may need the memory at any moment."""


class GpuSharing:
    def __init__(self, loop: EventLoop, settings: Settings) -> None:
        self._loop = loop
        self._throttler = Throttler(min(_LONGEST_STOP_S, settings.connection_timeout_s / 3))
        self._highs: dict[JobProcess, HighJob] = {}
        self._lows: dict[JobProcess, LowJob] = {}
        self._warned: set[JobProcess] = set()

    # These methods run on the worker's event loop.

    def prepare(self, process: JobProcess, spawn: job_messages.Spawn) -> None:
        """Before a high job is forked, give it the file in which it counts its steps."""
        if _shares_as(process, "high"):
            file = steps.StepsFile(steps.path_for(spawn.ipc))
            spawn.env.append((VARIABLE.encode(), file.path))
            self._highs[process] = HighJob(_gpus(process), file)
            self._update_throttle()

    def add(self, process: JobProcess) -> None:
        """Start throttling a low job, which now has a process to signal."""
        if _shares_as(process, "low"):
            self._lows[process] = LowJob(_gpus(process), frozenset({process.pid}), lambda: process.is_ending)
            self._update_throttle()

    def remove(self, process: JobProcess) -> None:
        high, low = self._highs.pop(process, None), self._lows.pop(process, None)
        if high:
            steps.remove(high.steps.path)
        if high or low:
            self._warned.discard(process)
            self._update_throttle()

    def close(self) -> None:
        self._throttler.close()

    def _update_throttle(self) -> None:
        self._throttler.set_jobs(list(self._highs.values()), list(self._lows.values()))

    def _warn(self, process: JobProcess, text: str) -> None:
        if process in self._lows and process not in self._warned:
            self._warned.add(process)
            process.remark(f"this low job {text}")

    # These methods run on the sampler's thread.

    @property
    def are_sharing(self) -> bool:
        return any(high.gpus & low.gpus for high in list(self._highs.values()) for low in list(self._lows.values()))

    def update_process_groups(self, job: str, pids: Iterable[int]) -> None:
        """Note all of a low job's process groups, since its children may have made groups of their own."""
        for process, low in list(self._lows.items()):
            if process.id[0] == job:
                groups = set()
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        groups.add(os.getpgid(pid))
                low.groups = frozenset(groups - {process.keeper_pid})

    def watch(self, gpu: str, usage: preemption.GpuMemoryUsage | None) -> Throttle | None:
        """Preempt a low job if the GPU's memory calls for it, and return how the GPU is being shared."""
        highs, lows = _jobs_on(gpu, self._highs), _jobs_on(gpu, self._lows)
        if usage and not any(process.is_ending for process in lows):
            chosen = preemption.job_to_preempt(usage, list(highs.values()), list(lows.values()))
            for process, gpu_job in lows.items():
                if chosen and gpu_job.job == chosen[0]:
                    self._loop.post(process.terminate, chosen[1], _MEMORY_GRACE_S)
        view = self._throttler.describe(gpu)
        if view and view.state == "no_signal":
            for process in lows.keys() - self._warned:
                self._loop.post(self._warn, process, view.note)
        return view


def _shares_as(process: JobProcess, priority: str) -> bool:
    grant = process.launch.grant
    return grant.priority == priority and any(share.expected for share in grant.gpus)


def _gpus(process: JobProcess) -> frozenset[str]:
    return frozenset(share.uuid for share in process.launch.grant.gpus)


def _jobs_on(gpu: str, processes: Iterable[JobProcess]) -> dict[JobProcess, preemption.GpuJob]:
    return {
        process: preemption.GpuJob(process.id[0], share, gpu_memory.states_its_need(process.launch.spec.resources))
        for process in list(processes)
        for share in process.launch.grant.gpus
        if share.uuid == gpu
    }
