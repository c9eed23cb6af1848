"""All that the master knows, in one object that its services share."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from remote.master.state.accounts import Accounts
from remote.master.state.fair_share import FairShare, UserUsage
from remote.master.state.job import Job
from remote.master.state.job_lifecycle import JobLifecycle
from remote.master.state.journal import Journal
from remote.master.state.long_tasks import LongTasks
from remote.master.state.members import ClientEntry, WorkerEntry
from remote.master.worker_manager import WorkerManager
from remote.protocol import limits
from remote.protocol.records import JobSpec, Principal, Settings, WorkerSpec


class Identity(NamedTuple):
    secret: bytes
    owner: str
    address: str = ""
    machine: str = ""


class StoredState(NamedTuple):
    principals: list[Principal]
    workers: list[WorkerSpec]
    jobs: list[Job]
    usage: Sequence[UserUsage] = ()


class ClusterState:
    def __init__(
        self, identity: Identity, settings: Settings, stored: StoredState, blobs: Container[str], wall: float
    ) -> None:
        self.identity, self.settings, self._blobs = identity, settings, blobs
        self.journal = journal = Journal(wall)
        self.long_tasks = LongTasks()
        self.manager = WorkerManager()
        self.accounts = Accounts(identity.secret, identity.owner, stored.principals, journal)
        self.workers: dict[str, WorkerEntry] = {}
        self.clients: dict[str, ClientEntry] = {}
        self.jobs = JobLifecycle(journal, self.manager, self.accounts, self.workers, FairShare(journal, stored.usage))

    def missing_blobs(self, spec: JobSpec) -> list[str]:
        return [digest for digest in spec.blobs if digest not in self.jobs.blobs_in_use and digest not in self._blobs]

    def why_no_room(self, count: int) -> str:
        """Say why `count` more jobs cannot be queued now, or return "" if they can."""
        if not self.journal.trouble and len(self.jobs.queued) + count > limits.QUEUED_JOBS:
            return f"the queue is at its limit of {limits.QUEUED_JOBS} waiting jobs"
        return self.journal.trouble
