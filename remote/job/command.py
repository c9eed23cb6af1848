"""A keeper's work for a command: preparing its folder and variables, and starting its programs.

The programs are started without forking the keeper, since that would take a third of a short command's time.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from remote.calls import ranks
from remote.files import bundle, job_outputs
from remote.job_protocol import messages as job_messages
from remote.job_protocol import steps
from remote.job_protocol.startup.xparl_steps import VARIABLE
from remote.protocol.records import UNBUFFERED, printable
from remote.shipping import packages
from remote.system import host, linux

_NOT_FOUND, _NOT_EXECUTABLE = 127, 126
"""The exit codes that shells use."""
_decode_variables = msgspec.msgpack.Decoder(job_messages.Variables).decode
_IGNORED = [
    number
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD}
    if signal.getsignal(number) == signal.SIG_IGN
]
"""The signals that the worker's parent left ignored. `subprocess` resets those that Python itself ignores."""


def run(
    spawn: job_messages.Spawn,
    worker: socket.socket,
    stdout: int,
    stderr: int,
    wait: Callable[[int], tuple[int, bool]],
    held: contextlib.ExitStack,
) -> int:
    """Run the command and return its exit code. The caller closes `held` once no process of the job is left.

    `wait(pid)` returns a process's exit code, and whether the job was told to end.
    """
    program = spawn.program
    assert program

    def complain(text: str) -> None:
        os.write(stderr, f"xparl: {printable(text)}\n".encode())

    def step(argv: Sequence[bytes]) -> tuple[int, bool]:
        try:
            process = subprocess.Popen(argv, env=env, stdout=stdout, stderr=stderr, start_new_session=True)
        except (OSError, ValueError) as error:
            code, why = _describe_error(error, argv[0], env)
            complain(f"cannot run {os.fsdecode(argv[0])!r} on {host.hostname()}: {why}")
            return code, False
        for end in linux.kill_group_at_exit(process.pid):
            held.callback(os.close, end)
        job_messages.send(worker, job_messages.Listening(process.pid, program.port))
        return wait(process.pid)

    try:
        folder = _move_in(spawn, program, held)
        env = _environment(spawn, program) | {b"PWD": folder}
    except (OSError, ValueError, msgspec.DecodeError) as error:
        why = printable(f"could not be started on {host.hostname()}: {error}")
        job_messages.send(worker, job_messages.Stopping("not_started", why))
        return 1
    for number in _IGNORED:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if not program.port:
        complain("every port in the worker's --port_range is in use, so XPARL_PORT is not set")
    if program.packages and packages.is_python(program.argv[0]):
        return step([os.path.join(program.packages, b"bin/python"), *program.argv[1:]])[0]
    if not program.container:
        return step(program.argv)[0]
    os.chdir(os.path.dirname(spawn.claim))  # Podman leaves a file behind when a container runs out of memory.
    if program.container.fetch:
        code, told_to_end = step(program.container.fetch)
        if told_to_end:  # If the fetch fails otherwise, the engine's `run` explains the error.
            return code
    code, told_to_end = step(program.container.fill_data) if program.container.fill_data else (0, False)
    if code or told_to_end:
        why = f"could not fill /data: its data image exited with code {code}"
        job_messages.send(worker, job_messages.Stopping("crashed", why))
        return code
    return step(program.container.run)[0]


def _move_in(spawn: job_messages.Spawn, program: job_messages.CommandProgram, held: contextlib.ExitStack) -> bytes:
    if spawn.bundle or not spawn.cwd:  # Any other command has no private folder.
        is_free = _lock(spawn.folder, held)
        if spawn.attempt > 1 and not (program.resumes and is_free):
            _set_earlier_files_aside(spawn)
            _lock(spawn.folder, held)
    if spawn.bundle:
        bundle.unpack(Path(os.fsdecode(spawn.bundle)), Path(os.fsdecode(spawn.folder)))
    folder = spawn.cwd or spawn.folder
    held.callback(os.chdir, "/")
    try:
        os.chdir(folder)
    except OSError as error:
        raise OSError(
            f"the folder {os.fsdecode(folder)} cannot be entered there ({error.strerror}). "
            "To run on a worker that does not share it, ship the job's inputs with --files"
        ) from None
    return folder


def _lock(folder: bytes, held: contextlib.ExitStack) -> bool:
    """Lock the folder. Return False if an earlier attempt still runs there, as it does under a stalled worker."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    held.callback(os.close, fd)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # On a file system without locks, a retry must still get its checkpoint.
        return not isinstance(error, BlockingIOError)
    return True


def _set_earlier_files_aside(spawn: job_messages.Spawn) -> None:
    """The folder is replaced, not emptied, since a stalled worker's attempt may still be in it."""
    folder = Path(os.fsdecode(spawn.folder))
    earlier = folder.rename(folder.with_name(f"{job_outputs.EARLIER}{spawn.attempt}"))
    folder.mkdir()
    with contextlib.suppress(OSError):
        if spawn.bundle:
            bundle.remove_unchanged(Path(os.fsdecode(spawn.bundle)), earlier)
        earlier.rmdir()


def _environment(spawn: job_messages.Spawn, program: job_messages.CommandProgram) -> dict[bytes, bytes]:
    if program.environment:
        with open(program.environment, "rb") as file:
            inherited = dict(program.threads) | ranks.without_task_variables(dict(_decode_variables(file.read())))
    else:
        inherited = dict(os.environb) | dict(program.threads)
    env = job_messages.heritable(inherited | UNBUFFERED | dict(program.env)) | dict(spawn.env)
    if program.packages:
        env |= packages.activated(program.packages, env.get(b"PATH"))
    return env | {b"PYTHONPATH": steps.python_path(env)} if VARIABLE.encode() in env else env


def _describe_error(error: OSError | ValueError, name: bytes, env: dict[bytes, bytes]) -> tuple[int, str]:
    if isinstance(error, ValueError):  # An argument has a NUL byte, for example.
        return _NOT_EXECUTABLE, str(error)
    if error.errno == errno.ENOEXEC:
        return _NOT_EXECUTABLE, "it is no program for this machine, and has no #! line"
    if error.errno not in (errno.ENOENT, errno.ENOTDIR):
        return _NOT_EXECUTABLE, str(error.strerror)
    if shutil.which(name, path=env.get(b"PATH", os.defpath.encode())):  # type: ignore[call-overload]
        return _NOT_EXECUTABLE, "the interpreter that it names was not found"
    return _NOT_FOUND, "command not found"
