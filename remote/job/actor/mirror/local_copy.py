"""A far actor's copy of its client's folders, and how the client's entries are applied to it.

The copy lies at `ID/mirror/` and has the client's absolute paths below that. The project's small files are there from
the start. Any other file or folder is a *placeholder*: a socket file, which no program can mistake for an empty file.
A *receipt* on disk records which version of a file the client has, for whoever collects the files if the actor dies.
"""

from __future__ import annotations

import contextlib
import os
import stat
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from remote.files import bundle, receipts
from remote.files.receipts import stamp_of
from remote.job.actor.mirror.mirror_paths import MirrorPaths
from remote.job.actor.questions import Absent, Questions
from remote.job_protocol import messages as job_messages
from remote.protocol import limits
from remote.protocol.messages import Receipt, Stamp
from remote.resources import format_size
from remote.shipping import project
from remote.shipping.environment.context import Context
from remote.shipping.files import tree
from remote.shipping.files.tree import FILE, FOLDER, GONE, UNLISTED, TreeEntry
from remote.system.atomic import PartialFile
from remote.system.folder_watch import FolderWatch

_READ_TRIES = 5


@dataclass
class Known:
    """What the client has at a path, and what the mirror has of it."""

    entry: TreeEntry
    base: Stamp | None
    """The client's version that the actor started with, read or wrote. Only that version may be overwritten."""
    copy: Stamp | None = None
    """The mirror's file when it was last copied, in either direction. None for a placeholder."""


class Mirror:
    def __init__(self, spawn: job_messages.Spawn, context: Context, roots: list[str], questions: Questions) -> None:
        self.job_folder = Path(os.fsdecode(spawn.claim)).parent
        self.top = os.path.realpath(self.job_folder / "mirror")
        self._scratch = os.path.join(self.top, "__pycache__")
        """The folder for partial files. Under this name, whatever a crash leaves there is cleared away."""
        self.questions, self.watch, self.lock = questions, FolderWatch(), threading.RLock()
        self.known: dict[str, Known] = {}
        self.appending: set[str] = set()
        """Files to which the actor has only appended since they were last copied."""
        self.postponed: dict[str, TreeEntry] = {}
        """The client's newer entries for files that the actor has changed too, or is appending to."""
        self._context, self.roots, self._bundle = context, roots, Path(os.fsdecode(spawn.named_files))
        self._packed = bundle.places(self._bundle) if spawn.named_files else {}
        self.unwatched: dict[str, Stamp | None] = {}
        """The folders that the client does not watch, each with its stamp when it was listed, if it was."""
        self.generation, self.fresh_until = 0, 0.0
        self._receipts: list[Receipt] = []
        self._thread = threading.local()
        self.paths = MirrorPaths(self.top, context, roots)
        self.has_links = False
        self.unconfirmed: set[str] = set()
        """Files that the client has just taken. It may remove one before its watch has ever seen it."""
        self.written_here: set[str] = set()
        """The worker's own paths that the actor has written to."""

    @property
    def is_busy(self) -> bool:
        """Whether this thread is in the mirror's own code, whose paths need no preparing."""
        return getattr(self._thread, "busy", False)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with self.lock:
            was_busy, self._thread.busy = self.is_busy, True
            try:
                yield
            finally:
                try:
                    noted, self._receipts = self._receipts, []
                    receipts.add(self.job_folder, noted)
                finally:
                    self._thread.busy = was_busy

    def fill(self, generation: int, entries: Iterable[TreeEntry]) -> None:
        """Build the mirror. Files that an earlier attempt wrote and did not send stay, as the actor's own work."""
        with self.working():
            os.makedirs(self._scratch, exist_ok=True)
            (self.job_folder / "cwd").write_bytes(os.fsencode(self._context.cwd))
            for name, receipt in receipts.read(self.job_folder).items():
                path = os.fsdecode(name)
                if (status := self.status(path)) and stat.S_ISREG(status.st_mode):
                    entry = TreeEntry(path, FILE, receipt.home or (0, 0))
                    self.known[path] = Known(entry, receipt.home, receipt.stamp if receipt.synced else None)
                    if receipt.appending:
                        self.appending.add(path)
            for root in self.roots:
                self.make_folder(root)
            for entry in entries:
                self.apply(entry, at_start=True)
            self.generation = generation

    def expire(self) -> None:
        """Compare with the client's folders at the next access, since a new call must see what its caller wrote."""
        self.fresh_until = 0.0

    def apply(self, entry: TreeEntry, at_start: bool = False) -> None:
        """Bring one path in line with the client's entry, unless that would overwrite the actor's own work."""
        path, known = entry.path, self.known.get(entry.path)
        if entry.kind in (FOLDER, UNLISTED):
            self._apply_folder(entry, known)
        elif entry.kind == GONE and not known:
            return
        elif known and known.entry.kind != FILE:
            if self._remove_folder(path):
                self.apply(entry)
        elif known and entry.kind == FILE and entry.stamp == known.entry.stamp and not self._differs(entry):
            known.entry = entry._replace(content=None)
        elif self.is_modified(path) or (path in self.appending and not at_start):
            self.postponed[path] = entry
        elif entry.kind == GONE:
            Path(self.top + path).unlink(missing_ok=True)
            del self.known[path]
        else:
            is_original = at_start or entry.stamp[1] <= self._context.made_at_ns
            base = known.base if known and not at_start else entry.stamp if is_original else None
            self._place(entry, self.known.setdefault(path, Known(entry, base)), base)

    def _differs(self, entry: TreeEntry) -> bool:
        """Compare contents, since two writes in one tick of the clock leave the same stamp."""
        path = entry.path
        if entry.content is None or entry.delivery == tree.LINK:
            return False
        if self.is_modified(path) or self.is_placeholder(path) or not self.status(path):
            return False
        return Path(self.top + path).read_bytes() != entry.content

    def _apply_folder(self, entry: TreeEntry, known: Known | None) -> None:
        path, status = entry.path, self.status(entry.path)
        if known and known.entry.kind != FILE and status is None:  # The actor has removed the folder.
            return
        if status and not stat.S_ISDIR(status.st_mode) and not self.is_placeholder(path):
            if self.is_modified(path):
                return
            os.unlink(self.top + path)
            status = None
        if entry.kind == FOLDER or (status and stat.S_ISDIR(status.st_mode)):
            self.make_folder(path)
            if entry.kind == FOLDER:
                self.unwatched.pop(path, None)
            else:
                self.unwatched.setdefault(path, None)
        elif status is None and self.make_folder(os.path.dirname(path)):
            os.mknod(self.top + path, stat.S_IFSOCK | 0o600)
        self.known[path] = Known(entry, None)

    def make_folder(self, path: str) -> bool:
        """Make the path a real folder. Return False if the actor has put a file in its place."""
        status = self.status(path)
        if status and not stat.S_ISSOCK(status.st_mode):
            if path not in self.known and stat.S_ISDIR(status.st_mode):
                self._adopt_folder(path)
            return stat.S_ISDIR(status.st_mode)
        if not self.make_folder(os.path.dirname(path)):
            return False
        if status:
            os.unlink(self.top + path)
        os.mkdir(self.top + path)
        self._adopt_folder(path)
        return True

    def _adopt_folder(self, path: str) -> None:
        if path != os.sep:
            self.make_folder(os.path.dirname(path))
        self.known[path] = Known(TreeEntry(path, UNLISTED), None)
        self.unwatched[path] = None
        self.watch.add((self.top + path).rstrip(os.sep))
        self._receipts.append(Receipt(os.fsencode(path), None, synced=True))

    def _remove_folder(self, path: str) -> bool:
        """Remove a folder that the client no longer has. Return False if it holds some of the actor's work."""
        if self.is_placeholder(path):
            os.unlink(self.top + path)
        elif self.status(path):
            for name in os.listdir(self.top + path):
                self.apply(TreeEntry(os.path.join(path, name), GONE))
            if os.listdir(self.top + path) or project.is_inside(self._context.cwd, path):
                return False
            os.rmdir(self.top + path)
        self.unwatched.pop(path, None)
        del self.known[path]
        return True

    def _place(self, entry: TreeEntry, known: Known, base: Stamp | None) -> None:
        path = entry.path
        known.entry, known.base, known.copy = entry._replace(content=None), base, None
        if not self.make_folder(os.path.dirname(path)):
            return
        if entry.delivery >= tree.NAMED:
            self.paths.claim(path)
        if entry.delivery == tree.LINK:
            self._link(known, os.fsdecode(entry.content or b""))
        elif entry.content is not None:
            self._store(known, [entry.content])
        elif entry.delivery == tree.PACKED and os.fsencode(path[1:]) in self._packed:
            self._store(known, self._unpacked(*self._packed[os.fsencode(path[1:])]))
        else:
            Path(self.top + path).unlink(missing_ok=True)
            os.mknod(self.top + path, stat.S_IFSOCK | 0o600)
            self.note(path, known)
            if entry.delivery >= tree.NAMED:
                with contextlib.suppress(OSError, RuntimeError):  # Reading the file tries again, and explains an error.
                    self.fetch(path, known)

    def _link(self, known: Known, target: str) -> None:
        local, self.has_links = self.top + known.entry.path, True
        Path(local).unlink(missing_ok=True)
        os.symlink(self.top + target if os.path.isabs(target) else target, local)
        known.copy = stamp_of(os.lstat(local))
        self.note(known.entry.path, known)

    def _unpacked(self, offset: int, size: int) -> Iterator[bytes]:
        with open(self._bundle, "rb") as archive:
            for start in range(offset, offset + size, limits.CHUNK_BYTES):
                yield os.pread(archive.fileno(), min(limits.CHUNK_BYTES, offset + size - start), start)

    def fetch(self, path: str, known: Known) -> None:
        if known.entry.stamp[0] > limits.COPIED_BYTES:
            raise self.fetch_error(path, f"is over the {format_size(limits.COPIED_BYTES)} that an actor fetches")
        for _ in range(_READ_TRIES):
            with contextlib.suppress(InterruptedError):
                return self._store(known, self._download(path, known))
        raise self.fetch_error(path, "keeps changing while it is fetched")

    def _download(self, path: str, known: Known) -> Iterator[bytes]:
        offset = 0
        while not offset or offset < known.entry.stamp[0]:
            try:
                piece = self.questions.ask("read", self.roots, path, offset)
            except Absent:
                raise self.fetch_error(path, "stayed with the program that made this actor, which has gone") from None
            if piece is None:
                raise self.fetch_error(path, "is hidden, and so stayed on the client's machine")
            if offset and piece[0] != known.entry.stamp:
                raise InterruptedError
            known.entry = known.entry._replace(stamp=piece[0])
            yield piece[1]
            if not piece[1]:
                return
            offset += len(piece[1])

    def _store(self, known: Known, pieces: Iterable[bytes]) -> None:
        with PartialFile(self._scratch) as partial:
            partial.file.writelines(pieces)
            partial.set_status(known.entry.mode | stat.S_IRUSR, known.entry.stamp[1])
            known.copy = stamp_of(os.stat(partial.path))
            partial.commit(self.top + known.entry.path)
        self.note(known.entry.path, known)

    def status(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(self.top + path)
        except OSError:
            return None

    def is_placeholder(self, path: str) -> bool:
        status = self.status(path)
        return status is not None and stat.S_ISSOCK(status.st_mode) and path in self.known

    def is_modified(self, path: str) -> bool:
        status, known = self.status(path), self.known.get(path)
        return bool(status and not self.is_placeholder(path) and (not known or known.copy != stamp_of(status)))

    def receipt_for(self, path: str, known: Known | None) -> Receipt:
        copy, base = (known.copy, known.base) if known else (None, None)
        return Receipt(os.fsencode(path), copy, base, synced=copy is not None, appending=path in self.appending)

    def note(self, path: str, known: Known | None) -> None:
        """Write a receipt for the path, at the end of the enclosing `working` block."""
        self._receipts.append(self.receipt_for(path, known))

    def fetch_error(self, path: str, why: str) -> RuntimeError:
        """Return a RuntimeError, since a program may well take an `OSError` to mean that there is no such file."""
        name = os.path.relpath(path, self._context.cwd)
        return RuntimeError(
            f"{name} {why}. This actor's worker does not share the client's folder, so name it in "
            f"remote.connect(distributed_files=[{name!r}]), or keep it where the worker can read it"
        )
