"""Runs a builder for the jobs that wait for packages, and keeps each job's environment locked until the job is gone."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

import msgspec

from remote.home import subprocesses
from remote.job_protocol import messages as job_messages
from remote.system.linux import memory_file
from remote.transport.event_loop import EventLoop
from remote.worker.jobs.process import JobProcess
from remote.worker.packages.request import BuildRequest

_MODULE = "remote.worker.packages.builder"
_READ_BYTES = 64 * 1024
_REAP_S = 0.05

OnBuilt = Callable[[job_messages.Built], None]


class _Build:
    """One builder's process, and the jobs that wait for it."""

    def __init__(self, request: BuildRequest, cache: Path) -> None:
        self.request = request
        self.waiting: dict[JobProcess, OnBuilt] = {}
        self.has_printed = False
        """Whether there has been output since the last tick."""
        command, folder = subprocesses.own_command(_MODULE)
        self.sock, child_end = job_messages.pair()
        with child_end, open(memory_file("xparl-packages"), "w+b") as stdin:
            stdin.write(msgspec.msgpack.encode(request))
            stdin.seek(0)
            self.process = subprocess.Popen(
                [*command, str(child_end.fileno()), str(cache)],
                cwd=folder,
                env=job_messages.heritable(os.environb),
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[child_end.fileno()],
                start_new_session=True,
            )
        assert self.process.stdout
        self.output = self.process.stdout
        os.set_blocking(self.output.fileno(), False)


class PackageBuilds:
    def __init__(self, loop: EventLoop, cache: Path, show: Callable[[JobProcess, bytes], None]) -> None:
        self._loop, self._cache, self._show = loop, cache, show
        self._builds: dict[BuildRequest, _Build] = {}
        self._locks: dict[JobProcess, int] = {}
        """For each job, a descriptor of the lock that keeps its environment in the cache."""
        self.pids: set[int] = set()

    def require(self, process: JobProcess, request: BuildRequest, then: OnBuilt) -> None:
        """Call `then` once the environment is there or cannot be built, unless the job is released first."""
        build = self._builds.get(request)
        if build is None:
            self._builds[request] = build = started = _Build(request, self._cache)
            self.pids.add(build.process.pid)
            self._loop.watch(build.output.fileno(), lambda: self._read_output(started))
            self._loop.watch(build.sock.fileno(), lambda: self._on_answer(started))
        build.waiting[process] = then

    def is_progressing(self, request: BuildRequest) -> bool:
        return request in self._builds and self._builds[request].has_printed

    def tick(self) -> None:
        for build in self._builds.values():
            build.has_printed = False

    def release(self, process: JobProcess) -> None:
        """Forget a job that is gone. A build that nobody waits for any longer is killed."""
        if process in self._locks:
            os.close(self._locks.pop(process))
        for build in list(self._builds.values()):
            if build.waiting.pop(process, None) and not build.waiting:
                self._end(build)

    def _read_output(self, build: _Build) -> bool:
        """Pass on one piece of output. Return whether there was any."""
        if build.output.closed:
            return False
        try:
            data = os.read(build.output.fileno(), _READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._close_output(build)
            return False
        build.has_printed = True
        for process in _shown_to(list(build.waiting)):
            self._show(process, data)
        return True

    def _on_answer(self, build: _Build) -> None:
        locks: list[int] = []
        answer = job_messages.receive(build.sock, locks)
        if not isinstance(answer, job_messages.Built):
            answer = job_messages.Built(error="the process that installed them was killed, or crashed")
        self._read_output(build)  # One read takes all that a pipe can hold.
        self._end(build)
        for process, then in build.waiting.items():
            if process.gone:  # An earlier job's callback has ended this one.
                continue
            try:
                if locks:
                    self._locks[process] = os.dup(locks[0])
            except OSError as error:
                then(job_messages.Built(error=str(error)))
            else:
                then(answer)
        for lock in locks:
            os.close(lock)

    def _end(self, build: _Build) -> None:
        del self._builds[build.request]
        with contextlib.suppress(ProcessLookupError):
            os.killpg(build.process.pid, signal.SIGKILL)
        self._loop.unwatch(build.sock.fileno())
        build.sock.close()
        self._close_output(build)
        self._reap(build.process)

    def _close_output(self, build: _Build) -> None:
        if not build.output.closed:
            self._loop.unwatch(build.output.fileno())
            build.output.close()

    def _reap(self, builder: subprocess.Popen[bytes]) -> None:
        """This never waits, since a process that writes to a slow disk is slow to die."""
        if builder.poll() is None:
            self._loop.later(_REAP_S, lambda: self._reap(builder))
        else:
            self.pids.discard(builder.pid)

    def close(self) -> None:
        for build in list(self._builds.values()):
            self._end(build)
        while self._locks:
            os.close(self._locks.popitem()[1])
        self.pids.clear()


def _shown_to(waiting: list[JobProcess]) -> list[JobProcess]:
    """Choose the jobs that get a build's output. A pool's client would otherwise print it once for each actor."""
    chosen: dict[tuple[str, str], JobProcess] = {}
    for process in waiting:
        spec = process.launch.spec
        chosen.setdefault((process.launch.user, spec.id if spec.command else spec.label), process)
    return list(chosen.values())
