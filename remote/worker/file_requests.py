"""Answers clients' requests about jobs' files. Any of them may walk a big folder, so none runs on the event loop."""

from __future__ import annotations

import os
from itertools import islice

from remote.files import bundle, job_outputs
from remote.protocol import messages as m
from remote.protocol.records import Principal
from remote.worker.disk.unfetched_counter import UnfetchedCounter
from remote.worker.runner import Runner

_FILES_PER_MESSAGE = 20_000
_RECOUNT_S = 1.0
"""How long a listing may spend on looking for files that somebody has removed by hand."""


class FileRequests:
    def __init__(self, runner: Runner, counter: UnfetchedCounter) -> None:
        self._runner, self._folders, self._counter = runner, runner.folders, counter

    def list_files(self, message: m.ListFiles) -> m.Files:
        job, start = message.job, message.start
        every = self._folders.files(job, self._shipped(job), message.beside)
        files = list(islice(every, start, start + _FILES_PER_MESSAGE))
        return m.Files(
            files,
            more=len(files) == _FILES_PER_MESSAGE,
            keep_s=self._runner.context.options.keep_s,
            cwd=job_outputs.cwd_of(self._folders.root / job),
            discarded=self._folders.was_discarded(job),
        )

    def _shipped(self, job: str) -> set[bytes]:
        """Return the inputs that a running job has not changed. Those of an ended job have been removed already."""
        process = self._runner.processes.get(job)
        if not (process and process.spawned and process.launch.spec.bundle) or process.launch.spec.follows_client:
            return set()
        top = self._folders.root / job / "files"
        unchanged = bundle.unchanged(self._runner.bundles.blobs.folder / process.launch.spec.bundle, top)
        return {os.fsencode(path.relative_to(top)) for path in unchanged}

    def note_fetched(self, message: m.Fetched) -> m.Done:
        self._folders.note_fetched(message.job, message.receipts)
        if not message.more:
            self._counter.recount(message.job)
        return m.Done()

    def list_folders(self, prefix: str, who: Principal) -> m.Folders:
        folders = self._counter.count_all(prefix, _RECOUNT_S)
        visible = [each for each in folders if who.role == "owner" or each.user == who.user]
        return m.Folders([each for each in visible if prefix or each.files])

    def discard(self, job: str) -> m.Message:
        if job in self._runner.processes or self._folders.is_in_use(job):
            return m.Refused("conflict", f"job {job} is still running; cancel it first")
        before = self._counter.count(job)
        if not before or not next(self._folders.files(job, beside=True), None):
            return m.Folders([])
        try:
            self._folders.discard(job)
        finally:
            self._counter.recount(job)
        return m.Folders([before])
