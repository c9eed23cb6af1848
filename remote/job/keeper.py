"""The small process above each job. When the job or the worker ends, it kills all descendants and reports that."""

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

import psutil

from remote.files import bundle, job_outputs
from remote.job import command
from remote.job.actor import main
from remote.job_protocol import container, steps
from remote.job_protocol import messages as job_messages
from remote.system import linux


def keep(fds: list[int]) -> NoReturn:
    try:
        worker = socket.socket(fileno=fds[0])
        if isinstance(spawn := job_messages.receive(worker), job_messages.Spawn):
            _keep(spawn, worker, fds[1:])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _keep(spawn: job_messages.Spawn, worker: socket.socket, job_fds: list[int]) -> None:
    os.setsid()
    linux.adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    contained = spawn.program and spawn.program.container
    held = contextlib.ExitStack()
    if spawn.program:
        wait = functools.partial(_wait, worker=worker, signals=_catch_signals(), contained=bool(contained))
        code = command.run(spawn, worker, job_fds[0], job_fds[1], wait, held)
    else:
        code, _ = _wait(_fork_actor(spawn, worker, job_fds), worker, _catch_signals(), False)
    job_messages.send(worker, job_messages.Exited(code))
    if contained:
        _remove_containers(contained.path)
    _end_descendants()
    _tidy(spawn)
    held.close()
    if _worker_is_dead(worker):
        remove_if_empty(os.path.dirname(spawn.ipc))
        with contextlib.suppress(OSError):
            os.unlink(spawn.claim)
    job_messages.send(worker, job_messages.Cleared())
    os._exit(0)


def _fork_actor(spawn: job_messages.Spawn, worker: socket.socket, job_fds: list[int]) -> int:
    keeper_pid = os.getpid()
    job = os.fork()
    if not job:
        worker.close()
        os.setsid()
        linux.die_with_parent()
        if os.getppid() == keeper_pid:  # Otherwise the keeper died before `die_with_parent` took effect.
            main.run(spawn, *job_fds)
        os._exit(1)
    for fd in job_fds:
        os.close(fd)
    return job


def _catch_signals() -> int:
    """Catch the signals that concern the keeper, and return a descriptor from which their numbers can be read."""
    signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return signals


def _wait(job: int, worker: socket.socket, signals: int, contained: bool) -> tuple[int, bool]:
    """Reap children until the job has ended. Return its exit code, and whether it was told to end.

    A message from the worker asks the job to terminate. If the worker's socket closes, or the keeper itself is
    signalled, the job is killed.
    """
    poller = select.poll()
    poller.register(signals, select.POLLIN)
    poller.register(worker, select.POLLIN)
    code, terminating = None, False
    with contextlib.suppress(ChildProcessError):
        # Wait for all descendants then, since a shell dies of SIGTERM at once while its child still saves its work.
        while code is None or (terminating and not contained):
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == job:
                code = os.waitstatus_to_exitcode(status)
            for fd, _ in () if pid else poller.poll():
                if fd == signals and set(os.read(signals, 256)) == {signal.SIGCHLD}:
                    continue
                if fd == signals or not job_messages.receive(worker):
                    return _kill(job) if code is None else code, True
                terminating = True
                if contained:
                    os.kill(job, signal.SIGTERM)  # The engine passes the signal on to the container.
                else:
                    _signal_descendants(signal.SIGTERM, signal.SIGCONT)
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


def _signal_descendants(*numbers: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            for number in numbers:
                process.send_signal(number)


def _end_descendants() -> None:
    """Every orphan becomes the keeper's child, so no descendant is left once the keeper has no child."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                _signal_descendants(signal.SIGKILL)
                os.waitpid(-1, 0)


def _tidy(spawn: job_messages.Spawn) -> None:
    """Remove the job's socket and the files that were shipped to it, leaving only what the job wrote."""
    with contextlib.suppress(OSError):
        os.unlink(spawn.ipc)
    steps.remove(steps.path_for(spawn.ipc))
    if not os.path.exists(spawn.claim):
        return
    with contextlib.suppress(OSError):
        if spawn.bundle:
            bundle.remove_unchanged(Path(os.fsdecode(spawn.bundle)), Path(os.fsdecode(spawn.folder)))
    with contextlib.suppress(OSError):
        job_outputs.prune_mirror(Path(os.fsdecode(spawn.claim)).parent, lambda: os.path.exists(spawn.claim))


def _worker_is_dead(worker: socket.socket) -> bool:
    poller = select.poll()
    poller.register(worker, select.POLLHUP)
    return bool(poller.poll(0))


def remove_if_empty(folder: str | bytes | Path) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)
