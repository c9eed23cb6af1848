"""Which clients are told of each live job's changes, and what they are told."""

from __future__ import annotations

from remote.master.state.job import Job
from remote.master.state.journal import Journal
from remote.master.state.members import ClientEntry, WorkerEntry
from remote.protocol import messages as m
from remote.protocol.records import Route


class Followers:
    def __init__(self, journal: Journal, workers: dict[str, WorkerEntry]) -> None:
        self._journal, self._workers = journal, workers
        self.by_job: dict[str, dict[ClientEntry, None]] = {}

    def add(self, job: Job, client: ClientEntry) -> None:
        self.by_job.setdefault(job.spec.id, {})[client] = None
        client.follows.add(job.spec.id)

    def follow(self, job: Job, client: ClientEntry) -> None:
        """Tell the client how things stand, and of any change from now on."""
        if job.is_live:
            self.add(job, client)
        self._journal.send(client.peer, self._update(job))

    def notify(self, job: Job) -> None:
        if clients := self.by_job.get(job.spec.id):
            update = self._update(job)
            for client in clients:
                self._journal.send(client.peer, update)

    def forget_client(self, client: ClientEntry) -> None:
        for job in client.follows:
            del self.by_job[job][client]
        client.follows.clear()

    def forget_job(self, job: Job) -> None:
        for client in self.by_job.pop(job.spec.id, ()):
            client.follows.discard(job.spec.id)

    def route(self, job: Job) -> Route | None:
        if job.state == "running" and job.grant and job.place and job.ended_attempt != job.attempt:
            return Route(job.attempt, self._workers[job.grant.worker].spec, job.place)
        return None

    def _update(self, job: Job) -> m.JobUpdate:
        return m.JobUpdate(job.spec.id, job.state, self.route(job), job.ending, job.ended_attempt)
