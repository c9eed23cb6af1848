"""Records what one status cannot show: the last hour's use, the workers that have gone, and the idle time of GPUs."""

from __future__ import annotations

import logging
import re
import threading
from pathlib import Path
from statistics import fmean

import msgspec

from remote.home import locations
from remote.protocol.status import ClusterView, GpuView, WorkerView

log = logging.getLogger(__name__)

SPAN_S = 3600
STEP_S = 10
_DEAD_KEPT_S = 86_400
_DEAD_KEPT = 100
_IDLE_PERCENT = 2
_IDLE_S = 60  # A shorter pause is not idleness, since a job may be loading its data or be between two steps.
_OUTSIDER_BYTES = 256 << 20  # A driver or a display holds less GPU memory than this.
_PLANNED_CAUSE = re.compile(r"the worker on .*? (was stopped|left after|had its token revoked)")
"""This tells a planned exit from a death in stored records that have no `planned` field."""


class Level(msgspec.Struct, array_like=True):
    """How much of one resource there is, how much jobs have booked, and how much is measured to be in use."""

    total: float
    booked: float
    used: float
    free: float = 0  # What a new job could have. Only the present value is shown, so stored samples may lack it.


class Sample(msgspec.Struct):
    time: float
    cpu: Level
    gpu: Level
    memory: Level


class GoneWorker(msgspec.Struct):
    worker: WorkerView
    time: float
    cause: str
    planned: bool | None = None


class _HistoryFile(msgspec.Struct):
    samples: list[Sample] = []
    dead: list[GoneWorker] = []  # This includes the workers that left as planned.


def sample_of(view: ClusterView, now: float) -> Sample:
    # Each worker reports on its whole machine, so several on one machine are counted once.
    hosts: dict[str, list[WorkerView]] = {}
    for worker in view.workers:
        if worker.state != "away":
            hosts.setdefault(worker.hostname, []).append(worker)
    cpu = gpu = memory = free_memory = 0.0
    for workers in hosts.values():
        gpu += sum((each.utilisation or 0) / 100 for worker in workers for each in worker.gpus)
        unbooked = sum(worker.memory.free for worker in workers)
        measured = [worker for worker in workers if worker.machine_cpus] or workers
        cpu += fmean(worker.cpu_percent / 100 * (worker.machine_cpus or worker.cpu.total) for worker in measured)
        used = fmean(worker.memory_used for worker in measured)
        memory += used
        size = max(worker.machine_memory or worker.memory.total for worker in measured)
        free_memory += min(unbooked, max(size - used, 0))  # Few jobs book the memory that they use.
    return Sample(
        int(now),
        Level(view.cpu.total, view.cpu.booked, round(cpu, 2), view.cpu.free),
        Level(view.gpu.total, view.gpu.booked, round(gpu, 2), view.gpu.free),
        Level(view.memory.total, view.memory.booked, round(memory), round(min(free_memory, view.memory.free))),
    )


def has_outsider(gpu: GpuView) -> bool:
    return gpu.memory_outside >= _OUTSIDER_BYTES


class UsageHistory:
    """Any thread may read `samples`, `dead` and `left`, since those lists are replaced and never changed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.samples: list[Sample] = []
        self.dead: list[GoneWorker] = []
        self.left: list[GoneWorker] = []  # These workers left as planned, and need no attention.
        self._alive: list[WorkerView] = []
        self._quiet_since: dict[tuple[str, int], float] = {}

    def load(self, path: Path) -> None:
        try:
            kept = msgspec.json.decode(path.read_bytes(), type=_HistoryFile)
        except (OSError, msgspec.DecodeError) as error:
            log.info("starting without history: %s", error)
        else:
            self.samples = kept.samples
            for gone in kept.dead:
                if gone.planned is None:
                    gone.planned = bool(_PLANNED_CAUSE.match(gone.cause))
            self._sort_gone(kept.dead)

    def save(self, path: Path) -> None:
        try:
            locations.write_private(path, msgspec.json.encode(_HistoryFile(self.samples, [*self.dead, *self.left])))
        except OSError as error:
            log.warning("the history was not saved: %s", error)

    def observe(self, view: ClusterView, now: float) -> None:
        with self._lock:
            if not self.samples or now // STEP_S != self.samples[-1].time // STEP_S:
                recent = [sample for sample in self.samples if 0 < now - sample.time <= SPAN_S]
                self.samples = [*recent, sample_of(view, now)]
            self._note_exits(view, now)
            quiet_since = {}
            for worker in view.workers:
                for gpu in worker.gpus:
                    is_quiet = gpu.utilisation is not None and gpu.utilisation <= _IDLE_PERCENT
                    if is_quiet and gpu.jobs and worker.state != "away":
                        quiet_since[worker.id, gpu.index] = self._quiet_since.get((worker.id, gpu.index), now)
            self._quiet_since = quiet_since

    def idle_s(self, worker: WorkerView, gpu: GpuView, now: float) -> float:
        """Return how long the GPU has been booked but idle, or 0."""
        quiet_s = now - self._quiet_since.get((worker.id, gpu.index), now)
        return quiet_s if quiet_s >= _IDLE_S else 0

    def _note_exits(self, view: ClusterView, now: float) -> None:
        present = {worker.id for worker in view.workers}
        exits = {event.subject: event for event in view.events if event.kind in ("lost", "left")}
        went = []
        for worker in self._alive:
            if worker.id in present:
                continue
            if event := exits.get(worker.id):
                went.append(GoneWorker(worker, event.time, event.text, planned=event.kind == "left"))
            else:
                went.append(GoneWorker(worker, now, f"the worker on {worker.hostname} is gone", planned=False))
        self._alive = view.workers
        known = *went, *self.dead, *self.left
        self._sort_gone([gone for gone in known if gone.worker.id not in present and now - gone.time < _DEAD_KEPT_S])

    def _sort_gone(self, workers: list[GoneWorker]) -> None:
        self.dead = [gone for gone in workers if not gone.planned][:_DEAD_KEPT]
        self.left = [gone for gone in workers if gone.planned][:_DEAD_KEPT]
