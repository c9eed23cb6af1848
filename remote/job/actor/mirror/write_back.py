"""Having the client take the files that a call has written in the mirror, before the call's result is sent."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator

from remote.files.receipts import stamp_of
from remote.job.actor.caller import Caller
from remote.job.actor.mirror.local_copy import Known, Mirror
from remote.job.actor.questions import Absent
from remote.protocol.messages import FileEntry
from remote.shipping.files.tree import FILE, FOLDER, GONE, TreeEntry
from remote.system import host


class WriteBack:
    def __init__(self, mirror: Mirror, job: str) -> None:
        self.mirror, self._job, self._pid = mirror, job, os.getpid()
        self._warned: set[str] = set()
        """The callers and the folders that the user has already been warned about."""
        with mirror.working():
            mirror.watch.changes()
            self._waiting = dict.fromkeys(self._beneath(os.sep), False)
            """The paths that may have changed, each with whether it is known to have been written."""
        self._is_due = True

    def deliver(self, caller: Caller | None) -> None:
        """Send what has changed. Raises `OSError` if the client could not write a file."""
        mirror = self.mirror
        if os.getpid() != self._pid:
            return
        with mirror.lock:
            touched = mirror.watch.changes()
            if touched == {} and not (self._is_due or mirror.written_here):
                return
            with mirror.working():
                self._note(touched)
                self._warn_of_files_outside(caller)
                self._send(caller)

    def _note(self, touched: dict[str, bool] | None) -> None:
        mirror = self.mirror
        if touched is None:
            touched = {mirror.top + path: False for path in self._beneath(os.sep)}
        for local, written in touched.items():
            path = mirror.paths.home(local)
            if os.path.basename(path) == "__pycache__":
                continue
            self._waiting[path] = written or self._waiting.get(path, False)
            if (status := mirror.status(path)) and stat.S_ISDIR(status.st_mode):
                self._waiting = dict.fromkeys(self._beneath(path), False) | self._waiting

    def _beneath(self, folder: str) -> Iterator[str]:
        local = (self.mirror.top + folder).rstrip(os.sep)
        self.mirror.watch.add(local)
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(local)):
                path = os.path.join(folder, entry.name)
                if entry.is_dir(follow_symlinks=False) and entry.name != "__pycache__":
                    yield path
                    yield from self._beneath(path)
                elif entry.is_symlink() or entry.is_file():
                    yield path

    def _send(self, caller: Caller | None) -> None:
        mirror = self.mirror
        files = list(filter(None, (self._change_at(path, written) for path, written in self._waiting.items())))
        still_open = {mirror.paths.home(path) for path in _open_for_writing()} if files or mirror.appending else set()
        # A file that is still open waits, unless it is only being appended to.
        files = [f for f in files if f.receipt and (f.receipt.appending or os.fsdecode(f.name) not in still_open)]
        self._is_due = True  # If the client cannot take the files now, the next call tries again.
        try:
            taken, error = mirror.questions.ask("take", files) if files else ([], None)
        except Absent:
            self._warn_that_creator_left(caller)
            return
        self._is_due = False
        self._waiting = {path: written for path, written in self._waiting.items() if path in still_open}
        for receipt, home in taken:
            path = os.fsdecode(receipt.name)
            status = mirror.status(path)
            is_folder = status is not None and stat.S_ISDIR(status.st_mode)
            at_home = TreeEntry(path, FOLDER) if is_folder else TreeEntry(path, FILE, home or (-1, 0), 0o644)
            known = mirror.known[path] = Known(at_home, receipt.home, receipt.stamp)
            mirror.unconfirmed.add(path)
            mirror.has_links |= status is not None and stat.S_ISLNK(status.st_mode)
            if home:
                mirror.postponed.pop(path, None)
            if path not in still_open:
                mirror.appending.discard(path)
            mirror.note(path, known)
        for path in mirror.appending - still_open - {os.fsdecode(entry.name) for entry in files}:
            if not self._change_at(path, False):  # The file was opened and closed, and nothing was added.
                mirror.appending.discard(path)
                mirror.note(path, mirror.known.get(path))
        if error:
            raise error

    def _change_at(self, path: str, written: bool) -> FileEntry | None:
        mirror = self.mirror
        status, known = mirror.status(path), mirror.known.get(path)
        if status is None or stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
            return None
        stamp = stamp_of(status)
        if stat.S_ISDIR(status.st_mode):
            if known and known.entry.kind != FILE:
                return None
        elif known and known.copy == stamp and (not written or path in mirror.appending):
            return None
        elif known and known.copy and stamp[0] < known.copy[0]:  # A file that has shrunk was not only appended to.
            mirror.appending.discard(path)
        link = os.fsencode(os.readlink(mirror.top + path)) if stat.S_ISLNK(status.st_mode) else b""
        return FileEntry(os.fsencode(path), stamp, status.st_mode, link, mirror.receipt_for(path, known))

    def _warn_of_files_outside(self, caller: Caller | None) -> None:
        """Warn of a file outside the project that stays here, though the client has a folder of the same name."""
        mirror = self.mirror
        while mirror.written_here:
            path = mirror.written_here.pop()
            if (folder := os.path.dirname(path)) in self._warned or not os.path.isfile(path):
                continue
            self._warned.add(folder)
            with contextlib.suppress(Absent):
                is_there = mirror.questions.ask("look_up", path).stamp[0:1] == (os.path.getsize(path),)
                is_ours = folder in (tempfile.gettempdir(), "/tmp") or f"{os.sep}." in path
                if not (is_there or is_ours) and mirror.questions.ask("look_up", folder).kind != GONE:
                    mirror.questions.say(
                        f"wrote {path} on the disk of {host.hostname()}, where it stays. Your machine has another "
                        "folder of that name. Use a path inside the project for files that should come home",
                        to=caller,
                    )

    def _warn_that_creator_left(self, caller: Caller | None) -> None:
        if caller and caller.name not in self._warned:
            self._warned.add(caller.name)
            self.mirror.questions.say(
                f"has written files that wait on {host.hostname()}, since the program that made it has gone. "
                f"`xparl fetch {self._job}` brings them",
                to=caller,
            )


def _open_for_writing() -> Iterator[str]:
    """Yield the paths of this process's writable files. A link in /proc has its descriptor's mode as permissions."""
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            link = f"/proc/self/fd/{number}"
            if os.lstat(link).st_mode & stat.S_IWUSR:
                yield os.readlink(link)
