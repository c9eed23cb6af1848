"""Live jobs' secrets on disk, in one file for each set of them.

Secrets stay out of SQLite, which leaves old copies of a record in its log and in its pages.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from remote.credentials.tokens import new_id
from remote.home import locations
from remote.master.state.job import Job
from remote.protocol.records import Variables
from remote.system.atomic import sync


class SecretFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[Variables, str] = {}
        self._stored: dict[str, Variables] = {}
        """Each job's secrets, as of the last commit."""
        self._job_counts: Counter[Variables] = Counter()

    def restore(self, jobs: Iterable[Job]) -> None:
        """Give the stored jobs their secrets, and remove the files that a crash has left behind."""
        contents: dict[str, Variables] = {}
        self._files, self._stored = {}, {}
        for job in jobs:
            name = job.secrets_file
            if name and name not in contents:
                contents[name] = self._read(name)
            if contents.get(name):
                job.secrets, job.secrets_file = contents[name], ""
                self._files[job.secrets], self._stored[job.spec.id] = name, job.secrets
        self._job_counts = Counter(self._stored.values())
        for path in self._folder.glob("*"):
            if path.name not in contents:
                path.unlink()

    def _read(self, name: str) -> Variables:
        try:
            return msgspec.msgpack.decode((self._folder / name).read_bytes(), type=Variables)
        except (FileNotFoundError, msgspec.DecodeError):
            return ()

    def without_secrets(self, job: Job) -> Job:
        """Return the record to store, once the file that the record names is on the disk."""
        if not job.secrets:
            return job
        if job.secrets not in self._files:
            name = new_id()
            locations.write_private(self._folder / name, msgspec.msgpack.encode(job.secrets))
            self._files[job.secrets] = name
            sync(self._folder)
            sync(self._folder.parent)
        return replace(job, secrets=(), secrets_file=self._files[job.secrets])

    def frees_a_file(self, changes: Mapping[str, Variables]) -> bool:
        """Whether committing these jobs, each with the secrets that it has now, would leave a file unused."""
        before = Counter(self._stored[job] for job in changes if job in self._stored)
        unused = {secrets for secrets, count in before.items() if count == self._job_counts[secrets]}
        return bool(unused and unused.difference(changes.values()))

    def committed(self, changes: Mapping[str, Variables]) -> None:
        for job, secrets in changes.items():
            if before := self._stored.pop(job, ()):
                self._job_counts[before] -= 1
            if secrets:
                self._stored[job] = secrets
                self._job_counts[secrets] += 1
        for secrets in [secrets for secrets in self._files if not self._job_counts[secrets]]:
            with contextlib.suppress(OSError):  # The next commit tries again.
                (self._folder / self._files[secrets]).unlink(missing_ok=True)
                del self._files[secrets], self._job_counts[secrets]
