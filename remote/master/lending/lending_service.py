"""Keep programs from waiting on themselves: ask processes what they do, give turns on shared CPUs, and make loans.

Nothing happens here until some client says that it is blocked on a queued job. Its program is then asked which of its
jobs are idle or blocked, and those lend their CPUs. Only jobs that share CPUs go on reporting after that.
"""

from remote.master.lending.deadlocks import Deadlocks
from remote.master.lending.loans import Loans
from remote.master.state.activities import Reporter
from remote.master.state.cluster_state import ClusterState
from remote.master.state.job import Job
from remote.protocol import messages as m
from remote.transport.listener import Peer

_ASKED_S = 5.0
"""A program goes on reporting for this long, since one that has just needed a loan often needs another."""
_ATTACH_AFTER_S = 0.5
"""Actors are made to attach only for a request that has waited this long, since room often appears sooner."""
_ATTACHES_PER_TICK = 16
_DEADLOCK_CHECK_S = 0.5


class LendingService:
    def __init__(self, state: ClusterState) -> None:
        self._state, self._jobs, self._journal = state, state.jobs, state.journal
        self._sharing, self._activities = state.jobs.sharing, state.jobs.sharing.activities
        self._loans = Loans(state)
        self._deadlocks = Deadlocks(state, self._loans)
        self._blocked: dict[Reporter, None] = {}
        """The clients that were blocked on a queued job when the master last looked."""
        self._asked_until: dict[str, float] = {}
        self._told_to_attach: dict[str, tuple[int, Peer]] = {}
        """For each actor that has yet to attach, the attempt that was told to, and its worker's connection then."""
        self._check_at = 0.0

    def tick(self) -> None:
        now = self._journal.now
        self._activities.changed.update(self._activities.paused)  # An awaited actor may have been queued to restart.
        self._sharing.has_room_changed = True
        for program in [program for program, until in self._asked_until.items() if until <= now]:
            del self._asked_until[program]
            self._activities.changed.update(dict.fromkeys(self._activities.of_program(program)))
        self._attach_holders()
        if now >= self._check_at and not self._journal.trouble:
            self._check_at = now + _DEADLOCK_CHECK_S
            self._deadlocks.check()

    def schedule(self) -> None:
        """Take the place of `JobLifecycle.schedule`: free room is granted first, and only then are CPUs lent."""
        sharing, is_storing = self._sharing, not self._journal.trouble
        has_room_changed, sharing.has_room_changed = sharing.has_room_changed, False
        if has_room_changed and is_storing:
            self._jobs.preempt_stranded()
            for shared in list(sharing.by_id.values()):
                sharing.repay(shared)
                if all(bucket.is_low for bucket in self._state.manager.buckets()):  # Borrowers go before low jobs.
                    sharing.top_up(shared)
        self._jobs.schedule()
        if not (self._activities.changed or sharing.by_id or sharing.regrouped or self._blocked):
            return
        changed, self._activities.changed = self._activities.changed, {}
        for shared in list(sharing.by_id.values()) if has_room_changed else ():
            if is_storing:
                sharing.top_up(shared)
            sharing.give_turns(shared)
        for reporter in changed:
            self._note(reporter)
        if is_storing:
            self._lend({reporter.client.user for reporter in (self._blocked if has_room_changed else changed)})
        regrouped, sharing.regrouped = sharing.regrouped, {}
        for job in regrouped.values():
            for reporter in self._activities.of_job(job):
                self._note(reporter)
        for shared in sharing.by_id.values() if has_room_changed or regrouped else ():
            for job in shared.jobs.values():
                self._attach(job)

    def note_listening(self, job_id: str) -> None:
        """A borrower must attach as soon as it can, since its lender waits to hear that it is idle."""
        job = self._jobs.running.get(job_id)
        if job and job.shares_with:
            self._attach(job)

    def _note(self, reporter: Reporter) -> None:
        job, program = self._jobs.running.get(reporter.job), reporter.client.program
        shared = self._sharing.of(job) if job else None
        if shared:
            self._sharing.give_turns(shared)
        else:
            self._activities.resume(reporter)
        if reporter.report.is_actor:
            self._told_to_attach.pop(reporter.job, None)
        self._blocked.pop(reporter, None)
        if self._loans.awaited_requests(reporter):
            self._blocked[reporter] = None
            is_new = program not in self._asked_until
            self._asked_until[program] = self._journal.now + _ASKED_S
            for other in self._activities.of_program(program) if is_new else ():
                self._set_level(other)
        self._set_level(reporter)

    def _set_level(self, reporter: Reporter) -> None:
        job = self._jobs.running.get(reporter.job)
        level: m.ReportingLevel = "asked" if reporter.client.program in self._asked_until else "off"
        self._activities.set_level(reporter, "shared" if job and job.shares_with else level)

    def _lend(self, users: set[str]) -> None:
        awaited: dict[str, list[Job]] = {}
        for reporter in self._blocked:
            if reporter.client.user in users:
                awaited.setdefault(reporter.client.user, []).extend(self._loans.awaited_requests(reporter))
        for user, jobs in awaited.items():
            self._loans.lend(user, sorted(jobs, key=lambda job: job.order))

    def _attach_holders(self) -> None:
        """Have the actors of blocked programs attach, a few at a time, since the first few may be enough."""
        self._told_to_attach = {job: told for job, told in self._told_to_attach.items() if job in self._jobs.running}
        awaited = [job for reporter in self._blocked for job in self._loans.awaited_requests(reporter)]
        programs = {job.program for job in awaited if self._journal.wall - job.submitted_at >= _ATTACH_AFTER_S}
        left = _ATTACHES_PER_TICK
        for job in self._jobs.running.values() if programs else ():
            if left and job.program in programs:
                left -= self._attach(job)

    def _attach(self, job: Job) -> bool:
        """Tell an actor to attach unless it has, or has been told to. Return whether it was told now."""
        peer = self._state.workers[job.grant.worker].peer if job.grant and job.place else None
        if peer is None or job.spec.command or self._activities.is_heard(job):
            return False
        if self._told_to_attach.get(job.spec.id) == (job.attempt, peer):
            return False
        self._told_to_attach[job.spec.id] = job.attempt, peer
        self._journal.send(peer, m.AttachActor(job.spec.id, job.attempt))
        return True
