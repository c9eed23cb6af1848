"""Holding a command back, as a pipe would, while its log is about to drop output that its follower has not read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from remote.protocol.records import Settings
from remote.transport.event_loop import EventLoop, Timer
from remote.transport.listener import Peer
from remote.worker.jobs.process import JobProcess


@dataclass
class _PausedJob:
    process: JobProcess
    offset: int = 0
    """The follower has all before it. It starts at 0, since a job can fill its log before any follower comes."""
    reader: Peer | None = None
    abandoned: bool = False
    """The reader's connection has closed."""
    lapsed: bool = False
    """The reader was waited for in vain. The job runs free until it reads again."""
    timer: Timer | None = None


class LogBackpressure:
    def __init__(self, loop: EventLoop, settings: Callable[[], Settings]) -> None:
        self._loop, self._settings = loop, settings
        self._paused: dict[str, _PausedJob] = {}

    def on_output(self, process: JobProcess) -> None:
        if paused := self._hold_on(process):
            self._review(paused)

    def on_read(self, process: JobProcess, reader: Peer, offset: int) -> None:
        if paused := self._hold_on(process):
            paused.offset, paused.reader, paused.abandoned, paused.lapsed = offset, reader, False, False
            self._review(paused, anew=True)

    def on_disconnect(self, reader: Peer) -> None:
        for paused in self._paused.values():
            if paused.reader == reader:
                paused.reader, paused.abandoned = None, True
                self._review(paused, anew=True)

    def forget(self, job: str) -> None:
        if (paused := self._paused.pop(job, None)) and paused.timer:
            paused.timer.cancel()

    def _hold_on(self, process: JobProcess) -> _PausedJob | None:
        job, command = process.id[0], process.launch.spec.command
        if job not in self._paused and command and command.followed:
            self._paused[job] = _PausedJob(process)
        return self._paused.get(job)

    def _review(self, paused: _PausedJob, anew: bool = False) -> None:
        log = paused.process.log
        held = not paused.lapsed and log is not None and log.is_about_to_drop(paused.offset)
        paused.process.hold_output(held)
        if paused.timer and (anew or not held):
            paused.timer.cancel()
            paused.timer = None
        if held and not paused.timer:
            settings = self._settings()
            # One whose connection broke may be about to make another.
            timeout_s = (
                min(settings.client_timeout_s, settings.worker_timeout_s)
                if paused.abandoned
                else settings.client_timeout_s
            )
            paused.timer = self._loop.later(timeout_s, lambda: self._lapse(paused))

    def _lapse(self, paused: _PausedJob) -> None:
        paused.lapsed = True
        self._review(paused)
