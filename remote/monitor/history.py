"""What only watching tells: the last hour's use, the workers that have gone, and how long cards have been idle."""

from __future__ import annotations

import logging
import threading
from pathlib import Path
from statistics import fmean

import msgspec

from remote import home
from remote.wire.status import CardView, ClusterView, WorkerView

log = logging.getLogger(__name__)

SPAN_S = 3600
STEP_S = 10
_DEAD_KEPT_S = 86_400
_DEAD_KEPT = 100
_IDLE_PERCENT = 2
_IDLE_S = 60
"""A job that is loading its data, or between two steps, is not idle yet."""
_OUTSIDER_BYTES = 256 << 20
"""A driver or a display holds less."""


class Level(msgspec.Struct, array_like=True):
    """Of one resource: how much there is, how much jobs have booked, and how much is measured to be in use."""

    total: float
    booked: float
    used: float


class Sample(msgspec.Struct):
    time: float
    cpu: Level
    gpu: Level
    memory: Level


class DeadWorker(msgspec.Struct):
    worker: WorkerView
    time: float
    cause: str


class _Kept(msgspec.Struct):
    samples: list[Sample] = []
    dead: list[DeadWorker] = []


def sample_of(view: ClusterView, now: float) -> Sample:
    workers = [worker for worker in view.workers if worker.state != "away"]
    cpu = sum(worker.cpu_percent / 100 * worker.cpu.total for worker in workers)
    gpu = sum((card.utilisation or 0) / 100 for worker in workers for card in worker.cards)
    # Each worker reports its whole machine's memory, so several on one machine are counted once.
    hosts: dict[str, list[float]] = {}
    for worker in workers:
        hosts.setdefault(worker.hostname, []).append(worker.memory_used)
    memory = sum(map(fmean, hosts.values()))
    levels = (
        Level(total.total, round(total.total - total.free, 4), round(used, 2))
        for total, used in ((view.cpu, cpu), (view.gpu, gpu), (view.memory, memory))
    )
    return Sample(int(now), *levels)


def has_outsider(card: CardView) -> bool:
    return card.memory_outside >= _OUTSIDER_BYTES


class History:
    """Any thread may read the lists: they are replaced, never changed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.samples: list[Sample] = []
        self.dead: list[DeadWorker] = []
        self._alive: list[WorkerView] = []
        self._quiet_since: dict[tuple[str, int], float] = {}

    def load(self, path: Path) -> None:
        try:
            kept = msgspec.json.decode(path.read_bytes(), type=_Kept)
        except (OSError, msgspec.DecodeError) as error:
            log.info("starting without history: %s", error)
        else:
            self.samples, self.dead = kept.samples, kept.dead

    def save(self, path: Path) -> None:
        try:
            home.write_private(path, msgspec.json.encode(_Kept(self.samples, self.dead)))
        except OSError as error:
            log.warning("the history was not saved: %s", error)

    def observe(self, view: ClusterView, now: float) -> None:
        with self._lock:
            if not self.samples or now // STEP_S != self.samples[-1].time // STEP_S:
                recent = [sample for sample in self.samples if 0 < now - sample.time <= SPAN_S]
                self.samples = [*recent, sample_of(view, now)]
            self._note_deaths(view, now)
            self._quiet_since = {
                (worker.id, card.index): self._quiet_since.get((worker.id, card.index), now)
                for worker in view.workers
                for card in worker.cards
                if card.jobs and card.utilisation is not None and card.utilisation <= _IDLE_PERCENT
            }

    def idle_s(self, worker: WorkerView, card: CardView, now: float) -> float:
        """How long the card has been booked but idle, or 0."""
        quiet_s = now - self._quiet_since.get((worker.id, card.index), now)
        return quiet_s if quiet_s >= _IDLE_S else 0

    def _note_deaths(self, view: ClusterView, now: float) -> None:
        present = {worker.id for worker in view.workers}
        losses = {event.subject: event for event in view.events if event.kind == "lost"}
        died = [
            DeadWorker(worker, loss.time, loss.text)
            if (loss := losses.get(worker.id))
            else DeadWorker(worker, now, f"the worker on {worker.hostname} is gone")
            for worker in self._alive
            if worker.id not in present
        ]
        self._alive = view.workers
        self.dead = [
            dead for dead in (*died, *self.dead) if dead.worker.id not in present and now - dead.time < _DEAD_KEPT_S
        ][:_DEAD_KEPT]
