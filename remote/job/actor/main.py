"""An actor's process, from the fork to its exit."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import io
import os
import signal
import socket
import sys
import threading
import traceback
import types
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from remote.calls.channel import ActorChannel
from remote.calls.pickling import definitions
from remote.client import actors, broadcasting, gathering, hosted_actor, progress  # noqa: F401 - imported once for all jobs
from remote.exceptions import ClusterError
from remote.files import bundle
from remote.job.actor import attaching, call_loop, sealed_offers, shutdown, stacks
from remote.job.actor.call_server import Call, CallServer
from remote.job.actor.instance import ActorInstance
from remote.job.actor.program import ClientProgram
from remote.job.actor.questions import Questions
from remote.job.actor.shared_values import SharedValues
from remote.job_protocol import messages as job_messages
from remote.job_protocol.gauge import Gauge
from remote.protocol.records import Cause, printable
from remote.resources import format_duration
from remote.system import host
from remote.system.linux import libc
from remote.transport.event_loop import EventLoop

_LINE_BUFFERED = 1
_LINGER_MS = 3000
_LONGEST_GRACE_S = 30 * 86400.0


def run(keeper: socket.socket) -> NoReturn:
    """Do what needs no knowledge of the job, then wait for the keeper to hand one over, and run it."""
    loop, channel = EventLoop(), None
    with contextlib.suppress(Exception):  # The job tries again, and can then report the error.
        channel = ActorChannel(loop)
    _replace_main_module()
    fds: list[int] = []
    with keeper:
        if job_messages.receive(keeper, fds) is None:
            os._exit(1)
    _run_job(loop, channel, fds)


def _run_job(loop: EventLoop, channel: ActorChannel | None, fds: list[int]) -> NoReturn:
    stdout, stderr, control_fd, gauge_fd, stacks_fd = fds
    _redirect_output(stdout, stderr)
    for fd in (control_fd, gauge_fd, stacks_fd):
        os.set_inheritable(fd, False)
    control = socket.socket(fileno=control_fd)
    spawn = job_messages.receive(control)
    assert isinstance(spawn, job_messages.Spawn)
    faulthandler.enable()
    stacks.write_on_signal(stacks_fd)
    _take_identity(spawn)
    try:
        offer_sealed = partial(sealed_offers.offer_soon, control)
        call_server = CallServer(loop, channel or ActorChannel(loop), spawn, offer_sealed)
        job_messages.send(control, job_messages.Listening(os.getpid(), call_server.port))
        loop.watch(control_fd, lambda: _read_worker_note(control, loop, call_server))
        io_thread = threading.Thread(target=_run_io_thread, args=(loop,), name="xparl-io", daemon=True)
        io_thread.start()
        _enter_private_folder(spawn)
    except (OSError, ValueError, ClusterError) as error:
        _announce(control, "not_started", f"could not be started on {host.hostname()}: {error}")
        os._exit(1)
    questions = Questions(call_server)
    program = ClientProgram(spawn, questions, SharedValues(loop, control, call_server, questions))
    actor = ActorInstance(spawn, Gauge(gauge_fd), program)
    actor.breakpoints.install()
    stop = call_loop.serve(actor, call_server, spawn)
    call_server.finish_replies()
    _end(actor, stop, control, questions)
    loop.stop()
    io_thread.join()
    call_server.close(_LINGER_MS)
    os._exit(1 if actor.error else 0)


def _end(actor: ActorInstance, stop: Call | None, control: socket.socket, questions: Questions) -> None:
    grace_s = float(stop[1].name or shutdown.GRACE_S) if stop else shutdown.GRACE_S
    grace_s = min(grace_s, _LONGEST_GRACE_S) if shutdown.unfinished() else 0.0
    if grace_s:
        questions.tell("linger", grace_s, of=stop and stop[0])
    if actor.error:
        _announce(control, "crashed", f"failed in its constructor: {actor.error}", grace_s)
    else:
        _announce(control, "finished", "was destroyed", grace_s)
    actor.release()
    if shutdown.unfinished() and (names := ", ".join(shutdown.finish_threads(grace_s))):
        questions.say(f"cuts short {names}, still running after a grace period of {format_duration(grace_s)}")
    actor.finalize()
    shutdown.run_exit_handlers()


def _announce(control: socket.socket, cause: Cause, text: str, threads_s: float = 0.0) -> None:
    job_messages.send(control, job_messages.Stopping(cause, printable(text), threads_s))


def _run_io_thread(loop: EventLoop) -> None:
    try:
        loop.run()
    except BaseException:  # Without this thread, callers would wait for ever.
        traceback.print_exc()
        os._exit(1)


def _read_worker_note(control: socket.socket, loop: EventLoop, call_server: CallServer) -> None:
    note = job_messages.receive(control)
    if isinstance(note, job_messages.Keys):
        call_server.admit(note.keys)
    elif isinstance(note, job_messages.BecomeClient):
        attaching.attach_soon()
    elif note is None:
        loop.unwatch(control.fileno())


def _redirect_output(stdout: int, stderr: int) -> None:
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    # The old stream objects still take their descriptors to be seekable, which a pipe is not.
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(open(fd, "wb", closefd=False), "utf-8", "backslashreplace", line_buffering=True)  # noqa: SIM115
        for fd in (1, 2)
    )
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, ctypes.c_size_t(0))


def _take_identity(spawn: job_messages.Spawn) -> None:
    """Replace the variables and the arguments that were inherited from the template."""
    for name, value in spawn.env:
        os.environb[name] = value
    hosted_actor.hosted = spawn.job, os.getpid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = [spawn.label]


def _replace_main_module() -> None:
    """Plain pickle, as in a process pool, looks a script's functions up by name in `__main__`."""
    script = types.ModuleType("__main__")
    vars(script)["__getattr__"] = _script_object
    sys.modules["remote.job.template"], sys.modules["__main__"] = sys.modules["__main__"], script


def _script_object(name: str) -> Any:
    try:
        return definitions.script_objects[name]
    except KeyError:
        raise AttributeError(f"the main script is not run in an actor, and its {name!r} was not sent here") from None


def _enter_private_folder(spawn: job_messages.Spawn) -> None:
    folder = os.fsdecode(spawn.folder)
    if spawn.bundle:
        bundle.unpack(Path(os.fsdecode(spawn.bundle)), Path(folder))
    os.chdir(os.path.expanduser(os.fsdecode(spawn.cwd)) or folder)
    os.environ["PWD"] = os.getcwd()
    sys.path[:0] = [folder, *([os.getcwd()] if spawn.cwd else [])]
