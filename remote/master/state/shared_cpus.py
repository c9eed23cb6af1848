"""Lenders and borrowers, which take turns on the CPUs that they have booked between them.

A borrower books only the CPUs that it did not borrow, so a loan changes no booking, and the scheduler never sees lent
CPUs as free. The bookings and each job's `shares_with` are stored. Whose turn it is follows from the jobs' reports.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from remote.master.state.activities import Activities
from remote.master.state.fair_share import FairShare
from remote.master.state.job import Job
from remote.master.state.journal import Journal
from remote.master.worker_manager import WorkerManager


def booked(job: Job) -> int:
    return job.grant.cpu if job.grant else 0


def needed(job: Job) -> int:
    return job.spec.resources.cpu


def is_low(job: Job) -> bool:
    return job.spec.resources.priority == "low"


@dataclass(eq=False)
class SharedCpus:
    """Jobs of one user on one worker. Those that run never need more CPUs than all of them have booked."""

    id: str
    worker: str
    user: str
    jobs: dict[str, Job] = field(default_factory=dict)
    inherited: Counter[str] = field(default_factory=Counter)
    """The CPUs that each job has taken over from an ended one, and that may still be owed to another user."""

    @property
    def least_needed(self) -> int:
        """The fewest CPUs on which every job can take a turn. A group's ranks must run at the same time."""
        needs = Counter[str]()
        for job_id, job in self.jobs.items():
            needs[job.spec.group.id if job.spec.group else job_id] += needed(job)
        return max(needs.values(), default=0)


class CpuSharing:
    def __init__(self, journal: Journal, manager: WorkerManager, shares: FairShare) -> None:
        self._journal, self._manager, self._shares = journal, manager, shares
        self.activities = Activities(journal)
        self.by_id: dict[str, SharedCpus] = {}
        self.regrouped: dict[str, Job] = {}
        """The jobs that have begun or ceased to share CPUs since the master last looked."""
        self.has_room_changed = False

    def of(self, job: Job) -> SharedCpus | None:
        return self.by_id.get(job.shares_with)

    def restore(self, job: Job) -> None:
        assert job.grant
        if job.shares_with:
            new = SharedCpus(job.shares_with, job.grant.worker, job.user)
            self.by_id.setdefault(job.shares_with, new).jobs[job.spec.id] = job

    def join(self, jobs: list[Job]) -> None:
        """Make these running jobs of one worker share their CPUs, with each other and with all that they do now."""
        first = jobs[0]
        assert first.grant
        shared = max(filter(None, map(self.of, jobs)), key=lambda each: len(each.jobs), default=None)
        if shared is None:
            shared = SharedCpus(f"{first.spec.id}/{first.attempt}", first.grant.worker, first.user)
            self.by_id[shared.id] = shared
        for job in jobs:
            other = self.of(job)
            if other is None:
                self._move([job], shared)
            elif other is not shared:
                shared.inherited.update(self.by_id.pop(other.id).inherited)
                self._move(other.jobs.values(), shared)

    def leave(self, job: Job, freed: int) -> None:
        """Pass the CPUs that an ended attempt has `freed` to the jobs that were using them."""
        self.activities.forget_job(job.spec.id)
        self.has_room_changed = True
        shared, job.shares_with = self.of(job), ""
        if shared is None:
            return
        del shared.jobs[job.spec.id], shared.inherited[job.spec.id]
        for heir in sorted(shared.jobs.values(), key=is_low):
            amount = min(freed, needed(heir) - booked(heir))
            if amount and self._manager.has_grant(heir.spec.id) and not self._manager.is_preempted(heir.spec.id):
                self._rebook(heir, amount)
                shared.inherited[heir.spec.id] += amount
                freed -= amount
        if not shared.jobs:
            del self.by_id[shared.id]

    # Turns

    def spare(self, shared: SharedCpus) -> int:
        """Return the CPUs that no running job uses. The result is negative while some job may run without its turn."""
        jobs = [job for job_id, job in shared.jobs.items() if not self._manager.is_preempted(job_id)]
        return sum(booked(job) - (needed(job) if self.activities.uses_cpus(job) else 0) for job in jobs)

    def claimants(self, shared: SharedCpus) -> list[Job]:
        return sorted(filter(self.activities.claim_order, shared.jobs.values()), key=self.activities.claim_order)

    def give_turns(self, shared: SharedCpus) -> None:
        """Answer the claims in their order, for as long as there are CPUs."""
        is_blocked = False
        for job in self.claimants(shared):
            if not self.activities.uses_cpus(job):
                if self._manager.is_preempted(job.spec.id):
                    continue
                is_blocked = is_blocked or self.spare(shared) < needed(job)
                if is_blocked:
                    continue
            for reporter in self.activities.of_job(job):
                self.activities.resume(reporter)

    # Bookings

    def stranded(self, shared: SharedCpus) -> list[Job]:
        """Return the low borrowers whose CPUs were, or are being, preempted with their lenders."""
        staying = [job for job_id, job in shared.jobs.items() if not self._manager.is_preempted(job_id)]
        is_intact = not any(booked(job) for job_id, job in shared.jobs.items() if self._manager.is_preempted(job_id))
        if is_intact and sum(map(booked, shared.jobs.values())) >= shared.least_needed:
            return []
        return [job for job in staying if is_low(job) and booked(job) < needed(job)]

    def repay(self, shared: SharedCpus) -> None:
        """Free inherited CPUs while a user who goes first waits for them. The jobs keep enough to take turns on."""
        if not shared.inherited:
            return
        has_low = any(map(is_low, shared.jobs.values()))
        if has_low or not self._manager.is_wanted_by_earlier_user(shared.worker, shared.user, self._shares.use_of):
            shared.inherited.clear()
        for job_id, inherited in list(shared.inherited.items()):
            surplus = sum(map(booked, shared.jobs.values())) - shared.least_needed
            amount = min(inherited, surplus, self.spare(shared))
            if amount > 0:
                self._rebook(shared.jobs[job_id], -amount)
                shared.inherited[job_id] -= amount
            if surplus <= max(amount, 0):
                shared.inherited.clear()
                break
        shared.inherited = +shared.inherited

    def top_up(self, shared: SharedCpus) -> None:
        """Give borrowers the free CPUs that no waiting request needs, and end the sharing once each has its own."""
        for job in sorted(shared.jobs.values(), key=is_low):
            if (lacking := needed(job) - booked(job)) and not self._manager.is_preempted(job.spec.id):
                amount = self._manager.unwanted_cpu(job.spec.id, lacking, self._journal.now)
                if not amount:
                    return
                self._rebook(job, amount)
        if not shared.inherited and all(booked(job) == needed(job) for job in shared.jobs.values()):
            del self.by_id[shared.id]
            self._move(shared.jobs.values(), None)

    def describe(self, job: Job) -> str:
        """Say how a running job shares CPUs, if it does, completing "It ..."."""
        shared = self.of(job)
        others = [other for other in shared.jobs.values() if other is not job] if shared else []
        if not others:
            return ""
        running = list(filter(self.activities.uses_cpus, others))
        if self.activities.uses_cpus(job):
            how = "runs on CPUs that it shares" if booked(job) < needed(job) else "shares its CPUs"
            return f"{how} with {_some(others)}"
        if self.activities.claim_order(job):
            return f"waits for its turn on shared CPUs, which {_some(running or others)} must give back"
        what = "is blocked" if self.activities.awaited_by(job) else "is idle"
        return f"{what}, and lends its CPUs to {_some(running or others)}"

    def validate(self, running: dict[str, Job]) -> None:
        members = {job_id: shared for shared in self.by_id.values() for job_id in shared.jobs}
        assert members.keys() == {job_id for job_id, job in running.items() if job.shares_with}
        for job_id, job in running.items():
            assert job.grant and 0 <= booked(job) <= needed(job)
            if shared := members.get(job_id):
                assert (shared.id, shared.worker, shared.user) == (job.shares_with, job.grant.worker, job.user)
            else:
                assert booked(job) == needed(job)

    def _move(self, jobs: Iterable[Job], shared: SharedCpus | None) -> None:
        for job in jobs:
            job.shares_with = shared.id if shared else ""
            if shared:
                shared.jobs[job.spec.id] = job
            self.regrouped[job.spec.id] = job
            self._journal.save("jobs", job.spec.id, job)

    def _rebook(self, job: Job, change: int) -> None:
        assert job.grant
        self._shares.end(job.user, job.grant)
        job.grant = replace(job.grant, cpu=job.grant.cpu + change)
        self._shares.begin(job.user, job.grant)
        self._manager.rebook(job.spec.id, job.grant)
        self._journal.save("jobs", job.spec.id, job)


def _some(jobs: list[Job]) -> str:
    return ", ".join(job.title for job in jobs[:3]) + (f" and {len(jobs) - 3} more" if len(jobs) > 3 else "")
