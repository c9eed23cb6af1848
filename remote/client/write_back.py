"""Download the files that actors write in a mirror of the client's folder: after each call, and at their end."""

from __future__ import annotations

import filecmp
import os
import stat
import threading
from collections.abc import Iterator

from remote.access import transfer
from remote.access.find_master import Access
from remote.client.output import notice
from remote.client.threads.task_thread import TaskThread
from remote.exceptions import ClusterError
from remote.files.receipts import stamp_of
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.messages import Receipt, Stamp
from remote.protocol.records import WorkerSpec
from remote.resources import format_size
from remote.shipping import project
from remote.system.atomic import PartialFile
from remote.transport.connection import TransportError
from remote.transport.routing import Routing
from remote.transport.session import Session

Taken = tuple[Receipt, Stamp | None]
"""A receipt, and the stamp of the client's file that the actor's copy now matches. None has it fetch the file again."""


class FileDownloader:
    """The methods run on `task_thread`, except `collect_later` and `wait`, which any thread may call."""

    def __init__(self, access: Access, routing: Routing, task_thread: TaskThread) -> None:
        self._access, self._routing, self.task_thread = access, routing, task_thread
        self._sessions: dict[str, Session] = {}
        self._written: dict[str, tuple[str, Stamp | None]] = {}
        """For each path, the job whose version was put there last."""
        self._appended: dict[tuple[str, str], tuple[Stamp | None, int]] = {}
        self._told: set[object] = set()
        self._collected = False

    def collect_later(self, job: str, title: str, worker: WorkerSpec, lost: bool) -> None:
        """Download the last files of an actor that has ended. With `lost`, only tell the user where they wait."""
        self._collected = True
        self.task_thread.add(self._collect, job, title, worker, lost)

    def wait(self) -> None:
        """Wait until the files of all actors that have ended are downloaded."""
        if self._collected:
            done = threading.Event()
            self.task_thread.add(done.set)
            done.wait()

    def _collect(self, job: str, title: str, worker: WorkerSpec, lost: bool) -> None:
        if lost or ("unreachable", worker.id) in self._told:
            self._tell_once(
                ("lost", worker.id),
                f"{title} was lost on {worker.hostname}, where any file that it had not closed waits. Once a worker "
                f"runs there, `xparl doctor` lists such files, and `xparl fetch {job}` brings them",
            )
            return
        try:
            files = transfer.list_files(self._session(worker), job).files
            if files:
                taken, first_error = self.take(job, title, worker, files)
                transfer.acknowledge(self._session(worker), job, [receipt for receipt, _ in taken])
                if first_error:
                    raise first_error
        except (ClusterError, OSError) as error:
            if isinstance(error, TransportError):
                self._drop_session(worker)
                self._told.add(("unreachable", worker.id))
            notice(f"files of {title} wait on {worker.hostname} ({error}). `xparl fetch {job}` brings them")

    def take(
        self, job: str, title: str, worker: WorkerSpec, files: list[m.FileEntry], called_at_ns: int = 0
    ) -> tuple[list[Taken], OSError | None]:
        """Download the files, and return their receipts and the first error. A bad file stays on the worker.

        `called_at_ns` is when the call that wrote the files was made, if that is known.
        """
        taken, first_error, bytes_left = [], None, limits.COPIED_BYTES
        for entry in sorted(files, key=_bytes_to_take):
            bytes_left -= _bytes_to_take(entry)
            if bytes_left < 0:
                self._tell_once(
                    (job, entry.name),
                    f"{os.fsdecode(entry.name)} ({format_size(entry.stamp[0])}) waits on {worker.hostname}, since "
                    f"{title} wrote more than {format_size(limits.COPIED_BYTES)} at once. "
                    f"`xparl fetch {job}` brings it",
                )
                continue
            try:
                taken.append(self._take_one(job, title, worker, entry, called_at_ns))
            except OSError as error:
                first_error = first_error or error
            except TransportError:
                self._drop_session(worker)
                raise
            except Refusal as refusal:
                # "not_found" means that the actor has removed, renamed or shortened the file since, which is no error.
                if refusal.code != "not_found":
                    first_error = first_error or OSError(f"{os.fsdecode(entry.name)} could not be fetched: {refusal}")
        return taken, first_error

    def _take_one(self, job: str, title: str, worker: WorkerSpec, entry: m.FileEntry, called_at_ns: int) -> Taken:
        path = project.mapping.local(os.fsdecode(entry.name))
        if stat.S_ISDIR(entry.mode):
            os.makedirs(path, exist_ok=True)
            return Receipt(entry.name, entry.stamp, synced=True), None
        os.makedirs(os.path.dirname(path), exist_ok=True)
        path = path if entry.link else os.path.realpath(path)
        if entry.receipt and entry.receipt.appending:
            return self._append(job, worker, entry, path)
        with PartialFile(os.path.dirname(path)) as partial:
            if entry.link:
                partial.become_symlink(entry.link.rpartition(f"/{job}/mirror".encode())[2])
            else:
                partial.file.writelines(self._chunks(job, worker, entry, 0))
                # The time is kept because a program may look for its newest checkpoint.
                partial.set_status(_mode_for(path, entry.mode), entry.stamp[1])
            return self._put(job, title, entry, partial, path, called_at_ns)

    def _put(self, job: str, title: str, entry: m.FileEntry, new: PartialFile, path: str, called_at_ns: int) -> Taken:
        """Put the new file in place. If it and the present one were written independently, both are kept."""
        base, present = entry.receipt.home if entry.receipt else None, _stamp_at(path)
        writer, written = self._written.get(path, ("", None))
        is_unchanged = present is None or present == base or not present[0] or (writer, written) == (job, present)
        is_link = bool(entry.link) and os.path.islink(path)
        if not (is_unchanged or is_link or (os.path.isfile(path) and filecmp.cmp(new.path, path, shallow=False))):
            if written != present and not (present and present[1] < called_at_ns and not os.path.isdir(path)):
                aside = _aside(path, job)
                new.commit(aside)
                text = f"{path} was changed by someone else while {title} wrote it too; the actor's version is {aside}"
                self._tell_once(aside, text)
                return Receipt(entry.name, entry.stamp, base, synced=True), present
            # The present file predates this call, or is another actor's. As in a local run, the later gets the name.
            aside = _aside(path, writer if written == present else f"before-{job}")
            os.replace(path, aside)
            self._tell_once(aside, f"{title} wrote over {path} without having read it; the earlier version is {aside}")
        new.commit(path)
        present = _stamp_at(path)
        self._written[path] = job, present
        return Receipt(entry.name, entry.stamp, present, synced=True), present

    def _append(self, job: str, worker: WorkerSpec, entry: m.FileEntry, path: str) -> Taken:
        """Append only the new bytes, so that the file holds what every process appended, as in a local run."""
        assert entry.receipt
        last, end = self._appended.get((job, path), (None, 0))
        start = entry.receipt.stamp[0] if entry.receipt.stamp else 0
        if end and last == entry.receipt.stamp:  # the actor died before it could note what was downloaded
            start = end
        is_alone = _stamp_at(path) == entry.receipt.home
        with open(path, "ab", buffering=0) as file:
            for chunk in self._chunks(job, worker, entry, start):
                while chunk:
                    count = file.write(chunk)
                    start += count
                    chunk, self._appended[job, path] = chunk[count:], (entry.receipt.stamp, start)
        present = _stamp_at(path) if is_alone else None
        self._written[path] = job, present
        return Receipt(entry.name, entry.stamp, present or entry.receipt.home, synced=True, appending=True), present

    def _chunks(self, job: str, worker: WorkerSpec, entry: m.FileEntry, offset: int) -> Iterator[bytes]:
        while offset < entry.stamp[0]:
            data = self._session(worker).ask(m.ReadFile(job, entry.name, offset), m.FileChunk).data
            if not data:
                raise Refusal("not_found", f"{os.fsdecode(entry.name)} has been cut short")
            yield data[: entry.stamp[0] - offset]
            offset += len(data)

    def _session(self, worker: WorkerSpec) -> Session:
        if worker.id not in self._sessions:
            access = self._access
            self._sessions[worker.id] = Session.with_worker(
                worker, access.address, access.call_secret, 60, self._routing
            )
        return self._sessions[worker.id]

    def _drop_session(self, worker: WorkerSpec) -> None:
        if session := self._sessions.pop(worker.id, None):
            session.close()

    def _tell_once(self, subject: object, text: str) -> None:
        if subject not in self._told:
            self._told.add(subject)
            notice(text)

    def close(self) -> None:
        while self._sessions:
            self._sessions.popitem()[1].close()


def _bytes_to_take(entry: m.FileEntry) -> int:
    receipt = entry.receipt
    return entry.stamp[0] - (receipt.stamp[0] if receipt and receipt.appending and receipt.stamp else 0)


def _stamp_at(path: str) -> Stamp | None:
    try:
        return stamp_of(os.lstat(path))
    except FileNotFoundError:
        return None


def _mode_for(path: str, mode: int) -> int:
    """A file that is written again keeps its permissions, as it would in a local run."""
    if not os.path.isfile(path):
        return mode & 0o777
    return stat.S_IMODE(os.stat(path).st_mode) | mode & 0o111


def _aside(path: str, job: str) -> str:
    stem, suffix = os.path.splitext(path)
    return f"{stem}.{job}{suffix}"
