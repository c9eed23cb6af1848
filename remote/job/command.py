"""A command's process, from the fork to the moment that it becomes the user's program."""

from __future__ import annotations

import errno
import os
import shutil
import signal
import socket
import subprocess
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import msgspec

from remote.wire import bundle, host, local
from remote.wire.records import Cause, printable

_NOT_FOUND, _NOT_EXECUTABLE = 127, 126
"""As shells have them."""
_decode_variables = msgspec.msgpack.Decoder(list[tuple[bytes, bytes]]).decode
_IGNORED = [number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN]


def _reset_signals() -> None:
    """Handlers end with `exec`, but what Python or whoever started the worker ignores or blocks would stay so."""
    for number in _IGNORED:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def run(spawn: local.Spawn, worker: socket.socket, stdout: int, stderr: int) -> NoReturn:
    program = spawn.program
    assert program
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    try:
        folder = _move_in(spawn)
        env = _environment(spawn, program) | {b"PWD": folder}
    except (OSError, ValueError, msgspec.DecodeError, zipfile.BadZipFile) as error:
        _give_up(worker, "not_started", f"could not be started on {host.hostname()}: {error}", 1)
    local.send(worker, local.Listening(os.getpid(), program.port))
    if not program.port:
        _complain("every port in the worker's --port_range is in use, so XPARL_PORT is not set")
    if program.container:
        os.chdir(os.path.dirname(spawn.claim))  # Podman leaves a file behind when a container runs out of memory
        if program.container.fill_data and (code := subprocess.call(program.container.fill_data, env=env)):
            _give_up(worker, "crashed", f"could not fill /data: its data image exited with code {code}", code)
    os.closerange(3, 2**31 - 1)
    _reset_signals()
    _become(program.container.run if program.container else program.argv, env)


def _give_up(worker: socket.socket, cause: Cause, text: str, code: int) -> NoReturn:
    local.send(worker, local.Stopping(cause, printable(text)))
    os._exit(code)


def _move_in(spawn: local.Spawn) -> bytes:
    if spawn.attempt > 1:
        _discard_earlier_files(Path(os.fsdecode(spawn.folder)))
    if spawn.bundle:
        bundle.unpack(Path(os.fsdecode(spawn.bundle)), Path(os.fsdecode(spawn.folder)))
    folder = spawn.cwd or spawn.folder
    try:
        os.chdir(folder)
    except OSError as error:
        raise OSError(
            f"the folder {os.fsdecode(folder)} cannot be entered there ({error.strerror}). "
            "To run on a worker that does not share it, ship the job's inputs with --files"
        ) from None
    return folder


def _discard_earlier_files(folder: Path) -> None:
    """A result must be one attempt's. The folder is replaced, since a stalled worker's attempt may still be in it."""
    earlier = folder.rename(folder.with_name(f"discarded.{os.getpid()}"))
    folder.mkdir()
    shutil.rmtree(earlier, ignore_errors=True)


def _environment(spawn: local.Spawn, program: local.Program) -> dict[bytes, bytes]:
    if program.environment:
        with open(program.environment, "rb") as file:
            inherited = dict(program.threads) | dict(_decode_variables(file.read()))
    else:
        inherited = dict(os.environb) | dict(program.threads)
    return local.heritable(inherited | dict(program.env)) | dict(spawn.env)


def _become(argv: Sequence[bytes], env: dict[bytes, bytes]) -> NoReturn:
    name, code = os.fsdecode(argv[0]), _NOT_EXECUTABLE
    try:
        os.execvpe(argv[0], list(argv), env)
    except ValueError as error:  # such as a NUL byte
        why = str(error)
    except (FileNotFoundError, NotADirectoryError):
        if shutil.which(name, path=os.pathsep.join(os.get_exec_path(env))):  # type: ignore[arg-type]
            why = "the interpreter that it names was not found"
        else:
            why, code = "command not found", _NOT_FOUND
    except OSError as error:
        why = (
            "it is no program for this machine, and has no #! line"
            if error.errno == errno.ENOEXEC
            else str(error.strerror)
        )
    _complain(f"cannot run {name!r} on {host.hostname()}: {why}")
    os._exit(code)


def _complain(text: str) -> None:
    os.write(2, f"xparl: {printable(text)}\n".encode())
