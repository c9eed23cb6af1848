"""Which connections are told of each live job's changes, and what they are told."""

from remote.master.state.job import Job
from remote.master.state.journal import Journal
from remote.master.state.members import WorkerEntry
from remote.protocol import messages as m
from remote.protocol.records import Route
from remote.transport.listener import Peer


class Followers:
    """A follower is a connection, so a client or a command follows its jobs anew whenever it connects."""

    def __init__(self, journal: Journal, workers: dict[str, WorkerEntry]) -> None:
        self._journal, self._workers = journal, workers
        self.by_job: dict[str, dict[Peer, bool]] = {}
        """The flag says that the follower is told only the job's state, which every user may see."""
        self.by_peer: dict[Peer, set[str]] = {}

    def add(self, job_id: str, peer: Peer, state_only: bool = False) -> None:
        self.by_job.setdefault(job_id, {})[peer] = state_only
        self.by_peer.setdefault(peer, set()).add(job_id)

    def follow(self, job: Job, peer: Peer, state_only: bool = False) -> None:
        """Tell the peer how the job stands, and of any change from now on."""
        if job.is_live:
            self.add(job.spec.id, peer, state_only)
        self._journal.send(peer, self._update(job, state_only))

    def notify(self, job: Job) -> None:
        for peer, state_only in self.by_job.get(job.spec.id, {}).items():
            self._journal.send(peer, self._update(job, state_only))

    def forget_peer(self, peer: Peer) -> None:
        for job_id in self.by_peer.pop(peer, ()):
            del self.by_job[job_id][peer]

    def forget_job(self, job: Job) -> None:
        for peer in self.by_job.pop(job.spec.id, ()):
            self.by_peer[peer].discard(job.spec.id)

    def route(self, job: Job) -> Route | None:
        if job.state == "running" and job.grant and job.place and job.ended_attempt != job.attempt:
            return Route(job.attempt, self._workers[job.grant.worker].spec, job.place)
        return None

    def describe_actor(self, job: Job) -> m.Actor:
        """Return all that a client needs to make a handle."""
        return m.Actor(job.spec.id, job.spec.label, job.spec.interface, self.route(job))

    def _update(self, job: Job, state_only: bool) -> m.JobUpdate:
        if state_only:
            return m.JobUpdate(job.spec.id, job.state)
        route = self.route(job)
        is_away = route is not None and not self._workers[route.worker.id].peer
        return m.JobUpdate(job.spec.id, job.state, route, job.ending, job.ended_attempt, is_away)
