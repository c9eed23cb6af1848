"""Choose who lends CPUs to a queued job that its program is blocked on, and start that job."""

from collections import Counter
from collections.abc import Iterable

from remote.master.state.activities import Reporter
from remote.master.state.cluster_state import ClusterState
from remote.master.state.job import Job
from remote.master.state.shared_cpus import SharedCpus, booked, is_low, needed
from remote.protocol.records import Grant


class Loans:
    def __init__(self, state: ClusterState) -> None:
        self._jobs, self._manager, self._journal = state.jobs, state.manager, state.journal
        self._sharing, self._activities = state.jobs.sharing, state.jobs.sharing.activities

    def awaited_requests(self, reporter: Reporter) -> list[Job]:
        """Return the queued jobs of its own program that the client is blocked on."""
        jobs = filter(None, map(self._jobs.queued.get, reporter.report.awaits if reporter.state == "paused" else ()))
        return [job for job in jobs if (job.user, job.program) == (reporter.client.user, reporter.client.program)]

    def lend(self, user: str, awaited: Iterable[Job]) -> None:
        """Start those of the user's `awaited` jobs for which the user's paused jobs have enough CPUs."""
        paused = self._paused_jobs(user)
        waiters: dict[str, list[Job]] = {}
        for job in paused:
            for other in self._activities.awaited_by(job):
                waiters.setdefault(other, []).append(job)
        idle = [job for job in paused if not self._activities.awaited_by(job)]
        blocked = [job for job in paused if any(map(self.awaited_requests, self._activities.of_job(job)))]
        failed = set()
        for job in awaited if paused else ():
            if not (needed(job) and self._manager.is_waiting(job.spec.id)):
                continue
            lenders = _blocked_on(job, waiters)
            key = self._jobs.request_of(job).shape, job.spec.detached, *(lender.spec.id for lender in lenders)
            if key in failed:
                continue
            own_idle = [other for other in idle if other.program == job.program]
            # Programs that each hold too few CPUs for what they ask would wait for each other, so they pool them.
            last_resort = blocked if lenders else []
            choices = lenders, lenders + own_idle, lenders + own_idle + last_resort
            if not any(self._try(job, each) for each in choices):
                failed.add(key)

    def _paused_jobs(self, user: str) -> list[Job]:
        """Those that share no CPUs yet come first, so that borrowers spread over all the CPUs that are unused."""
        ids = dict.fromkeys(reporter.job for reporter in self._activities.paused if reporter.client.user == user)
        jobs = [job for job in map(self._jobs.running.get, ids) if job and not job.is_ending]
        jobs = [job for job in jobs if not (self._activities.uses_cpus(job) or self._activities.claim_order(job))]
        return sorted(jobs, key=lambda job: (bool(job.shares_with), job.order))

    def _try(self, job: Job, lenders: list[Job]) -> bool:
        offers = self._offers(job, lenders)
        lendable = {worker: sum(cpu for _, cpu in each) for worker, each in offers.items()}
        use_of = self._jobs.shares.use_of
        if job.spec.detached:  # It would outlive its lenders, and keep CPUs that were about to go to another user.
            is_wanted = self._manager.is_wanted_by_earlier_user
            lendable = {worker: cpu for worker, cpu in lendable.items() if not is_wanted(worker, job.user, use_of)}
        grants = self._manager.borrow(job.spec.id, lendable, self._journal.now, use_of) if lendable else []
        if grants:
            self._start(grants, offers)
        return bool(grants)

    def _offers(self, borrower: Job, lenders: list[Job]) -> dict[str, list[tuple[Job, int]]]:
        """Return, for each worker, the lenders with the CPUs that each can lend. One speaks for all that share CPUs."""
        offers: dict[str, list[tuple[Job, int]]] = {}
        seen: set[str] = set()
        for lender in lenders:
            key = lender.shares_with or lender.spec.id
            if key in seen or self._manager.is_preempted(lender.spec.id):
                continue
            seen.add(key)
            shared = self._sharing.of(lender)
            cpu = booked(lender) if shared is None else self._unclaimed(shared)
            if not is_low(borrower):  # What low jobs have booked can be taken from them at any time.
                cpu -= sum(map(booked, filter(is_low, shared.jobs.values() if shared else [lender])))
            if cpu > 0 and lender.grant:
                offers.setdefault(lender.grant.worker, []).append((lender, cpu))
        return offers

    def _unclaimed(self, shared: SharedCpus) -> int:
        return 0 if self._sharing.claimants(shared) else self._sharing.spare(shared)

    def _start(self, grants: list[tuple[str, Grant]], offers: dict[str, list[tuple[Job, int]]]) -> None:
        borrowers = [self._jobs.queued[job] for job, _ in grants]
        self._jobs.start_granted(grants)
        borrowed = Counter[str]()
        for job, (_, grant) in zip(borrowers, grants, strict=True):
            borrowed[grant.worker] += needed(job) - grant.cpu
        for worker, lacking in (+borrowed).items():
            jobs = [job for job in borrowers if job.grant and job.grant.worker == worker and booked(job) < needed(job)]
            for lender, cpu in offers[worker]:
                if lacking > 0:
                    jobs.append(lender)
                    lacking -= cpu
            for shared in self._sharing.by_id.values():
                if shared.worker == worker:  # A program's borrowers all share, so that none waits beside an unused CPU.
                    jobs += [job for job in shared.jobs.values() if job.program == jobs[0].program][:1]
            self._sharing.join(jobs)


def _blocked_on(job: Job, waiters: dict[str, list[Job]]) -> list[Job]:
    """Return the jobs that are blocked on this one, directly or through others. The nearest come first."""
    found = {job.spec.id: job}
    for each in (order := [job]):
        for waiter in waiters.get(each.spec.id, ()):
            if waiter.spec.id not in found:
                found[waiter.spec.id] = waiter
                order.append(waiter)
    return order[1:]
