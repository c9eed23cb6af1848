"""A worker's high and low jobs on GPUs: it gives them to the throttle, and acts on what the sampler sees of them."""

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
from remote.worker.gpu_sharing.throttle import High, Low, Throttler
from remote.worker.jobs.process import JobProcess

_LONGEST_STOP_S = 3.0
_OVERGROWN_GRACE_S = 2.0
"""Shorter than for other reasons, since the high job may need the memory at any moment."""


class GpuSharing:
    def __init__(self, loop: EventLoop, settings: Settings) -> None:
        self._loop = loop
        self._throttler = Throttler(min(_LONGEST_STOP_S, settings.connection_timeout_s / 3))
        self._highs: dict[JobProcess, High] = {}
        self._lows: dict[JobProcess, Low] = {}
        self._warned: set[JobProcess] = set()

    # On the worker's loop

    def prepare(self, process: JobProcess, note: job_messages.Spawn) -> None:
        """Before it is forked: a high job gets the file in which it counts its steps."""
        if _shares_as(process, "high"):
            file = steps.StepsFile(steps.path_for(note.ipc))
            note.env.append((VARIABLE.encode(), file.path))
            self._highs[process] = High(_gpus(process), file)
            self._publish()

    def add(self, process: JobProcess) -> None:
        """Once it has a process."""
        if _shares_as(process, "low"):
            self._lows[process] = Low(_gpus(process), frozenset({process.pid}), lambda: process.is_ending)
            self._publish()

    def remove(self, process: JobProcess) -> None:
        if high := self._highs.pop(process, None):
            steps.remove(high.steps.path)
        if self._lows.pop(process, None) or high:
            self._warned.discard(process)
            self._publish()

    def close(self) -> None:
        self._throttler.close()

    def _publish(self) -> None:
        self._throttler.set_jobs(list(self._highs.values()), list(self._lows.values()))

    def _warn(self, process: JobProcess, text: str) -> None:
        if process in self._lows and process not in self._warned:
            self._warned.add(process)
            process.remark(f"this low job {text}")

    # On the sampler's thread

    @property
    def are_sharing(self) -> bool:
        return any(high.gpus & low.gpus for high in list(self._highs.values()) for low in list(self._lows.values()))

    def note_processes(self, job: str, pids: Iterable[int]) -> None:
        """A low job's children may have left its process group."""
        for process, low in list(self._lows.items()):
            if process.id[0] == job:
                groups = set()
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        groups.add(os.getpgid(pid))
                low.groups = frozenset(groups - {process.keeper_pid})

    def watch(self, gpu: str, usage: preemption.GpuMemoryUsage | None) -> Throttle | None:
        """Have a low job give way if the GPU's memory calls for it, and say how the GPU is shared."""
        highs, lows = _on(gpu, self._highs), _on(gpu, self._lows)
        if usage and not any(process.is_ending for process in lows):
            verdict = preemption.job_to_preempt(usage, list(highs.values()), list(lows.values()))
            for process, gpu_job in lows.items():
                if verdict and gpu_job.job == verdict[0]:
                    self._loop.post(process.terminate, verdict[1], _OVERGROWN_GRACE_S)
        view = self._throttler.describe(gpu)
        for process in lows.keys() - self._warned if view and view.state == "no_signal" else ():
            self._loop.post(self._warn, process, view and view.note)
        return view


def _shares_as(process: JobProcess, priority: str) -> bool:
    grant = process.launch.grant
    return grant.priority == priority and any(share.expected for share in grant.gpus)


def _gpus(process: JobProcess) -> frozenset[str]:
    return frozenset(share.uuid for share in process.launch.grant.gpus)


def _on(gpu: str, processes: Iterable[JobProcess]) -> dict[JobProcess, preemption.GpuJob]:
    return {
        process: preemption.GpuJob(process.id[0], share, gpu_memory.states_its_need(process.launch.spec.resources))
        for process in list(processes)
        for share in process.launch.grant.gpus
        if share.uuid == gpu
    }
