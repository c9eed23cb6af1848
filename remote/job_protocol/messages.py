"""The messages between a worker and its templates, keepers and actors, which go over inherited socket pairs.

ZeroMQ is not used, since a template must have no threads and descriptors have to be passed.
"""

import contextlib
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
    """Return `env` without the credentials and the variables that belong to another job."""
    return {name: value for name, value in env.items() if not name.startswith(_NOT_INHERITED)}


def stack_signal() -> int:
    """Return the signal that makes an actor dump its stacks. A real-time one leaves SIGUSR1 and 2 to the user."""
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
    """The file with the submitter's variables. If there is none, the command gets the worker's."""
    threads: Variables
    env: Variables
    """The variables that the user set for this job. Only `Spawn.env` overrides them."""
    port: int
    container: Container | None = None
    resumes: bool = False
    """Whether to keep the files of the last attempt."""


class Fork(Note):
    """Asks a template for a keeper. The descriptors of `JobProcess._open` come with it, in that order."""

    gpus: bytes = b""
    """The job's `CUDA_VISIBLE_DEVICES`."""


class Spawn(Note):
    """Describes a job to its keeper. The template never reads it, or later jobs would inherit its secrets."""

    job: str
    attempt: int
    label: str
    env: Variables
    folder: bytes
    claim: bytes
    """The file that exists for as long as the folder belongs to this attempt."""
    cwd: bytes
    bundle: bytes
    constructor: bytes
    concurrency: int
    ipc: bytes
    bind_host: str
    ports: tuple[int, int]
    listener_secret: bytes
    """The secret key of an actor's listener, which is new for each attempt. A command has none."""
    keys: list[bytes]
    settings: Settings
    program: CommandProgram | None = None
    code: bytes = b""
    """The file of the client's modules."""
    named_files: bytes = b""
    """The bundle of an actor that follows its client, which is not unpacked into the private folder."""


class Forked(Note):
    """The template's answer to `Fork`."""

    keeper_pid: int
    error: str = ""


class Terminate(Note):
    """Tells a keeper to send SIGTERM to every process of the job, and to wait for all of them."""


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
    """How long the job may first wait for its threads."""


class Keys(Note):
    keys: list[bytes]


_Any: Any = Union[tuple(Note.__subclasses__())]  # noqa: UP007 - built at run time
_decode = msgspec.msgpack.Decoder(_Any).decode


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(sock: socket.socket, note: Note, fds: Sequence[int] = ()) -> None:
    """Send a message. A peer that is gone causes no error here, since `receive` reports that."""
    data = msgspec.msgpack.encode(note)
    if len(data) > _MESSAGE_BYTES:  # The message would arrive truncated.
        raise OSError(errno.EMSGSIZE, os.strerror(errno.EMSGSIZE))
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):
        socket.send_fds(sock, [data], fds)


def receive(sock: socket.socket, fds: list[int] | None = None) -> Note | None:
    """Return the next message, or None once the peer is gone. Descriptors that came with it are added to `fds`."""
    try:
        data, passed, _, _ = socket.recv_fds(sock, _MESSAGE_BYTES, 0 if fds is None else 8)
    except ConnectionResetError:  # The peer closed with a message unread. Its own may still be waiting.
        return receive(sock, fds)
    if fds is not None:
        fds += passed
    return _decode(data) if data else None


class Gauge:
    """Shared memory in which an actor notes its current call. The worker can read it even while the GIL is held."""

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
        """Like `begin`, for concurrent calls, of which the oldest is shown. Pass the result to `leave`."""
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
        """Return the number of completed calls, the running method if any, and for how many seconds it has run."""
        calls, since, method = self._LAYOUT.unpack_from(self._page)
        return calls, method.rstrip(b"\0").decode(errors="ignore"), time.monotonic() - since if since else 0.0

    def close(self) -> None:
        self._page.close()
