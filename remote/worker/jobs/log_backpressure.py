"""Pauses a command's output, as a full pipe would, when its log is about to drop what its follower has not read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from remote.protocol.records import Settings
from remote.transport.event_loop import EventLoop, Timer
from remote.transport.listener import Peer
from remote.worker.jobs.process import JobProcess


@dataclass
class _FollowedJob:
    process: JobProcess
    offset: int = 0
    """How far the follower has read. It starts at 0, since a job can fill its log before any follower connects."""
    reader: Peer | None = None
    disconnected: bool = False
    timed_out: bool = False
    """The reader did not read in time, so the job's output is not paused until the reader reads again."""
    timer: Timer | None = None


class LogBackpressure:
    def __init__(self, loop: EventLoop, settings: Callable[[], Settings]) -> None:
        self._loop, self._settings = loop, settings
        self._jobs: dict[str, _FollowedJob] = {}

    def on_output(self, process: JobProcess) -> None:
        if followed := self._followed(process):
            self._review(followed)

    def on_read(self, process: JobProcess, reader: Peer, offset: int) -> None:
        if followed := self._followed(process):
            followed.offset, followed.reader, followed.disconnected, followed.timed_out = offset, reader, False, False
            self._review(followed, restart_timer=True)

    def on_disconnect(self, reader: Peer) -> None:
        for followed in self._jobs.values():
            if followed.reader == reader:
                followed.reader, followed.disconnected = None, True
                self._review(followed, restart_timer=True)

    def forget(self, job: str) -> None:
        followed = self._jobs.pop(job, None)
        if followed and followed.timer:
            followed.timer.cancel()

    def _followed(self, process: JobProcess) -> _FollowedJob | None:
        job, command = process.id[0], process.launch.spec.command
        if job not in self._jobs and command and command.followed:
            self._jobs[job] = _FollowedJob(process)
        return self._jobs.get(job)

    def _review(self, followed: _FollowedJob, restart_timer: bool = False) -> None:
        log = followed.process.log
        held = not followed.timed_out and log is not None and log.is_about_to_drop(followed.offset)
        followed.process.hold_output(held)
        if followed.timer and (restart_timer or not held):
            followed.timer.cancel()
            followed.timer = None
        if held and not followed.timer:
            settings = self._settings()
            timeout_s = settings.client_timeout_s
            if followed.disconnected:  # The reader may be about to reconnect, so it still gets a short time.
                timeout_s = min(timeout_s, settings.worker_timeout_s)
            followed.timer = self._loop.later(timeout_s, lambda: self._time_out(followed))

    def _time_out(self, followed: _FollowedJob) -> None:
        followed.timed_out = True
        self._review(followed)
