"""What a worker and its own processes say to each other, over inherited socket pairs.

These are not ZeroMQ sockets: a template must have no threads, and descriptors have to be passed.
"""

import errno
import mmap
import os
import signal
import socket
import struct
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, Union

import msgspec

from remote.job_protocol.container import Container
from remote.job_protocol.steps import Spans
from remote.protocol.records import Cause, Settings

_MESSAGE_BYTES = 210_000
_NOT_INHERITED = (b"XPARL_TOKEN", b"XPARL_JOB_", b"XPARL_PORT")

Variables = list[tuple[bytes, bytes]]


def heritable(env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Less the credentials, and what belongs to another job."""
    return {name: value for name, value in env.items() if not name.startswith(_NOT_INHERITED)}


def stack_signal() -> int:
    """Makes an actor write its Python stacks. A real-time signal, so as to leave SIGUSR1 and SIGUSR2 to the user."""
    return signal.SIGRTMIN + 7


class Note(msgspec.Struct, tag=True):
    pass


class TemplateReady(Note):
    protocol: int
    version: str
    python_version: str


class CommandProgram(msgspec.Struct):
    """What a command runs."""

    argv: tuple[bytes, ...]
    environment: bytes
    """The file of the submitter's variables, if it is not to have the worker's."""
    threads: Variables
    env: Variables
    """What the user set for this job. Only `Spawn.env` goes above it."""
    port: int
    container: Container | None = None
    resumes: bool = False
    """Keep the files of the last attempt."""


class Fork(Note):
    """Comes with the keeper's socket, stdout and stderr; for an actor also its own socket, gauge and stack dumps."""

    gpus: bytes = b""
    """The job's `CUDA_VISIBLE_DEVICES`."""


class Spawn(Note):
    """Waits on the keeper's socket. If the template read it, every later job would inherit its secrets in memory."""

    job: str
    attempt: int
    label: str
    env: Variables
    folder: bytes
    claim: bytes
    """A file that is there for as long as the folder is this attempt's."""
    cwd: bytes
    bundle: bytes
    constructor: bytes
    concurrency: int
    ipc: bytes
    bind_host: str
    ports: tuple[int, int]
    listener_secret: bytes
    """Made for this attempt alone. A command has none."""
    keys: list[bytes]
    settings: Settings
    program: CommandProgram | None = None
    code: bytes = b""
    """The file of the client's modules."""
    named_files: bytes = b""
    """For an actor that follows its client, the bundle. It is not unpacked into the private folder."""


class Forked(Note):
    """The template's answer to `Fork`."""

    keeper_pid: int
    error: str = ""


class Terminate(Note):
    """To a keeper: ask every process of the job to end, and wait for all of them."""


class Exited(Note):
    """The job's own process has ended; `code` is negative for a signal."""

    code: int


class Cleared(Note):
    """No descendant of the job is left."""


class Listening(Note):
    pid: int
    port: int


class Stopping(Note):
    """The job is about to exit of its own accord, for this reason."""

    cause: Cause
    text: str
    threads_s: float = 0.0
    """How long it may first wait for its threads."""


class Keys(Note):
    keys: list[bytes]


_Any: Any = Union[tuple(Note.__subclasses__())]  # noqa: UP007 - built at run time
_decode = msgspec.msgpack.Decoder(_Any).decode


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(sock: socket.socket, note: Note, fds: Sequence[int] = ()) -> None:
    """A peer that is gone is noticed by reading, not here."""
    if len(data := msgspec.msgpack.encode(note)) > _MESSAGE_BYTES:  # it would arrive cut short
        raise OSError(errno.EMSGSIZE, os.strerror(errno.EMSGSIZE))
    try:
        socket.send_fds(sock, [data], fds)
    except (BrokenPipeError, ConnectionResetError):
        pass


def receive(sock: socket.socket, fds: list[int] | None = None) -> Note | None:
    """The next note, or None once the peer is gone. Descriptors that came along are added to `fds`."""
    try:
        data, passed, _, _ = socket.recv_fds(sock, _MESSAGE_BYTES, 0 if fds is None else 8)
    except ConnectionResetError:  # the peer left a note of ours unread; its own may still be waiting
        return receive(sock, fds)
    if fds is not None:
        fds += passed
    return _decode(data) if data else None


class Gauge:
    """A page on which an actor notes what it is doing. Its worker can read that even while the GIL is held."""

    _LAYOUT = struct.Struct("=Qd64s")

    def __init__(self, fd: int) -> None:
        os.ftruncate(fd, mmap.PAGESIZE)
        self._page = mmap.mmap(fd, mmap.PAGESIZE)
        self._calls = 0
        self._running: dict[int, list[Any]] = {}
        self._lock = threading.Lock()
        self.spans: Spans | None = None

    def begin(self, method: str, now: float) -> None:
        self._LAYOUT.pack_into(self._page, 0, self._calls, now, method.encode())
        if self.spans:
            self.spans.begin()

    def end(self) -> None:
        self._calls += 1
        self._LAYOUT.pack_into(self._page, 0, self._calls, 0.0, b"")
        if self.spans:
            self.spans.end()

    def enter(self, method: str) -> object:
        """For calls that run side by side, of which the oldest is shown. Gives what `leave` must be passed."""
        call = [time.monotonic(), method.encode()]
        with self._lock:
            self._running[id(call)] = call
            self._show_oldest()
        if self.spans:
            self.spans.begin()
        return call

    def leave(self, call: object) -> None:
        with self._lock:
            del self._running[id(call)]
            self._calls += 1
            self._show_oldest()
        if self.spans:
            self.spans.end()

    def _show_oldest(self) -> None:
        self._LAYOUT.pack_into(self._page, 0, self._calls, *next(iter(self._running.values()), (0.0, b"")))

    def read(self) -> tuple[int, str, float]:
        """Completed calls, the running method if any, and for how many seconds it has run."""
        calls, since, method = self._LAYOUT.unpack_from(self._page)
        return calls, method.rstrip(b"\0").decode(errors="ignore"), time.monotonic() - since if since else 0.0

    def close(self) -> None:
        self._page.close()
