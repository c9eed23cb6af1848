"""Finding the workers that have jobs' folders, also when the master no longer knows the jobs."""

from __future__ import annotations

from functools import cached_property

from remote.access.master_client import MasterClient
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.records import WorkerSpec
from remote.transport.connection import TransportError
from remote.transport.session import Session

_LEAST_PREFIX = 3
"""The master does not match shorter id prefixes either."""


class JobLocator:
    """A locator keeps its sessions with workers open until it is closed."""

    def __init__(self, master: MasterClient) -> None:
        self._master = master
        self._sessions: dict[str, Session] = {}
        self.unreachable: dict[str, ClusterError] = {}
        """The error of each worker that did not answer. A search goes on without these workers."""

    def session(self, worker: WorkerSpec) -> Session:
        if worker.id not in self._sessions:
            self._sessions[worker.id] = self._master.worker(worker)
        return self._sessions[worker.id]

    @cached_property
    def _workers(self) -> list[WorkerSpec]:
        return self._master.ask(m.GetWorkers(), m.Workers).workers

    def _search(self, prefix: str) -> list[tuple[WorkerSpec, m.JobFolder]]:
        found, asked = [], set()
        for worker in self._workers:
            if worker.storage not in asked and worker.id not in self.unreachable:
                try:
                    folders = self.session(worker).ask(m.ListFolders(prefix), m.Folders).folders
                except TransportError as error:
                    self.unreachable[worker.id] = error
                else:
                    asked.add(worker.storage)
                    found += [(worker, folder) for folder in folders]
        return found

    def own_unfetched(self) -> list[tuple[WorkerSpec, str]]:
        """Return the caller's ended jobs that have unfetched files. A job that waits to run again has not ended."""
        own = [(worker, each.job) for worker, each in self._search("") if each.user == self._master.welcome.user]
        live = {view.id for view in self._master.views([job for _, job in own]) if view.is_live}
        return [(worker, job) for worker, job in own if job not in live]

    def of_job(self, prefix: str) -> list[tuple[WorkerSpec, str]]:
        """Return the folders of the one job with this id prefix. Its attempts may have run on several machines."""
        found = [(worker, each.job) for worker, each in self._search(prefix)] if len(prefix) >= _LEAST_PREFIX else []
        count = len({job for _, job in found})
        if count > 1:
            raise ClusterError(f"{count} job ids start with {prefix!r}")
        return found

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()
