"""Measures the machine and its jobs on a thread of its own, since NVML and /proc can both be slow."""

from __future__ import annotations

import logging
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from remote.resources import MIB, format_size
from remote.wire.records import Card, CardLoad, Grant, WorkerLoad
from remote.worker import cards

log = logging.getLogger(__name__)

_LOAD_PERIOD_S = 1.0
_MEMORY_PERIOD_S = 0.2
_LEAST_DISK_BYTES = 16 * MIB


class Subject(NamedTuple):
    keeper_pid: int
    grant: Grant
    on_excess: Callable[[int], None]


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


def disk_trouble(folder: Path) -> str:
    usage = shutil.disk_usage(folder)
    if usage.free < min(_LEAST_DISK_BYTES, usage.total // 16):
        return f"has a full disk ({format_size(usage.free)} free in {folder})"
    return ""


class Sampler:
    """`subjects` and `on_load` are called on the sampler's thread."""

    def __init__(
        self,
        offered: Sequence[Card],
        folder: Path,
        subjects: Callable[[], list[Subject]],
        on_load: Callable[[WorkerLoad], None],
    ) -> None:
        self._cards, self._folder, self._subjects, self._on_load = offered, folder, subjects, on_load
        self._outside = dict.fromkeys((card.uuid for card in offered), 0)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="xparl-sampler", daemon=True)
        self.silent_cards: list[int] = []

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
                period_s = _MEMORY_PERIOD_S if limited else _LOAD_PERIOD_S
                self._enforce(limited)
                if time.monotonic() >= next_load:
                    next_load = time.monotonic() + 0.9 * _LOAD_PERIOD_S
                    self._on_load(self.load(subjects))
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
        loads = self._card_loads([subject for subject in subjects if subject.grant.cards]) if self._cards else ()
        return WorkerLoad(psutil.cpu_percent(), memory.total - memory.available, loads, disk_trouble(self._folder))

    def _card_loads(self, subjects: list[Subject]) -> tuple[CardLoad, ...]:
        from remote.worker import nvml

        family = Family() if subjects else None
        pids = {process.pid for subject in subjects if family for process in family.below(subject.keeper_pid)}
        loads, silent = [], []
        for card in self._cards:
            reading = nvml.read(card)
            if reading is None:
                silent.append(card.index)
                continue
            booked = sum(
                share.memory for subject in subjects for share in subject.grant.cards if share.uuid == card.uuid
            )
            self._outside[card.uuid] = outside = cards.outside_memory(reading, pids, booked, self._outside[card.uuid])
            loads.append(CardLoad(card.uuid, outside, reading.used, reading.utilisation, reading.temperature))
        self.silent_cards = silent
        return tuple(loads)
