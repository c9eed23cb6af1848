"""One attempt of one job, as the worker sees it: from the fork request to the last descendant's end."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from remote.job_protocol import messages as job_messages
from remote.protocol import messages as m
from remote.protocol.records import Ending
from remote.transport.event_loop import EventLoop, Timer
from remote.worker.jobs.log import JobLog
from remote.worker.jobs.templates import Template

_EXIT_GRACE_S = 5.0
"""For `__del__` and exit handlers."""
_PREEMPTION_GRACE_S = 8.0
"""So that the room is free within ten seconds."""
_KEEPER_GRACE_S = 3.0
"""For a keeper to end a job that never started."""
_BY_SIGTERM = -signal.SIGTERM, 128 + signal.SIGTERM, -signal.SIGKILL
"""The last is what a keeper makes of its own SIGTERM."""
_STDERR_BYTES = 32 * 1024
_FATAL = "Fatal Python error: "
_READ_BYTES = 64 * 1024
_PIPE_READS = 32


class Observer(Protocol):
    def on_listening(self, process: JobProcess, port: int) -> None: ...

    def on_output(self, process: JobProcess) -> None: ...

    def on_ended(self, process: JobProcess, ending: Ending) -> None: ...

    def on_gone(self, process: JobProcess) -> None: ...

    def on_keeper_lost(self, process: JobProcess) -> None:
        """Its descendants are now the worker's children. Call `finish` once they have ended."""


class JobProcess:
    key = b""
    """The public key of its listener, if it has one."""

    def __init__(self, loop: EventLoop, launch: m.Launch, observer: Observer) -> None:
        self._loop, self.launch, self._observer = loop, launch, observer
        self.id = launch.spec.id, launch.attempt
        self.log: JobLog | None = None
        self.pid = self.keeper_pid = self.log_offset = 0
        self.listening = self.ended = self.gone = self.spawned = self._held = False
        self.doubt_s = 0.0
        """How long to hold back its death by a signal that may be on its way to the worker too."""
        self._verdict: Ending | None = None
        """Why it is ending, if that is known before it does."""
        self._keeper: socket.socket | None = None
        self._pipes: dict[int, int] = {}
        self._stderr = b""
        self._timers: list[Timer] = []

    def open_log(self, folder: Path) -> None:
        if not self.log:
            self.log = JobLog(folder)
            self.log_offset = self.log.end

    def spawn(self, template: Template, note: job_messages.Spawn, folder: Path) -> None:
        self.open_log(folder)
        theirs: list[int] = []
        try:
            self._open(theirs)
            assert self._keeper
            job_messages.send(self._keeper, note)
        except Exception:
            for fd in theirs:
                os.close(fd)
            raise

        def forked(answer: job_messages.Forked) -> None:
            for fd in theirs:
                os.close(fd)
            self.keeper_pid = answer.keeper_pid
            if answer.error:  # a template that died may have forked first
                self.kill(Ending("crashed", f"could not be started: {answer.error}"))

        self.spawned = True
        template.fork(job_messages.Fork(dict(note.env).get(b"CUDA_VISIBLE_DEVICES") or b""), theirs, forked)

    def _open(self, theirs: list[int]) -> None:
        self._keeper, end = job_messages.pair()
        theirs.append(end.detach())
        self._loop.watch(self._keeper.fileno(), self._on_keeper)
        for stream in (1, 2):
            reader, writer = os.pipe()
            theirs.append(writer)
            os.set_blocking(reader, False)
            self._pipes[stream] = reader
            self._watch_pipe(stream)

    def _watch_pipe(self, stream: int) -> None:
        self._loop.watch(self._pipes[stream], lambda: self._read_pipe(stream))

    def hold_output(self, held: bool) -> None:
        """While it is held its pipes are left to fill, which blocks its writes. They are still emptied at its end."""
        if held != self._held:
            self._held = held
            for stream, reader in self._pipes.items():
                if held:
                    self._loop.unwatch(reader)
                else:
                    self._watch_pipe(stream)

    def stop(self, ending: Ending) -> None:
        """End it on somebody's request."""
        if ending.cause == "preempted":
            self.terminate(ending, _PREEMPTION_GRACE_S)
        else:
            self.kill(ending)

    def terminate(self, ending: Ending, grace_s: float) -> None:
        """SIGTERM to each of its processes, and SIGKILL after the grace period."""
        if self.gone:
            return
        if not (self._keeper and self.listening):
            self.kill(ending)
            return
        if not self._verdict:
            with contextlib.suppress(OSError):  # it is still killed when its time is up
                job_messages.send(self._keeper, job_messages.Terminate())
        self._kill_after(grace_s, ending)

    @property
    def is_ending(self) -> bool:
        return self.ended or self._verdict is not None

    def kill(self, ending: Ending) -> None:
        self._verdict = self._verdict or ending
        if self._keeper:
            self._keeper.shutdown(socket.SHUT_WR)  # to the keeper, the same as the worker's death
        elif not self.spawned:
            self.finish()

    def give_up(self, ending: Ending) -> None:
        """End a start that is stuck. Its callers are told at once, since its processes may be slow to die."""
        self.kill(ending)
        if not self.gone:
            self._timers.append(self._loop.later(_KEEPER_GRACE_S, self._kill_keeper))
            self._end(None)

    def _kill_keeper(self) -> None:
        if self._keeper and self.keeper_pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.keeper_pid, signal.SIGKILL)

    def remark(self, text: str) -> None:
        """Tell the job's user, through its log."""
        assert self.log
        self.log.append(2, f"xparl: {text}\n".encode())
        self._observer.on_output(self)

    def abort(self, ending: Ending) -> None:
        """For when no process was forked."""
        self._verdict = self._verdict or ending
        self.finish()

    def _on_keeper(self) -> None:
        assert self._keeper
        note = job_messages.receive(self._keeper)
        if isinstance(note, job_messages.Exited):
            self._on_exit(note.code)
        elif isinstance(note, job_messages.Cleared):
            self.finish()
        elif note:
            self._hear(note)
        else:
            self._keeper = self._closed(self._keeper)
            self._verdict = self._verdict or Ending("crashed", "was killed along with its keeper process")
            self._end(None)
            self._observer.on_keeper_lost(self)

    def _on_exit(self, code: int) -> None:
        def believe() -> None:
            self._loop.watch(fd, self._on_keeper)
            self._end(code)

        assert self._keeper
        if self.doubt_s and not self._verdict and code in _BY_SIGTERM:
            self._loop.unwatch(fd := self._keeper.fileno())
            self._timers.append(self._loop.later(self.doubt_s, believe))
        else:
            self._end(code)

    def _hear(self, note: job_messages.Note) -> None:
        """What the job's own process says."""
        if isinstance(note, job_messages.Listening) and not self.ended:
            self.pid, self.listening = note.pid, True
            self._observer.on_listening(self, note.port)
        elif isinstance(note, job_messages.Stopping):
            self._kill_after(_EXIT_GRACE_S + note.threads_s, Ending(note.cause, note.text))

    def _kill_after(self, grace_s: float, ending: Ending) -> None:
        self._verdict = self._verdict or ending
        self._timers.append(self._loop.later(grace_s, lambda: self.kill(ending)))

    def _read_pipe(self, stream: int) -> bool:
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
            for _ in range(_PIPE_READS):  # a descendant may still be writing
                if not self._read_pipe(stream):
                    break

    def _end(self, code: int | None) -> None:
        if self.ended:
            return
        self._drain()
        self.ended = True
        ending = self._verdict or self._judge(code or 0)
        if code is not None:
            ending = replace(ending, signal=-code) if code < 0 else replace(ending, exit_code=code)
        if ending.cause not in ("finished", "cancelled", "preempted"):
            ending = replace(ending, stderr=last_words(self._stderr.decode(errors="replace")))
        self._observer.on_ended(self, ending)

    def _judge(self, code: int) -> Ending:
        return Ending("crashed", describe_exit(code))

    def finish(self) -> None:
        if self.gone:
            return
        self._end(None)
        self._drain()
        self.gone = True
        self._release()
        self._observer.on_gone(self)

    def _release(self) -> None:
        self._keeper = self._closed(self._keeper)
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

    def _closed(self, sock: socket.socket | None) -> socket.socket | None:
        if sock:
            self._loop.unwatch(sock.fileno())
            sock.close()
        return None


def last_words(stderr: str) -> str:
    """Python's dump of every thread at a crash would crowd out what came before it, and where it struck."""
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
