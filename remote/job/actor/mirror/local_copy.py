"""A far actor's copy of its client's folders.

It lies at `ID/mirror/` and has the client's absolute paths below that. Small files of the project are there from the
start. Any other file or folder is a *placeholder*: a socket file, which no program can mistake for an empty file.
`file_hooks.py` calls `prepare` before Python touches a path, and that fetches what is needed.

The copy is checked against the client's folder when a call first touches it, and each second from then on. A call that
touches no file asks nothing.
"""

from __future__ import annotations

import contextlib
import os
import stat
import threading
import time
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

LOOK, READ, REWRITE, APPEND, UPDATE, LIST, TREE = range(7)
"""What is about to be done with a path. UPDATE reads and writes. TREE needs all that is beneath it, as a move does."""

_FRESH_S = 1.0
_SHOWN_ENTRIES = 20_000
"""A folder with more gets its placeholders only if it is listed."""
_READ_TRIES = 5
_MOST_LINKS = 8


@dataclass
class Known:
    """What the client has at a path, and what we have of it."""

    entry: TreeEntry
    base: Stamp | None
    """The client's version that the actor started with, read or wrote. Only that one may be overwritten at home."""
    copy: Stamp | None = None
    """Our file when it was last copied, either way. None for a placeholder."""


class Mirror:
    def __init__(self, spawn: job_messages.Spawn, told: Context, roots: list[str], questions: Questions) -> None:
        self.job_folder = Path(os.fsdecode(spawn.claim)).parent
        self.top = os.path.realpath(self.job_folder / "mirror")
        self.questions, self.watch, self.lock = questions, FolderWatch(), threading.RLock()
        self.known: dict[str, Known] = {}
        self.appending: set[str] = set()
        """Files to which the actor has only appended since they were last copied."""
        self.postponed: dict[str, TreeEntry] = {}
        """News of files that the actor has changed too, or is appending to."""
        self._told, self._roots, self._bundle = told, roots, Path(os.fsdecode(spawn.named_files))
        self._packed = bundle.places(self._bundle) if spawn.named_files else {}
        self._partial: dict[str, Stamp | None] = {}
        """The folders that the client does not watch for us, with their stamps when they were listed."""
        self._checked: set[tuple[str, bool]] = set()
        self._generation, self._fresh_until = 0, 0.0
        self._receipts: list[Receipt] = []
        self._thread = threading.local()
        self.paths = MirrorPaths(self.top, told, roots)
        self.has_links = False
        self.unconfirmed: set[str] = set()
        """Files that have just gone home. The client may remove one before its watch has ever seen it."""
        self.written_here: set[str] = set()
        """Paths of the worker's own that the actor has written to."""

    @property
    def is_busy(self) -> bool:
        """This thread is in the mirror's own code, whose paths need no preparing."""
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

    # The start

    def fill(self, generation: int, entries: Iterable[TreeEntry]) -> None:
        """What an earlier attempt left and did not send home stays, as the actor's own work."""
        with self.working():
            os.makedirs(self._scratch, exist_ok=True)
            (self.job_folder / "cwd").write_bytes(os.fsencode(self._told.cwd))
            for name, receipt in receipts.read(self.job_folder).items():
                path = os.fsdecode(name)
                if (status := self.status(path)) and stat.S_ISREG(status.st_mode):
                    entry = TreeEntry(path, FILE, receipt.home or (0, 0))
                    self.known[path] = Known(entry, receipt.home, receipt.stamp if receipt.synced else None)
                    self.appending.update([path] if receipt.appending else ())
            for root in self._roots:
                self._make_folder(root)
            for entry in entries:
                self._apply(entry, at_start=True)
            self._generation = generation

    @property
    def _scratch(self) -> str:
        """Under this name, whatever a crash leaves there is cleared away."""
        return os.path.join(self.top, "__pycache__")

    # Before a path is used

    def expire(self) -> None:
        """A call begins, and must see what its caller has written."""
        self._fresh_until = 0.0

    def resolve(self, absolute: str, intent: int) -> tuple[str | None, TreeEntry | None]:
        """Prepare a path as the actor gave it. Gives the client's name for it, or None if it is the worker's own."""
        with self.working():
            path = self.paths.client_path(absolute, self._client_has)
            if path is None:
                if intent in (REWRITE, APPEND):
                    self.written_here.add(absolute)
                return None, None
            entry = self._prepare(path, intent)
            for _ in range(_MOST_LINKS if self.has_links else 0):
                target = os.path.realpath(self.top + path)
                if (home_target := self.paths.home(target)) in (path, target):
                    break
                entry = self._prepare(home_target, intent)
                if os.path.realpath(self.top + path) == target:
                    break
            return path, entry

    def _client_has(self, path: str) -> bool:
        self._refresh()
        if (path, False) in self._checked:
            return path in self.known
        try:
            entry = self.questions.ask("look_up", path)
        except Absent:
            return False
        if entry.kind == GONE:
            self._checked.add((path, False))
        return bool(entry.kind != GONE)

    def _prepare(self, path: str, intent: int) -> TreeEntry | None:
        """Gives the client's entry if a placeholder is left. Raises `RuntimeError` if a file cannot be fetched."""
        self._refresh()
        self._reach(path)
        if path in self.postponed:
            self._apply(self.postponed.pop(path))
        known = self.known.get(path)
        if known and known.entry.kind != FILE:
            self._prepare_folder(path, intent)
        elif known and intent != LOOK and intent != LIST:
            self._prepare_file(path, known, intent)
        if intent == APPEND:
            self._note_appending(path, known)
        elif intent in (REWRITE, UPDATE) and path in self.appending:
            self.appending.remove(path)
            self.note(path, known)
        return known.entry if known and self.is_placeholder(path) else None

    def _refresh(self) -> None:
        if time.monotonic() >= self._fresh_until:
            self._checked.clear()
            self._fresh_until = time.monotonic() + _FRESH_S
            with contextlib.suppress(Absent):
                self._generation, entries = self.questions.ask(
                    "changes", self._roots, self._generation, [*self.unconfirmed]
                )
                self.unconfirmed.clear()
                for entry in entries:
                    self._apply(entry)
            if self._fresh_until:  # a slow answer must not be followed by another question at once
                self._fresh_until = time.monotonic() + _FRESH_S

    def _reach(self, path: str) -> None:
        """Learn what is at each step of the way, where the client's watch does not tell."""
        folder = os.sep
        for name in filter(None, path.split(os.sep)):
            child = os.path.join(folder, name)
            known = self.known.get(child)
            is_folder = known is not None and known.entry.kind != FILE
            if folder in self._partial and not is_folder and (child, False) not in self._checked:
                self._checked.add((child, False))
                try:
                    self._apply(self.questions.ask("look_up", child))
                except Absent:
                    if not known and self._is_unknown(child):
                        raise self._stayed_home(child, "lies in a folder that was not sent to this worker") from None
                known = self.known.get(child)
            if known and known.entry.kind != FILE and self.is_placeholder(child):
                self._list(child, _SHOWN_ENTRIES)
            folder = child

    def _is_unknown(self, path: str) -> bool:
        in_project = any(project.is_inside(path, root) for root in self._roots)
        return in_project and self._partial[os.path.dirname(path)] is None and self.status(path) is None

    def _list(self, folder: str, most: int) -> bool:
        """Make it a real folder, with a placeholder for all that is in it. False if that is not known."""
        try:
            stamp, entries = self.questions.ask("list_folder", folder, most, self._partial.get(folder))
        except Absent:
            stamp, entries = self._partial.get(folder), None
        self._make_folder(folder)
        if entries is not None:
            self._partial[folder] = stamp
            present = {entry.path for entry in entries}
            earlier = (os.path.join(folder, name) for name in os.listdir(self.top + folder))
            for entry in [*entries, *(TreeEntry(path, GONE) for path in earlier if path not in present)]:
                self._apply(entry)
        return stamp is not None and self._partial.get(folder) == stamp

    def _prepare_folder(self, path: str, intent: int) -> None:
        if intent in (LIST, TREE) and path in self._partial and (path, True) not in self._checked and self.status(path):
            if not self._list(path, tree.LISTED_ENTRIES) and any(project.is_inside(path, root) for root in self._roots):
                why = f"cannot be listed: it has over {tree.LISTED_ENTRIES:,} entries, or its client has gone"
                raise self._stayed_home(path, why)
            self._checked.add((path, True))
        if intent == TREE and self.status(path):
            for name in os.listdir(self.top + path):
                self._prepare(os.path.join(path, name), TREE)

    def _prepare_file(self, path: str, known: Known, intent: int) -> None:
        if self.is_placeholder(path):
            if intent == REWRITE:
                os.unlink(self.top + path)
            else:
                self._fetch(path, known)
        if intent != REWRITE and known.copy and known.base != known.entry.stamp and not self._is_modified(path):
            known.base = known.entry.stamp
            self.note(path, known)

    def _note_appending(self, path: str, known: Known | None) -> None:
        if path not in self.appending and not self._is_modified(path):
            if known and self.status(path) is None:  # the actor has removed it, so what follows is a new file
                return
            self.appending.add(path)
            self.note(path, known)

    # The client's news

    def _apply(self, entry: TreeEntry, at_start: bool = False) -> None:
        path, known = entry.path, self.known.get(entry.path)
        if entry.kind in (FOLDER, UNLISTED):
            self._apply_folder(entry, known)
        elif entry.kind == GONE and not known:
            return
        elif known and known.entry.kind != FILE:
            if not self._remove_folder(path):
                return
            self._apply(entry)
        elif known and entry.kind == FILE and entry.stamp == known.entry.stamp and not self._differs(entry):
            known.entry = entry._replace(content=None)
        elif self._is_modified(path) or (path in self.appending and not at_start):
            self.postponed[path] = entry
        elif entry.kind == GONE:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.top + path)
            del self.known[path]
        else:
            is_original = at_start or entry.stamp[1] <= self._told.made_at_ns
            base = known.base if known and not at_start else entry.stamp if is_original else None
            self._place(entry, self.known.setdefault(path, Known(entry, base)), base)

    def _differs(self, entry: TreeEntry) -> bool:
        """Two writes in one tick of the clock leave one stamp."""
        path = entry.path
        if (
            entry.content is None
            or entry.delivery == tree.LINK
            or self._is_modified(path)
            or self.is_placeholder(path)
            or not self.status(path)
        ):
            return False
        return Path(self.top + path).read_bytes() != entry.content

    def _apply_folder(self, entry: TreeEntry, known: Known | None) -> None:
        path, status = entry.path, self.status(entry.path)
        if known and known.entry.kind != FILE and status is None:  # the actor has removed it
            return
        if status and not stat.S_ISDIR(status.st_mode) and not self.is_placeholder(path):
            if self._is_modified(path):
                return
            os.unlink(self.top + path)
            status = None
        if entry.kind == FOLDER or (status and stat.S_ISDIR(status.st_mode)):
            self._make_folder(path)
            if entry.kind == FOLDER:
                self._partial.pop(path, None)
            else:
                self._partial.setdefault(path, None)
        elif status is None and self._make_folder(os.path.dirname(path)):
            os.mknod(self.top + path, stat.S_IFSOCK | 0o600)
        self.known[path] = Known(entry, None)

    def _make_folder(self, path: str) -> bool:
        """False if the actor has put a file in the way."""
        status = self.status(path)
        if status and not stat.S_ISSOCK(status.st_mode):
            if path not in self.known and stat.S_ISDIR(status.st_mode):
                self._adopt_folder(path)
            return stat.S_ISDIR(status.st_mode)
        if not self._make_folder(os.path.dirname(path)):
            return False
        if status:
            os.unlink(self.top + path)
        os.mkdir(self.top + path)
        self._adopt_folder(path)
        return True

    def _adopt_folder(self, path: str) -> None:
        if path != os.sep:
            self._make_folder(os.path.dirname(path))
        self.known[path] = Known(TreeEntry(path, UNLISTED), None)
        self._partial[path] = None
        self.watch.add((self.top + path).rstrip(os.sep))
        self._receipts.append(Receipt(os.fsencode(path), None, synced=True))

    def _remove_folder(self, path: str) -> bool:
        """False if it holds some of the actor's work."""
        if self.is_placeholder(path):
            os.unlink(self.top + path)
        elif self.status(path):
            for name in os.listdir(self.top + path):
                self._apply(TreeEntry(os.path.join(path, name), GONE))
            if os.listdir(self.top + path) or project.is_inside(self._told.cwd, path):
                return False
            os.rmdir(self.top + path)
        self._partial.pop(path, None)
        del self.known[path]
        return True

    def _place(self, entry: TreeEntry, known: Known, base: Stamp | None) -> None:
        path = entry.path
        known.entry, known.base, known.copy = entry._replace(content=None), base, None
        if not self._make_folder(os.path.dirname(path)):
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
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.top + path)
            os.mknod(self.top + path, stat.S_IFSOCK | 0o600)
            self.note(path, known)
            if entry.delivery >= tree.NAMED:
                with contextlib.suppress(OSError, RuntimeError):  # it is tried again, and explained, if it is read
                    self._fetch(path, known)

    def _link(self, known: Known, target: str) -> None:
        local, self.has_links = self.top + known.entry.path, True
        with contextlib.suppress(FileNotFoundError):
            os.unlink(local)
        os.symlink(self.top + target if os.path.isabs(target) else target, local)
        known.copy = stamp_of(os.lstat(local))
        self.note(known.entry.path, known)

    def _unpacked(self, offset: int, size: int) -> Iterator[bytes]:
        with open(self._bundle, "rb") as archive:
            for start in range(offset, offset + size, limits.CHUNK_BYTES):
                yield os.pread(archive.fileno(), min(limits.CHUNK_BYTES, offset + size - start), start)

    def _fetch(self, path: str, known: Known) -> None:
        if known.entry.stamp[0] > limits.COPIED_BYTES:
            raise self._stayed_home(path, f"is over the {format_size(limits.COPIED_BYTES)} that an actor fetches")
        for _ in range(_READ_TRIES):
            with contextlib.suppress(InterruptedError):
                return self._store(known, self._download(path, known))
        raise self._stayed_home(path, "keeps changing while it is fetched")

    def _download(self, path: str, known: Known) -> Iterator[bytes]:
        offset = 0
        while not offset or offset < known.entry.stamp[0]:
            try:
                piece = self.questions.ask("read", self._roots, path, offset)
            except Absent:
                raise self._stayed_home(path, "stayed with the program that made this actor, which has gone") from None
            if piece is None:
                raise self._stayed_home(path, "is hidden, and so stayed on the client's machine")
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

    # What is here

    def status(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(self.top + path)
        except OSError:
            return None

    def is_placeholder(self, path: str) -> bool:
        status = self.status(path)
        return status is not None and stat.S_ISSOCK(status.st_mode) and path in self.known

    def _is_modified(self, path: str) -> bool:
        status, known = self.status(path), self.known.get(path)
        return bool(status and not self.is_placeholder(path) and (not known or known.copy != stamp_of(status)))

    def receipt_for(self, path: str, known: Known | None) -> Receipt:
        copy, base = (known.copy, known.base) if known else (None, None)
        return Receipt(os.fsencode(path), copy, base, synced=copy is not None, appending=path in self.appending)

    def note(self, path: str, known: Known | None) -> None:
        """On disk, for whoever collects the files if this process dies."""
        self._receipts.append(self.receipt_for(path, known))

    def _stayed_home(self, path: str, why: str) -> RuntimeError:
        """Not an `OSError`, which a program may well take to mean that there is no such file."""
        name = os.path.relpath(path, self._told.cwd)
        return RuntimeError(
            f"{name} {why}. This actor's worker does not share the client's folder, so name it in "
            f"remote.connect(distributed_files=[{name!r}]), or keep it where the worker can read it"
        )
