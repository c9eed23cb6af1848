"""The messages between a worker and its templates, keepers, actors and builders, over inherited socket pairs.

ZeroMQ is not used, since a template must have no threads and descriptors have to be passed.
"""

import contextlib
import errno
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from typing import Any, Union

import msgspec

from remote.job_protocol.container import Container
from remote.protocol.records import Cause, Id, Settings, WorkerSpec

_MESSAGE_BYTES = 210_000
_NOT_INHERITED = (b"XPARL_TOKEN", b"XPARL_JOB_", b"XPARL_PORT")

Variables = list[tuple[bytes, bytes]]


def heritable(env: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Return `env` without the credentials and the variables that belong to another job."""
    return {name: value for name, value in env.items() if not name.startswith(_NOT_INHERITED)}


def stack_signal() -> int:
    """Return the signal that makes an actor dump its stacks. A real-time one leaves SIGUSR1 and 2 to the user."""
    return signal.SIGRTMIN + 7


class JobMessage(msgspec.Struct, tag=True):
    pass


class TemplateReady(JobMessage):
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
    packages: bytes = b""
    """The virtual environment with the job's packages, if it has any."""


class Fork(JobMessage):
    """Asks a template for a keeper. The keeper's end of its socket to the worker comes with it."""

    gpus: bytes = b""
    """The job's `CUDA_VISIBLE_DEVICES`."""


class Spawn(JobMessage):
    """Describes a job. No process that forks actors reads it, or later actors would inherit its secrets.

    An actor finds it on its own socket. A command's goes to the keeper, with the descriptors of `JobProcess._open`.
    """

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


class PrepareActor(JobMessage):
    """Tells an idle keeper to fork the next actor's process now."""


class KeepActor(JobMessage):
    """All that a keeper learns of an actor: the paths in `Spawn` that it must tidy.

    The descriptors of `ActorProcess._open` come with it, and the keeper passes them on to the actor's process.
    """

    folder: bytes
    claim: bytes
    bundle: bytes
    ipc: bytes


class Forked(JobMessage):
    """The template's answer to `Fork`."""

    keeper_pid: int
    error: str = ""


class Terminate(JobMessage):
    """Tells a keeper to send SIGTERM to every process of the job, and to wait for all of them."""


class Exited(JobMessage):
    """The job's own process has ended; `code` is negative for a signal."""

    code: int


class Cleared(JobMessage):
    """No descendant of the job is left, and the keeper can take another job.

    A job that exits with code 0 and leaves nothing to clear gets no `Exited`, which saves a report to the master.
    """


class Listening(JobMessage):
    pid: int
    port: int


class Stopping(JobMessage):
    """The job is about to exit of its own accord, for this reason."""

    cause: Cause
    text: str
    threads_s: float = 0.0
    """How long the job may first wait for its threads."""


class Built(JobMessage):
    """A builder's answer. The descriptor of the lock that keeps the environment in the cache comes with it."""

    environment: bytes = b""
    error: str = ""


class BecomeClient(JobMessage):
    """The master wants to hear from the actor itself whether it is idle."""


class Keys(JobMessage):
    keys: list[bytes]


class OpenValue(JobMessage):
    """Comes with a socket, on which the worker answers `ValueOpened` or `FetchValue`."""

    id: str


class ValueOpened(JobMessage):
    """The descriptor of the value's file comes with it."""


class FetchValue(JobMessage):
    """The worker lacks the value. Other jobs that ask for it wait until this job closes the socket."""


class TakeSpareFile(JobMessage):
    """Comes with a socket. The worker answers `ValueOpened` there with a file to overwrite, or closes the socket."""

    size: int


class BeginArrival(JobMessage):
    """After `FetchValue`, on its socket: with the file into which the job will copy. Answered by `ArrivalBegun`."""


class ArrivalBegun(JobMessage):
    worker: WorkerSpec


class Arrived(JobMessage):
    """The first `size` bytes are in that file, and other workers' jobs may read them."""

    size: int


class StoreValue(JobMessage):
    """Comes with a socket and the value's file. The worker answers `ValueStored` there, or just closes the socket."""

    id: Id
    client: Id


class ValueStored(JobMessage):
    worker: WorkerSpec


class ExpectSealed(JobMessage):
    """Comes with a socket. The worker answers `SealedExpected` there and later `SealedConnected`, or closes it."""


class SealedExpected(JobMessage):
    ticket: bytes


class SealedConnected(JobMessage):
    """The connection that has shown the ticket comes with it."""


_Any: Any = Union[tuple(JobMessage.__subclasses__())]  # noqa: UP007 - built at run time
_decode = msgspec.msgpack.Decoder(_Any).decode


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(sock: socket.socket, note: JobMessage, fds: Sequence[int] = ()) -> None:
    """Send a message. A peer that is gone causes no error here, since `receive` reports that."""
    data = msgspec.msgpack.encode(note)
    if len(data) > _MESSAGE_BYTES:  # The message would arrive truncated.
        raise OSError(errno.EMSGSIZE, os.strerror(errno.EMSGSIZE))
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):
        socket.send_fds(sock, [data], fds)


def receive(sock: socket.socket, fds: list[int] | None = None) -> JobMessage | None:
    """Return the next message, or None once the peer is gone. Descriptors that came with it are added to `fds`."""
    try:
        data, passed, _, _ = socket.recv_fds(sock, _MESSAGE_BYTES, 0 if fds is None else 8)
    except ConnectionResetError:  # The peer closed with a message unread. Its own may still be waiting.
        return receive(sock, fds)
    if fds is not None:
        fds += passed
    return _decode(data) if data else None
