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
    def __init__(self, reactor: EventLoop, settings: Callable[[], Settings]) -> None:
        self._reactor, self._settings = reactor, settings
        self._holds: dict[str, _PausedJob] = {}

    def on_output(self, process: JobProcess) -> None:
        if hold := self._hold_on(process):
            self._review(hold)

    def on_read(self, process: JobProcess, reader: Peer, offset: int) -> None:
        if hold := self._hold_on(process):
            hold.offset, hold.reader, hold.abandoned, hold.lapsed = offset, reader, False, False
            self._review(hold, anew=True)

    def on_disconnect(self, reader: Peer) -> None:
        for hold in self._holds.values():
            if hold.reader == reader:
                hold.reader, hold.abandoned = None, True
                self._review(hold, anew=True)

    def forget(self, job: str) -> None:
        if (hold := self._holds.pop(job, None)) and hold.timer:
            hold.timer.cancel()

    def _hold_on(self, process: JobProcess) -> _PausedJob | None:
        job, command = process.id[0], process.launch.spec.command
        if job not in self._holds and command and command.followed:
            self._holds[job] = _PausedJob(process)
        return self._holds.get(job)

    def _review(self, hold: _PausedJob, anew: bool = False) -> None:
        log = hold.process.log
        held = not hold.lapsed and log is not None and log.is_about_to_drop(hold.offset)
        hold.process.hold_output(held)
        if hold.timer and (anew or not held):
            hold.timer.cancel()
            hold.timer = None
        if held and not hold.timer:
            settings = self._settings()
            # One whose connection broke may be about to make another.
            patience_s = (
                min(settings.client_timeout_s, settings.worker_timeout_s)
                if hold.abandoned
                else settings.client_timeout_s
            )
            hold.timer = self._reactor.later(patience_s, lambda: self._lapse(hold))

    def _lapse(self, hold: _PausedJob) -> None:
        hold.lapsed = True
        self._review(hold)
