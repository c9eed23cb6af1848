"""Between a client and a worker: jobs' ends, logs, files and stacks."""

import msgspec

from remote.protocol.messages.common import Message
from remote.protocol.records import Id, Label
from remote.resources import Amount

Stamp = tuple[int, int]
"""A file's size, and its time of change in nanoseconds."""


class Receipt(msgspec.Struct, array_like=True):
    name: bytes
    """For a mirror, the client's absolute path. Otherwise the path relative to `files/`."""
    stamp: Stamp | None
    """The worker's file when it was last copied, either way. None if there was no copy, as for a placeholder."""
    home: Stamp | None = None
    """The client's file at that moment. None if there was none, or if it was fetched by command."""
    synced: bool = False
    """The client has this very version at its proper place, because the file came from there or was copied back."""
    appending: bool = False
    """Since the last copy the job has only appended, so the bytes from `stamp[0]` on are new."""


class Watch(Message):
    """Ask for the attempt's end and, from `log_offset` on, for the job's log."""

    job: Id
    attempt: Amount
    client: Id | None = None
    log_offset: Amount | None = None


class Unwatch(Message):
    job: Id


class ReadLog(Message):
    """With `tail`, start about that many bytes before the end. With `hold`, the job waits for this reader."""

    job: Id
    offset: Amount = 0
    tail: Amount | None = None
    hold: bool = False


class Log(Message):
    """Pieces of output, each with its descriptor (1 or 2). A watcher gets the next `Log` after `LogTaken`."""

    job: Id
    pieces: list[tuple[int, bytes]]
    next_offset: int
    final: bool = False


class LogTaken(Message):
    job: Id


class ListFiles(Message):
    """With `beside`, also what lies beside the job's working folder, such as the files of earlier attempts."""

    job: Id
    start: Amount = 0
    beside: bool = False


class FileEntry(msgspec.Struct, array_like=True):
    name: bytes
    """The name that `files.job_outputs` gives. In a mirror it is the client's absolute path."""
    stamp: Stamp
    mode: int
    """The whole `st_mode`. Only a mirror has links and empty folders."""
    link: bytes = b""
    receipt: Receipt | None = None


class Files(Message):
    """The files that the job wrote, less those that have been copied back to the client."""

    files: list[FileEntry]
    more: bool = False
    keep_s: float | None = None
    """How long the worker keeps an ended job's log, and its files once they are fetched."""
    cwd: bytes = b""
    """The client's working folder, for a job that has a mirror."""
    discarded: bool = False


class Fetched(Message):
    """These files have arrived. Answered by `Done`."""

    job: Id
    receipts: list[Receipt]
    more: bool = False
    """Another piece follows at once, so the worker need not yet go over the job's folder."""


class JobFolder(msgspec.Struct, array_like=True):
    """An ended job's folder on a worker, with the number and the bytes of the files that nobody has fetched."""

    job: str
    user: str
    files: int
    size: int


class ListFolders(Message):
    """Ask for the folders with unfetched files or, with `prefix`, for all those whose ids start so."""

    prefix: Label = ""


class Folders(Message):
    """The folders that were asked for, as far as the caller may see them."""

    folders: list[JobFolder]


class Discard(Message):
    """Remove an ended job's files. Answered by `Folders`, with its folder as it was, if it had files."""

    job: Id


class ReadFile(Message):
    job: Id
    path: bytes
    offset: Amount = 0


class FileChunk(Message):
    data: bytes


class Inspect(Message):
    job: Id
    stack: bool = False


class Activity(Message):
    cpu_s: float
    memory: int
    calls: int
    method: str
    method_s: float
    stack: str = ""
    serving_port: int = 0
    """A command's `XPARL_PORT`, if something listens there."""


class Examine(Message):
    """Answered by `Health`."""


class Health(Message):
    """What `xparl doctor` needs of a worker. `job_ports` are open now: some of its jobs', and one for the test."""

    time: float
    version: str
    python: str
    open_files: int
    disk_free: int
    job_ports: list[int]
    port_range: tuple[int, int]
    silent_gpus: list[int]
