"""Counts the ended jobs whose files nobody has fetched, and expires old job folders, away from the event loop.

A folder is walked only when it has changed. The workers of one machine share their folders, so each appends the ids of
the jobs whose count it has changed to a change file. The others check that file's length once a second.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Container
from typing import NamedTuple

from remote.files import job_outputs, receipts
from remote.protocol.messages import JobFolder
from remote.resources import MIB
from remote.worker.disk.job_folders import JobFolders

_CHANGE_FILE_BYTES = MIB
"""Beyond this size the change file is started anew, which makes its readers check every folder."""

_Version = tuple[int, int]
"""A folder's modification time and the length of its receipts, by which a change to it is noticed."""


class _Count(NamedTuple):
    version: _Version
    folder: JobFolder


class UnfetchedCounter:
    """Safe from any thread. `on_change` is called on the thread that changes `totals`."""

    def __init__(self, folders: JobFolders, running: Container[str], on_change: Callable[[], object]) -> None:
        self._folders, self._running, self._on_change = folders, running, on_change
        self._change_file = folders.root.with_name(f"{folders.root.name}.changed")
        self._seen_end = self._change_file_end()
        self._counts: dict[str, _Count] = {}
        self._expired: dict[str, _Version] = {}
        """The folders in which only unfetched files are left, so that a sweep need not walk them again."""
        self._counting, self._sweeping = threading.Lock(), threading.Lock()
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._stopped = False
        self.totals = 0, 0
        """How many jobs have unfetched files, and the bytes in those files."""

    def start(self) -> None:
        self._tasks.put(self.count_all)
        threading.Thread(target=self._run, name="xparl-unfetched", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self._tasks.put(None)

    def _run(self) -> None:
        for task in iter(self._tasks.get, None):
            if self._stopped:
                return
            with contextlib.suppress(OSError):  # The next sweep counts the folder.
                task()

    def on_report(self, job: str, has_ended: bool) -> None:
        """Queue a recount for a job whose attempt has begun or ended."""
        if job in self._counts or (has_ended and os.path.isdir(self._folders.root / job)):
            self._tasks.put(lambda: self.recount(job))

    def recount(self, job: str) -> None:
        """Tidy and count a job's folder after an attempt, a fetch or a discard, and tell the other workers."""
        if job not in self._running:
            self._folders.tidy(job)
        elif job not in self._counts:
            return
        before, after = self._counts.get(job), self.count(job, force=True)
        if (before and before.folder.files) or (after and after.files):
            self._tell_others(job)

    def count(self, job: str, force: bool = False) -> JobFolder | None:
        """Return the job's count, or None if it runs or has no folder. `force` walks even an unchanged folder."""
        with self._counting:
            old = self._counts.get(job)
            try:
                version = self._version(job)
                if job in self._running:
                    new = None
                elif old and old.version == version and not force:
                    new = old
                else:
                    new = None if self._folders.is_in_use(job) else _Count(version, self._walk(job))
            except (FileNotFoundError, NotADirectoryError):
                new = None
            if new is not old:
                self._replace(job, old, new)
            return new.folder if new else None

    def _walk(self, job: str) -> JobFolder:
        files = job_outputs.unfetched(self._folders.root / job)
        return JobFolder(job, self._folders.user_of(job) or "", len(files), job_outputs.size_of(files))

    def _replace(self, job: str, old: _Count | None, new: _Count | None) -> None:
        jobs, size = self.totals
        if old:
            del self._counts[job]
            jobs, size = jobs - bool(old.folder.files), size - old.folder.size
        if new:
            self._counts[job] = new
            jobs, size = jobs + bool(new.folder.files), size + new.folder.size
        if (jobs, size) != self.totals:
            self.totals = jobs, size
            if not self._stopped:
                self._on_change()

    def _version(self, job: str) -> _Version:
        folder = os.path.join(self._folders.root, job)
        changed = os.stat(folder).st_mtime_ns
        try:
            return changed, os.stat(os.path.join(folder, receipts.FILE)).st_size
        except FileNotFoundError:
            return changed, 0

    def count_all(self, prefix: str = "", force_s: float = 0.0) -> list[JobFolder]:
        """Count all folders. For up to `force_s`, those with unfetched files are walked even if they seem unchanged."""
        found, deadline = [], time.monotonic() + force_s
        for job in sorted({*os.listdir(self._folders.root), *list(self._counts)}):
            old = self._counts.get(job)
            force = bool(old and old.folder.files) and time.monotonic() < deadline
            with contextlib.suppress(OSError):
                folder = self.count(job, force) if job.startswith(prefix) else None
                if folder:
                    found.append(folder)
        return found

    def sweep(self, keep_s: float) -> None:
        """Touch the running jobs' folders, and expire those of the jobs that ended more than `keep_s` ago."""
        jobs = os.listdir(self._folders.root)
        for job in jobs:
            with contextlib.suppress(OSError):
                if job in self._running:
                    os.utime(self._folders.root / job)
        if not self._sweeping.acquire(blocking=False):  # The last sweep is still busy with a big folder.
            return
        try:
            self._expired = {job: self._expired[job] for job in jobs if job in self._expired}
            for job in jobs:
                with contextlib.suppress(OSError):
                    if job not in self._running and not self._stopped and self._folders.has_expired(job, keep_s):
                        self._expire(job)
            self.count_all()
        finally:
            self._sweeping.release()

    def _expire(self, job: str) -> None:
        version = self._version(job)
        if self._expired.get(job) != version:
            self._folders.expire(job)
            self._expired[job] = version

    # The change file, which is shared with the other workers of this machine

    def _change_file_end(self) -> tuple[int, int]:
        try:
            status = self._change_file.stat()
        except OSError:
            return 0, 0
        return status.st_ino, status.st_size

    def _tell_others(self, job: str) -> None:
        with contextlib.suppress(OSError):  # On a full disk, the others learn of the change at their next sweep.
            if self._change_file_end()[1] > _CHANGE_FILE_BYTES:
                self._change_file.unlink()
            with self._change_file.open("a") as file:
                file.write(f"{job}\n")

    def check_change_file_soon(self) -> None:
        self._tasks.put(self.check_change_file)

    def check_change_file(self) -> None:
        """Queue a recount of what the other workers have changed. Only one thread may call this."""
        (inode, start), self._seen_end = self._seen_end, self._change_file_end()
        if start and (self._seen_end[0] != inode or self._seen_end[1] < start):
            self._tasks.put(self.count_all)
        elif self._seen_end[1] > start:
            self._tasks.put(lambda: self._recount_changed(start))

    def _recount_changed(self, start: int) -> None:
        with self._change_file.open("rb") as file:
            file.seek(start)
            jobs = set(file.read().split())
        for job in jobs:
            self.count(os.fsdecode(job))
