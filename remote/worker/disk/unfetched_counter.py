"""Keeps count of the ended jobs whose files nobody has fetched, away from the worker's loop.

A folder is walked only when it has changed. The workers of one machine share their folders, so each appends the ids
whose count it has changed to a file, and the others look at that file's length once a second.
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

_NEWS_BYTES = MIB
"""Past this the file is begun anew, and its readers look at every folder."""

_Version = tuple[int, int]
"""The folder's time, and the length of its receipts."""


class _Count(NamedTuple):
    version: _Version
    folder: JobFolder


class UnfetchedCounter:
    """Safe from any thread. `on_change` says that `totals` has changed, on whichever thread found it out."""

    def __init__(self, folders: JobFolders, running: Container[str], on_change: Callable[[], object]) -> None:
        self._folders, self._running, self._on_change = folders, running, on_change
        self._news = folders.root.with_name(f"{folders.root.name}.changed")
        self._heard = self._news_end()
        self._counts: dict[str, _Count] = {}
        self._expired: dict[str, _Version] = {}
        """Folders in which only unfetched files are left, so that a sweep need not walk them again."""
        self._counting, self._sweeping = threading.Lock(), threading.Lock()
        self._chores: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._stopped = False
        self.totals = 0, 0
        """Jobs, and bytes."""

    def start(self) -> None:
        self._chores.put(self.count_all)
        threading.Thread(target=self._run, name="xparl-census", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self._chores.put(None)

    def _run(self) -> None:
        while (chore := self._chores.get()) and not self._stopped:
            with contextlib.suppress(OSError):  # the next sweep counts it
                chore()

    def note(self, job: str, has_ended: bool) -> None:
        """An attempt has begun or ended. Returns at once."""
        if job in self._counts or (has_ended and os.path.isdir(self._folders.root / job)):
            self._chores.put(lambda: self.settle(job))

    def settle(self, job: str) -> None:
        """After that, or after the job's files were fetched or discarded."""
        if job not in self._running:
            self._folders.tidy(job)
        elif job not in self._counts:
            return
        before, after = self._counts.get(job), self.count(job, afresh=True)
        if (before and before.folder.files) or (after and after.files):
            self._tell_others(job)

    def count(self, job: str, afresh: bool = False) -> JobFolder | None:
        """None if the job runs, or has no folder."""
        with self._counting:
            old = self._counts.get(job)
            try:
                version = self._version(job)
                if job in self._running:
                    new = None
                elif old and old.version == version and not afresh:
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

    def count_all(self, prefix: str = "", afresh_s: float = 0.0) -> list[JobFolder]:
        """For up to `afresh_s`, folders with unfetched files are walked even if they seem unchanged."""
        found, deadline = [], time.monotonic() + afresh_s
        for job in sorted({*os.listdir(self._folders.root), *list(self._counts)}):
            old = self._counts.get(job)
            afresh = bool(old and old.folder.files) and time.monotonic() < deadline
            with contextlib.suppress(OSError):
                if job.startswith(prefix) and (folder := self.count(job, afresh)):
                    found.append(folder)
        return found

    def sweep(self, keep_s: float) -> None:
        """Remove the logs and the fetched files of jobs that ended more than `keep_s` ago."""
        jobs = os.listdir(self._folders.root)
        for job in jobs:
            with contextlib.suppress(OSError):
                if job in self._running:
                    os.utime(self._folders.root / job)
        if not self._sweeping.acquire(blocking=False):  # the last sweep is still at a big folder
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
        if self._expired.get(job) != (version := self._version(job)):
            self._folders.expire(job)
            self._expired[job] = version

    # The other workers of this machine

    def _news_end(self) -> tuple[int, int]:
        try:
            status = self._news.stat()
        except OSError:
            return 0, 0
        return status.st_ino, status.st_size

    def _tell_others(self, job: str) -> None:
        with contextlib.suppress(OSError):  # on a full disk they learn it at their next sweep
            if self._news_end()[1] > _NEWS_BYTES:
                self._news.unlink()
            with self._news.open("a") as file:
                file.write(f"{job}\n")

    def hear_others_soon(self) -> None:
        """About once a second. Returns at once."""
        self._chores.put(self.hear_others)

    def hear_others(self) -> None:
        """For one thread."""
        (inode, start), self._heard = self._heard, self._news_end()
        if start and (self._heard[0] != inode or self._heard[1] < start):
            self._chores.put(self.count_all)
        elif self._heard[1] > start:
            self._chores.put(lambda: self._read_news(start))

    def _read_news(self, start: int) -> None:
        with self._news.open("rb") as file:
            file.seek(start)
            jobs = set(file.read().split())
        for job in jobs:
            self.count(os.fsdecode(job))
