"""One attempt of one job as the worker sees it, from its handover to a keeper until its last process is gone.

An attempt is `spawned`, then `listening` (it runs), then `ended` (its own process has exited), and last `gone` (no
descendant is left). It can end at any stage. The keeper reports the last two stages over its socket.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from remote.job_protocol import messages as job_messages
from remote.protocol import messages as m
from remote.protocol.records import Ending, printable
from remote.resources import format_size
from remote.transport.event_loop import EventLoop, Timer
from remote.worker.disk.job_log import JobLog
from remote.worker.jobs.keepers import Keeper
from remote.worker.jobs.templates import Template

_EXIT_GRACE_S = 5.0
"""How long a job that is exiting gets for `__del__` and its exit handlers."""
_PREEMPTION_GRACE_S = 8.0
"""This frees a preempted job's resources within ten seconds."""
_KEEPER_GRACE_S = 3.0
"""How long a keeper gets to end a job that never started, before the keeper itself is killed."""
_BY_SIGTERM = -signal.SIGTERM, 128 + signal.SIGTERM, -signal.SIGKILL
"""The exit codes that SIGTERM can cause. A keeper that gets SIGTERM kills its job, which gives the last one."""
_STDERR_BYTES = 32 * 1024
_FATAL = "Fatal Python error: "
_READ_BYTES = 64 * 1024
_PIPE_READS = 32


class Observer(Protocol):
    on_job_request: Callable[[m.Launch, job_messages.JobMessage | None, list[int]], None]

    def on_listening(self, process: JobProcess, port: int) -> None: ...

    def on_output(self, process: JobProcess) -> None: ...

    def on_ended(self, process: JobProcess, ending: Ending) -> None: ...

    def on_gone(self, process: JobProcess, ending: Ending | None) -> None:
        """An `ending` is given if the job ended and went at once, so that `on_ended` was not called."""

    def on_keeper_lost(self, process: JobProcess) -> None:
        """The job's processes are now the worker's children. Call `process.finish` once they have ended."""


class JobProcess:
    key = b""
    """The public key of the job's listener, if it has one."""
    packages = b""
    """The virtual environment with the job's packages, once it is built."""

    def __init__(self, loop: EventLoop, launch: m.Launch, observer: Observer) -> None:
        self._loop, self.launch, self._observer = loop, launch, observer
        self.id = launch.spec.id, launch.attempt
        self.log: JobLog | None = None
        self.pid = self._lost_keeper_pid = self.log_offset = 0
        self.listening = self.ended = self.gone = self.spawned = self._held = False
        self.sigterm_delay_s = 0.0
        """How long to delay the report of a death by SIGTERM, in case the worker is about to get the signal too."""
        self._known_ending: Ending | None = None
        """Why the job is ending, if that is known before it exits. The first reason given stays."""
        self._unreported_ending: Ending | None = None
        self._keeper: Keeper | None = None
        self._was_told_to_end = False
        """Such a keeper exits after the job."""
        self._pipes: dict[int, int] = {}
        self._stderr = b""
        self._timers: list[Timer] = []

    def open_log(self, folder: Path) -> None:
        if not self.log:
            self.log = JobLog(folder)
            self.log_offset = self.log.end

    def spawn(self, template: Template, spawn: job_messages.Spawn) -> None:
        """Give the job to one of the template's keepers. The log must be open."""
        keeper = template.keepers.take(self.launch.user, dict(spawn.env).get(b"CUDA_VISIBLE_DEVICES", b""))
        self._keeper = keeper
        self._loop.watch(keeper.sock.fileno(), self._on_keeper)
        child_fds: list[int] = []
        try:
            self._open(child_fds)
            job_messages.send(keeper.sock, self._message_for_keeper(spawn), child_fds)
        finally:
            for fd in child_fds:
                os.close(fd)
        self.spawned = True
        # A template that dies may have forked the keeper first, so the job is killed and not just reported as failed.
        keeper.start(lambda error: self.kill(Ending("crashed", f"could not be started: {error}")))

    def _message_for_keeper(self, spawn: job_messages.Spawn) -> job_messages.JobMessage:
        return spawn

    @property
    def keeper_pid(self) -> int:
        """The pid of the job's keeper, even of a lost one. It is 0 before the fork, and once the job is cleared."""
        keeper = self._keeper  # The sampler's thread reads this too.
        return keeper.pid if keeper else self._lost_keeper_pid

    def _open(self, child_fds: list[int]) -> None:
        """Make the sockets and pipes to the job, and add the job's ends of them to `child_fds`."""
        for stream in (1, 2):
            reader, writer = os.pipe()
            child_fds.append(writer)
            os.set_blocking(reader, False)
            self._pipes[stream] = reader
            self._watch_pipe(stream)

    def _watch_pipe(self, stream: int) -> None:
        self._loop.watch(self._pipes[stream], lambda: self._read_pipe(stream))

    def hold_output(self, held: bool) -> None:
        """Stop or resume reading the job's output. Full pipes block the job's writes, and are emptied when it ends."""
        if held != self._held:
            self._held = held
            for stream, reader in self._pipes.items():
                if held:
                    self._loop.unwatch(reader)
                else:
                    self._watch_pipe(stream)

    def stop(self, ending: Ending) -> None:
        """End the job on request. A preempted job gets time to save its work."""
        if ending.cause == "preempted":
            self.terminate(ending, _PREEMPTION_GRACE_S)
        else:
            self.kill(ending)

    def terminate(self, ending: Ending, grace_s: float) -> None:
        """Send SIGTERM to each of the job's processes, and SIGKILL after the grace period."""
        if self.gone:
            return
        if not (self._keeper and self.listening):
            self.kill(ending)
            return
        if not self._known_ending:
            self._was_told_to_end = True
            with contextlib.suppress(OSError):  # The job is still killed when its time is up.
                job_messages.send(self._keeper.sock, job_messages.Terminate())
        self._kill_after(grace_s, ending)

    @property
    def is_ending(self) -> bool:
        return self.ended or self._known_ending is not None

    def kill(self, ending: Ending) -> None:
        self._known_ending = self._known_ending or ending
        if self._keeper:
            self._was_told_to_end = True
            self._keeper.sock.shutdown(socket.SHUT_WR)  # The keeper reacts as to the worker's death, and kills the job.
        elif not self.spawned:
            self.finish()

    def kill_for_memory(self, used: int) -> None:
        size, limit = format_size(used), format_size(self.launch.grant.memory)
        self.kill(Ending("crashed", f"was killed for using {size} of memory, over its max_memory of {limit}"))

    def give_up(self, ending: Ending) -> None:
        """End a start that is stuck. The end is reported at once, since the job's processes may be slow to die."""
        self.kill(ending)
        if not self.gone:
            self._timers.append(self._loop.later(_KEEPER_GRACE_S, self._kill_keeper))
            self._end(None)

    def _kill_keeper(self) -> None:
        if self._keeper and self.keeper_pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.keeper_pid, signal.SIGKILL)

    def remark(self, text: str) -> None:
        """Tell the job's user something, through the job's log."""
        self.write_to_log(f"xparl: {text}\n".encode())

    def write_to_log(self, output: bytes) -> None:
        assert self.log
        self.log.append(2, output)
        self._observer.on_output(self)

    def abort(self, why: str) -> None:
        """End a job for which no process was forked."""
        self._known_ending = self._known_ending or Ending("not_started", printable(f"could not be started: {why}"))
        self.finish()

    def _on_keeper(self) -> None:
        assert self._keeper
        message = job_messages.receive(self._keeper.sock)
        if isinstance(message, job_messages.Exited):
            self._on_exit(message.code)
        elif isinstance(message, job_messages.Cleared):
            self._release_keeper(is_reusable=not self._was_told_to_end)
            self._unreported_ending = None if self.ended else self._settle_ending(0)
            self.finish()
        elif message:
            self._on_job_message(message)
        else:
            self._lost_keeper_pid = self._keeper.pid
            self._release_keeper()
            self._known_ending = self._known_ending or Ending("crashed", "was killed along with its keeper process")
            self._end(None)
            self._observer.on_keeper_lost(self)

    def _on_exit(self, code: int) -> None:
        def report_exit() -> None:
            self._loop.watch(fd, self._on_keeper)
            self._end(code)

        assert self._keeper
        fd = self._keeper.sock.fileno()
        if self.sigterm_delay_s and not self._known_ending and code in _BY_SIGTERM:
            self._loop.unwatch(fd)
            self._timers.append(self._loop.later(self.sigterm_delay_s, report_exit))
        else:
            self._end(code)

    def _on_job_message(self, message: job_messages.JobMessage) -> None:
        if isinstance(message, job_messages.Listening) and not self.ended:
            self.pid, self.listening = message.pid, True
            self._observer.on_listening(self, message.port)
        elif isinstance(message, job_messages.Stopping):
            self._kill_after(_EXIT_GRACE_S + message.threads_s, Ending(message.cause, message.text))

    def _kill_after(self, grace_s: float, ending: Ending) -> None:
        self._known_ending = self._known_ending or ending
        self._timers.append(self._loop.later(grace_s, lambda: self.kill(ending)))

    def _read_pipe(self, stream: int) -> bool:
        """Move one piece of output to the log. Return whether there was any."""
        if stream not in self._pipes:
            return False
        try:
            data = os.read(self._pipes[stream], _READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._close_pipe(stream)
            return False
        assert self.log
        self.log.append(stream, data)
        if stream == 2:
            self._stderr = (self._stderr + data)[-_STDERR_BYTES:]
        self._observer.on_output(self)
        return True

    def _drain(self) -> None:
        for stream in list(self._pipes):
            for _ in range(_PIPE_READS):  # The reads are limited, since a descendant may still be writing.
                if not self._read_pipe(stream):
                    break

    def _end(self, code: int | None) -> None:
        if not self.ended:
            self._observer.on_ended(self, self._settle_ending(code))

    def _settle_ending(self, code: int | None) -> Ending:
        self._drain()
        self.ended = True
        ending = self._known_ending or self._ending_for(code or 0)
        if code is not None:
            ending = replace(ending, signal=-code) if code < 0 else replace(ending, exit_code=code)
        if ending.cause not in ("finished", "cancelled", "preempted"):
            ending = replace(ending, stderr=stderr_summary(self._stderr.decode(errors="replace")))
        return ending

    def _ending_for(self, code: int) -> Ending:
        return Ending("crashed", describe_exit(code))

    def finish(self) -> None:
        """Release everything, once no process of the job is left."""
        if self.gone:
            return
        self._end(None)
        self._drain()
        self.gone = True
        self._release()
        self._observer.on_gone(self, self._unreported_ending)

    def _release(self) -> None:
        self._release_keeper()
        for stream in list(self._pipes):
            self._close_pipe(stream)
        if self.log:
            self.log.close()
        for timer in self._timers:
            timer.cancel()

    def _close_pipe(self, stream: int) -> None:
        if not self._held:
            self._loop.unwatch(self._pipes[stream])
        os.close(self._pipes.pop(stream))

    def _release_keeper(self, is_reusable: bool = False) -> None:
        keeper, self._keeper = self._keeper, None
        if keeper:
            self._loop.unwatch(keeper.sock.fileno())
            if is_reusable:
                keeper.pool.put(keeper)
            else:
                keeper.close()


def stderr_summary(stderr: str) -> str:
    """Return the end of `stderr`. Of Python's long dump at a fatal error, only the crashed thread's stack is kept."""
    before, _, dump = stderr.rpartition(_FATAL) if _FATAL in stderr else (stderr, "", "")
    lines = before.splitlines()[-10 if dump else -20 :]
    if dump:
        crashed = dump.partition("\nCurrent thread ")[2].partition("\n\n")[0]
        lines += [_FATAL + dump.partition("\n")[0], *crashed.splitlines()[1:9]]
    return "\n".join(lines)[-2000:]


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), "a real-time signal")
    return f"was killed by {name} (signal {-code})"
