"""The small process above each job. When the job or the worker ends, it kills all descendants and reports that.

A keeper has one job at a time, and takes further jobs for as long as the worker keeps its socket open.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import signal
import socket
import subprocess
import traceback
from pathlib import Path
from typing import NoReturn

from remote.files import bundle, job_outputs
from remote.job import command
from remote.job_protocol import container, steps
from remote.job_protocol import messages as job_messages
from remote.system import descendants, linux

_CAUGHT = signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP

_Job = job_messages.Spawn | job_messages.KeepActor


def keep(fds: list[int]) -> NoReturn:
    try:
        os.setsid()
        linux.adopt_orphans()
        _serve(socket.socket(fileno=fds[0]), _Signals())
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve(worker: socket.socket, signals: _Signals) -> None:
    spare: _ActorProcess | None = None
    while True:
        fds: list[int] = []
        message = job_messages.receive(worker, fds)
        signals.take()  # A signal that came between two jobs concerns neither.
        if isinstance(message, job_messages.PrepareActor):
            spare = _ActorProcess(worker, signals, fds)
        elif isinstance(message, job_messages.KeepActor):
            _keep_actor(message, spare, worker, signals, fds)
            spare = None
        elif isinstance(message, job_messages.Spawn):
            _keep_command(message, worker, signals, fds)
        else:
            break
    if spare:
        _kill(spare.pid)


class _Signals:
    """Catches the signals that concern the keeper. `fd` is readable when one has come."""

    def __init__(self) -> None:
        self.fd, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The template ignores it, and a job must not.
        self._earlier_handlers = {number: signal.signal(number, lambda *_: None) for number in _CAUGHT}

    def take(self) -> set[int]:
        try:
            return set(os.read(self.fd, 65536))
        except BlockingIOError:
            return set()

    def restore(self) -> None:
        signal.set_wakeup_fd(-1)
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
        os.close(self.fd)
        os.close(self._writer)


class _ActorProcess:
    """A forked process that waits on `handover` for the descriptors of the actor that it is to run."""

    def __init__(self, worker: socket.socket, signals: _Signals, open_fds: list[int]) -> None:
        from remote.job.actor import main  # Only a template for actors has imported this.

        self.handover, far_end = job_messages.pair()
        keeper_pid = os.getpid()
        self.pid = os.fork()
        if self.pid:
            far_end.close()
            return
        signals.restore()
        _close([worker.detach(), self.handover.detach(), *open_fds])
        os.setsid()
        linux.die_with_parent()
        if os.getppid() == keeper_pid:  # Otherwise the keeper died before `die_with_parent` took effect.
            main.run(far_end)
        os._exit(1)


def _keep_actor(
    job: job_messages.KeepActor, spare: _ActorProcess | None, worker: socket.socket, signals: _Signals, fds: list[int]
) -> None:
    if spare and os.waitpid(spare.pid, os.WNOHANG)[0]:
        spare.handover.close()
        spare = None
    process = spare or _ActorProcess(worker, signals, fds)
    with process.handover:
        job_messages.send(process.handover, job, fds)
    _close(fds)
    code, _ = _wait(process.pid, worker, signals, contained=False)
    if code or _has_leftovers(job):
        job_messages.send(worker, job_messages.Exited(code))
    _end_descendants()
    _tidy(job)
    _report_cleared(job, worker)


def _keep_command(spawn: job_messages.Spawn, worker: socket.socket, signals: _Signals, fds: list[int]) -> None:
    contained = spawn.program and spawn.program.container
    wait = functools.partial(_wait, worker=worker, signals=signals, contained=bool(contained))
    with contextlib.ExitStack() as held:
        code = command.run(spawn, worker, fds[0], fds[1], wait, held)
        if code or contained or _has_leftovers(spawn):
            job_messages.send(worker, job_messages.Exited(code))
        if contained:
            _remove_containers(contained.path)
        _end_descendants()
        _tidy(spawn)
    _report_cleared(spawn, worker)
    _close(fds)


def _has_leftovers(job: _Job) -> bool:
    """Return whether clearing the job may take a while, so that its end must be reported first."""
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return bool(job.bundle) or _has_mirror(job)
    return True


def _has_mirror(job: _Job) -> bool:
    return os.path.isdir(os.path.dirname(job.claim) + b"/mirror")


def _report_cleared(job: _Job, worker: socket.socket) -> None:
    if _worker_is_dead(worker):
        remove_if_empty(os.path.dirname(job.ipc))
        with contextlib.suppress(OSError):
            os.unlink(job.claim)
    job_messages.send(worker, job_messages.Cleared())


def _close(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)


def _wait(job: int, worker: socket.socket, signals: _Signals, contained: bool) -> tuple[int, bool]:
    """Reap children until the job has ended. Return its exit code, and whether it was told to end.

    A message from the worker asks the job to terminate. If the worker's socket closes, or the keeper itself is
    signalled, the job is killed.
    """
    poller = select.poll()
    poller.register(signals.fd, select.POLLIN)
    poller.register(worker, select.POLLIN)
    code, terminating = None, False
    with contextlib.suppress(ChildProcessError):
        # Wait for all descendants then, since a shell dies of SIGTERM at once while its child still saves its work.
        while code is None or (terminating and not contained):
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == job:
                code = os.waitstatus_to_exitcode(status)
            for fd, _ in () if pid else poller.poll():
                if fd == signals.fd and signals.take() <= {signal.SIGCHLD}:
                    continue
                if fd == signals.fd or not job_messages.receive(worker):
                    return _kill(job) if code is None else code, True
                terminating = True
                if contained:
                    os.kill(job, signal.SIGTERM)  # The engine passes the signal on to the container.
                else:
                    descendants.signal_all(signal.SIGTERM, signal.SIGCONT)
    assert code is not None
    return code, terminating


def _kill(job: int) -> int:
    os.kill(job, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(job, 0)[1])


def _remove_containers(record: Path) -> None:
    """A container outlives the engine's command that started it. If this fails, the record makes a worker retry."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        for argv in container.removals(record):
            subprocess.run(argv, check=True, timeout=container.ENGINE_TIMEOUT_S)
        record.unlink()


def _end_descendants() -> None:
    """Every orphan becomes the keeper's child, so no descendant is left once the keeper has no child."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                descendants.signal_all(signal.SIGKILL)
                os.waitpid(-1, 0)


def _tidy(job: _Job) -> None:
    """Remove the job's socket and the files that were shipped to it, leaving only what the job wrote."""
    with contextlib.suppress(OSError):
        os.unlink(job.ipc)
    steps.remove(steps.path_for(job.ipc))
    if not os.path.exists(job.claim):
        return
    with contextlib.suppress(OSError):
        if job.bundle:
            bundle.remove_unchanged(Path(os.fsdecode(job.bundle)), Path(os.fsdecode(job.folder)))
    with contextlib.suppress(OSError):
        if _has_mirror(job):
            job_outputs.prune_mirror(Path(os.fsdecode(job.claim)).parent, lambda: os.path.exists(job.claim))


def _worker_is_dead(worker: socket.socket) -> bool:
    poller = select.poll()
    poller.register(worker, select.POLLHUP)
    return bool(poller.poll(0))


def remove_if_empty(folder: str | bytes | Path) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)
