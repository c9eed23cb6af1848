"""The life of jobs, from request to grant to end, restarts included.

queued --grant--> running --gone--> succeeded | failed | cancelled
   ^                 |
   +-----restart-----+
"""

import heapq
import math
from itertools import chain, islice

from msgspec.structs import replace

from remote.master.scheduling.prerequisites import Prerequisites
from remote.master.scheduling.queue import ResourceRequest
from remote.master.scheduling.wait_reasons import Reason
from remote.master.state.accounts import Accounts
from remote.master.state.fair_share import FairShare
from remote.master.state.followers import Followers
from remote.master.state.job import Job, split_secrets
from remote.master.state.job_table import JobTable
from remote.master.state.journal import Journal
from remote.master.state.members import ClientEntry, WorkerEntry
from remote.master.state.shared_cpus import CpuSharing
from remote.master.worker_manager import WorkerManager
from remote.protocol import messages as m
from remote.protocol.records import PREEMPTED, Cause, Ending, Grant, Interface, JobSpec, JobState, Report
from remote.protocol.retries import INTERRUPTIONS
from remote.resources import format_duration

_FINAL_STATES: dict[Cause, JobState] = {"finished": "succeeded", "cancelled": "cancelled"}
_LEAST_RETRY_WAIT_S = 60.0
"""A retry waits for the worker with its files for as long as the job has run, which is what a fresh start loses."""


class JobLifecycle(JobTable):
    def __init__(
        self,
        journal: Journal,
        manager: WorkerManager,
        accounts: Accounts,
        workers: dict[str, WorkerEntry],
        shares: FairShare,
    ) -> None:
        super().__init__(journal)
        self._manager, self._accounts, self._workers = manager, accounts, workers
        self.shares = shares
        self.sharing = CpuSharing(journal, manager, shares)
        self._prerequisites = Prerequisites()
        self._groups: dict[str, dict[int, Job]] = {}
        """The members of each group that is not yet granted, by rank."""
        self.followers = Followers(journal, workers)
        self._deadlines: list[tuple[float, str, int]] = []
        """A heap of the times at which queued jobs stop waiting, each with the job's id and attempt."""
        self._just_queued: dict[str, Job] = {}
        self.just_started: set[tuple[str, int]] = set()
        """Attempts whose grants are not yet stored."""

    # What clients ask

    def submit(self, spec: JobSpec, client: ClientEntry) -> None:
        """Queue an actor. It replaces any actor that has its name, unless it can never start."""
        spec, secrets = split_secrets(spec)
        replaced = None if spec.name is None else self.named(client.user, spec.name)
        job = Job(spec, client.user, client.greeting.client, client.program, self._journal.wall, secrets=secrets)
        self._admit(job)
        self._enqueue(job)
        if spec.group and len(self._groups[spec.group.id]) > 1:
            return  # An earlier rank has passed the check below, which takes long for a big group.
        request = self.request_of(job)
        if not spec.waits_if_unfit and self._manager.worker_num and not self._manager.could_ever_fit(request):
            self._end(job, Ending("no_room", f"can never start: it {self._manager.explain(request).text}"))
        elif replaced:
            self.cancel(replaced, f"was replaced by actor {spec.id}")

    def as_child_of(self, parent: str, spec: JobSpec) -> JobSpec:
        """Make a low job's actor low too if there is no idle room for it, or it would preempt the job that needs it."""
        job, wanted = self.running.get(parent), spec.resources
        if job is None or job.resources.priority != "low" or wanted.priority == "low" or spec.detached:
            return spec
        low = replace(spec, resources=replace(wanted, priority="low"))
        if spec.group and (ranks := self._groups.get(spec.group.id)):
            return low if next(iter(ranks.values())).resources.priority == "low" else spec
        self.schedule()  # The job's earlier requests must have taken their room.
        return spec if self._manager.has_idle_room(wanted, spec.group.size if spec.group else 1) else low

    def submit_command(self, job: Job) -> None:
        assert job.spec.command
        self._admit(job)
        self._enqueue(job)
        for other in filter(None, map(self.ended.get, job.spec.command.after)):
            if other.state != "succeeded" and job.is_live:
                self._end(job, _never_to_start(other))

    def cancel(self, job: Job, why: str) -> None:
        if job.state == "queued":
            self._end(job, Ending("cancelled", why))
        elif job.state == "running":
            job.cancelled = job.cancelled or why
            self._save(job)
            self._send_kill(job)

    def refuse(self, job: Job, why: str) -> None:
        """Fail a queued job that can never get its resources."""
        self._end(job, Ending("no_room", why))

    def end_all(self, why: str) -> None:
        """End the actors, because the cluster is stopping. Commands go on under the next master."""
        for job in self.live():
            if job.is_live and not job.spec.command:
                self._end(job, Ending("cancelled", why))

    def fail_just_started(self, why: str) -> set[tuple[str, int]]:
        """Undo the grants that could not be stored. Returns the attempts that no worker may be told to launch."""
        for job_id, _ in sorted(self.just_started):
            job = self.running.get(job_id)
            if job and job.spec.command and not job.cancelled:
                self._release(job)  # A command was promised a run, so it waits until the store works again.
                job.attempt, job.started_at, job.grant = job.attempt - 1, None, None
                self._enqueue(job)
            elif job:
                self._end(job, Ending("not_started", why))
        return self.just_started

    # What workers say

    def is_current(self, worker: WorkerEntry, report: Report) -> bool:
        job = self.running.get(report.job)
        return bool(job and job.grant and (job.attempt, job.grant.worker) == (report.attempt, worker.spec.id))

    def apply(self, worker: WorkerEntry, report: Report) -> None:
        """Take in a report. One that is late or repeated changes nothing."""
        if report.gone:
            self._journal.send(worker.peer, m.Forget(report.job, report.attempt))
        if not self.is_current(worker, report):
            return
        job = self.running[report.job]
        job.place = report.place or job.place
        if report.gone:
            self._attempt_over(job, report.ending or Ending("crashed", "ended for no known reason"))
            return
        if report.ending:
            job.ending, job.ended_attempt = report.ending, report.attempt
        self._save(job)
        self.followers.notify(job)

    def reconcile(self, worker: WorkerEntry, reports: list[Report]) -> None:
        """Make the master and a returning worker agree, since either may have missed the other's last messages."""
        reported = {report.job for report in reports if self.is_current(worker, report)}
        for report in reports:
            self.apply(worker, report)
        capacity = self._manager.capacity(worker.spec.id)
        for job in [self.running[job] for job in capacity.holdings]:
            preempted = job.spec.id in capacity.preempted
            if job.spec.id in reported:
                if job.cancelled or preempted:
                    self._send_kill(job)
            elif job.cancelled or job.place or job.ended_attempt == job.attempt:
                self._attempt_over(job, Ending("lost", "was lost: its worker no longer knows it"))
            elif preempted:
                self._attempt_over(job, PREEMPTED)
            else:
                self._send_launch(job)

    def lose(self, jobs: list[str], why: str) -> None:
        for job in [self.running[job] for job in jobs]:
            known = job.ending if job.ended_attempt == job.attempt else None
            self._attempt_over(job, known or Ending("lost", f"was lost: {why}"))

    def stop_waiting_for(self, worker: str, only_in_vain: bool = False) -> None:
        """Let the jobs that wait for their files on this worker start afresh on any worker."""
        for job in self._manager.waiting_for(worker, only_in_vain):
            self._take_any_worker(self.queued[job])

    def _take_any_worker(self, job: Job) -> None:
        job.resume_on = ""
        self._save(job)
        self._manager.update_job(job.spec.id)
        self._manager.request_job(self.request_of(job))

    # Time and scheduling

    def schedule(self) -> None:
        if not self._journal.trouble:
            self.start_granted(self._manager.schedule(self._journal.now, self.shares.use_of))
        for waiting in self._just_queued.values():
            if waiting.state == "queued":
                self.followers.notify(waiting)
        self._just_queued.clear()

    def start_granted(self, grants: list[tuple[str, Grant]]) -> None:
        """Start the jobs that the manager has just granted, and end the low jobs that are in their way."""
        if preempted := self._manager.preempt():
            self.preempt_stranded()
        for job, grant in grants:
            self._start(self.queued[job], grant)
        for job, gpu_memory in preempted.items():
            low = self.running[job]
            if gpu_memory > low.gpu_memory_seen:  # Otherwise the job would go straight back beside the high job.
                low.gpu_memory_seen = gpu_memory
                self._save(low)
            self._send_kill(low)

    def preempt_stranded(self) -> None:
        for shared in self.sharing.by_id.values():
            for job in self.sharing.stranded(shared):
                self._manager.preempt_job(job.spec.id)
                self._send_kill(job)

    def expire(self) -> None:
        self.schedule()  # A job must not time out while there is room for it.
        known: dict[ResourceRequest, Reason] = {}
        while self._deadlines and self._deadlines[0][0] <= self._journal.now:
            _, job_id, attempt = heapq.heappop(self._deadlines)
            job = self.queued.get(job_id)
            if job is None or job.attempt != attempt:
                continue
            if job.resume_on:
                self._take_any_worker(job)
            elif not job.spec.command:
                waited = format_duration(job.spec.start_timeout_s)
                self._end(job, Ending("no_room", f"found no room in {waited}: it {self.why_waiting(job, known)}"))
        if len(self._deadlines) > 2 * len(self.queued) + 1000:
            self._deadlines = sorted(entry for entry in self._deadlines if entry[1] in self.queued)

    def why_waiting(self, job: Job, known: dict[ResourceRequest, Reason]) -> str:
        """Say why a queued job waits, completing "It ...". `known` caches the reasons of equal requests."""
        if self._journal.trouble:
            return f"cannot start while {self._journal.trouble}"
        if awaited := self._prerequisites.awaited.get(job.spec.id):
            rest = f" and {len(awaited) - 1} more" if len(awaited) > 1 else ""
            return f"waits for job {next(iter(awaited))}{rest} to succeed"
        if predecessor := self.predecessor(job):
            return f"waits for actor {predecessor.spec.id}, which it replaces, to end"
        group = job.spec.group
        if group and not self._manager.is_waiting(job.spec.id):
            return f"waits for the rest of its group: {len(self._groups[group.id])} of {group.size} ranks have asked"
        request = self.request_of(job)
        shape = request.shape
        if shape not in known:
            reason = self._manager.explain(request)
            holders = _in_use_by([self.running[held] for held in reason.holders], job.program)
            known[shape] = reason._replace(text=reason.text + holders)
        if request.resources != job.spec.resources:
            return f"was preempted for lack of GPU memory, so it now {known[shape].text}"
        return known[shape].text

    def how_running(self, job: Job) -> str:
        """Say what holds up a running job, if anything, completing "It ..."."""
        if not (job.state == "running" and job.grant):
            return ""
        return self._manager.explain_running(job.spec.id, bool(job.place)) or self.sharing.describe(job)

    def validate(self) -> None:
        super().validate()
        self.sharing.validate(self.running)
        groups = [list(members.values()) for members in self._groups.values()]
        partial = {job.spec.id for jobs in groups for job in jobs if job.spec.group and len(jobs) < job.spec.group.size}
        partial |= self._prerequisites.awaited.keys()
        partial |= {job_id for job_id, job in self.queued.items() if self.predecessor(job)}
        assert all(self._is_live(other) for held in self._prerequisites.awaited.values() for other in held)
        assert partial == {job for job in self.queued if not self._manager.is_waiting(job)}
        assert self._manager.waiting_num == len(self.queued) - len(partial)
        assert all(self._is_live(job) for job in self.followers.by_job)

    # Recovery

    def recover(self, stored: list[Job]) -> None:
        self._submitted = max((job.order for job in stored), default=0)
        for job in sorted(stored, key=_order_of_recovery):
            if not job.is_live:
                self._remember_ended(job)
                continue
            self._index_live(job)
            if job.state == "queued":
                self._enqueue(job, save=False)
            else:
                assert job.grant
                self.running[job.spec.id] = job
                left_s = self.request_of(job).time_limit_s - (self._journal.wall - (job.started_at or 0))
                program = job.program or job.spec.id
                self._manager.restore_job(job.spec.id, job.grant, program, self._journal.now + left_s)
                self._accounts.admit_job(job.spec.id, job.attempt, job.user)
                self.shares.resume(job.user, job.grant)
                self.sharing.restore(job)
        self._manager.preempt()  # The preempted jobs' workers are told when they return.
        for job in self.live():
            if job.secrets_file:
                self.cancel(job, "was cancelled, since the master's file with its secret variables is lost")

    # Transitions

    def request_of(self, job: Job) -> ResourceRequest:
        """Return what the job asks of the scheduler. A group's request has the right size, but not its ranks' ids."""
        spec = job.spec
        if spec.group and not job.attempt:
            wanted = replace(spec.resources, has_peers=spec.group.size > 1)
            return ResourceRequest((spec.id,) * spec.group.size, wanted, job.user, job.program, spec.group.per_worker)
        time_limit_s = (spec.command and spec.command.time_limit_s) or math.inf
        return ResourceRequest(
            (spec.id,), job.resources, job.user, job.program, 0, time_limit_s, job.resume_on, spec.prefers_worker
        )

    def _enqueue(self, job: Job, save: bool = True) -> None:
        spec = job.spec
        job.state = "queued"
        self.queued[spec.id] = job
        self.queued_by_user[job.user] += 1
        self._just_queued[spec.id] = job
        if save:
            self._save(job)
        if spec.command and self._prerequisites.hold(spec.id, filter(self._is_live, spec.command.after)):
            return
        if spec.start_timeout_s < math.inf:
            heapq.heappush(self._deadlines, (self._journal.now + spec.start_timeout_s, spec.id, job.attempt))
        if job.resume_on and job.ending and job.ending.cause != "preempted":
            wait_s = max(job.run_s, _LEAST_RETRY_WAIT_S)
            heapq.heappush(self._deadlines, (self._journal.now + wait_s, spec.id, job.attempt))
        if self.predecessor(job):
            return
        request = self.request_of(job)
        if spec.group and not job.attempt:
            members = self._groups.setdefault(spec.group.id, {})
            members[spec.group.rank] = job
            if len(members) < spec.group.size:
                return
            request = request._replace(jobs=tuple(members[rank].spec.id for rank in sorted(members)))
        self._manager.request_job(request)

    def fits_group(self, spec: JobSpec, user: str) -> bool:
        """Whether the job is a rank that its group still lacks, and is like the ranks that have asked so far."""
        if spec.group is None:
            return True
        members = self._groups.get(spec.group.id, {})
        first = next(iter(members.values()), None)
        alike = first is None or (
            first.spec.group is not None
            and (first.user, first.spec.resources) == (user, spec.resources)
            and replace(first.spec.group, rank=spec.group.rank) == spec.group
        )
        return alike and spec.group.rank < spec.group.size and spec.group.rank not in members

    def _start(self, job: Job, grant: Grant) -> None:
        if job.spec.group and not job.attempt:
            self._groups.pop(job.spec.group.id, None)
        worker = self._workers[grant.worker].spec
        self.running[job.spec.id] = self.queued.pop(job.spec.id)
        self.queued_by_user[job.user] -= 1
        self.shares.begin(job.user, grant)
        job.state, job.grant, job.place, job.started_at = "running", grant, None, self._journal.wall
        job.resumes = job.keeps_its_folder and job.storage == worker.storage
        job.hostname, job.storage, job.resume_on = worker.hostname, worker.storage, ""
        job.first_started_at = job.first_started_at or job.started_at
        job.attempt += 1
        self.just_started.add((job.spec.id, job.attempt))
        self._save(job)
        self._send_launch(job)
        # A client that has been told that its actor is queued needs no news before the actor has a route.
        if job.spec.command or job.spec.id in self._just_queued:
            self.followers.notify(job)

    def _send_launch(self, job: Job) -> None:
        assert job.grant
        spec = job.spec
        interface = Interface(concurrency=spec.interface.concurrency)
        brief = replace(spec, resources=job.resources, interface=interface, env=spec.env + job.secrets)
        secret = self._accounts.admit_job(spec.id, job.attempt, job.user)
        launch = m.Launch(brief, job.attempt, job.user, job.grant, secret, self._accounts.call_secret(job.user))
        launch.preempts, launch.resumes = self._manager.preempted_by(job.grant), job.resumes
        self._journal.send(self._workers[job.grant.worker].peer, launch)

    def _send_kill(self, job: Job) -> None:
        assert job.grant
        kill = m.Kill(job.spec.id, job.attempt, job.cancelled, preempted=not job.cancelled)
        self._journal.send(self._workers[job.grant.worker].peer, kill)

    def _attempt_over(self, job: Job, ending: Ending) -> None:
        job.run_s += max(self._journal.wall - (job.started_at or 0), 0)
        if job.cancelled and ending.cause in INTERRUPTIONS:
            ending = replace(ending, cause="cancelled", text=job.cancelled, plain_exit=False)
        if not job.takes_another_attempt(ending):
            self._end(job, ending)
            return
        self._release(job)
        job.ending, job.ended_attempt, job.place = ending, job.attempt, None
        if job.keeps_its_folder and job.spec.command and not job.spec.cwd and job.grant:
            worker = self._workers[job.grant.worker]
            job.resume_on = worker.spec.id if worker.peer and not worker.draining else ""
        self._journal.note("restart", job.spec.id, f"{job.title} {ending.text}, and starts again")
        self._enqueue(job)

    def _release(self, job: Job) -> None:
        was_preempted = self._manager.is_preempted(job.spec.id)
        self._manager.update_job(job.spec.id)
        self._accounts.dismiss_job(job.spec.id)
        if self.running.pop(job.spec.id, None) and job.grant:
            self.shares.end(job.user, job.grant)
            self.sharing.leave(job, 0 if was_preempted else job.grant.cpu)
        elif self.queued.pop(job.spec.id, None):
            self.queued_by_user[job.user] -= 1

    def _end(self, job: Job, ending: Ending) -> None:
        """End the job, and the jobs that cannot start without it. This is a loop, because a chain can be long."""
        doomed = [(job, ending)]
        for job, ending in doomed:
            if not job.is_live:
                continue
            spec, namesakes = job.spec, self.namesakes(job)
            successor = namesakes[1] if len(namesakes) > 1 and namesakes[0] is job else None
            freed = job.grant if job.state == "running" else None
            self._record_end(job, ending)
            if successor:
                self._manager.request_job(self.request_of(successor), inherits=freed)
            if spec.group and not job.attempt:
                doomed += [(member, ending) for member in self._groups.pop(spec.group.id, {}).values()]
            for job_id in self._prerequisites.ended(spec.id, job.state == "succeeded"):
                dependant = self.queued[job_id]
                if job.state == "succeeded":
                    self._manager.request_job(self.request_of(dependant))
                else:
                    doomed.append((dependant, _never_to_start(job)))

    def _record_end(self, job: Job, ending: Ending) -> None:
        self._release(job)
        job.state = _FINAL_STATES.get(ending.cause, "failed")
        job.ending, job.ended_attempt, job.ended_at = ending, job.attempt, self._journal.wall
        job.secrets, job.secrets_file = (), ""
        if not job.spec.command:  # A command keeps its whole spec, for a rerun.
            job.spec = replace(job.spec, interface=Interface(), env=())
        self._save(job)
        self.followers.notify(job)
        if ending.cause != "finished":
            self._journal.note(job.state, job.spec.id, f"{job.title} {ending.text}")
        self.followers.forget_job(job)
        self._unindex_live(job)
        self._remember_ended(job)


def _order_of_recovery(job: Job) -> tuple[bool, float, int]:
    """Waiting jobs come last, since each must find the jobs that it waits for, or the actor that it replaces.

    Grants are restored in the order in which they were made, so that the same low jobs are preempted.
    """
    moment = job.started_at if job.state == "running" else job.ended_at
    return job.state == "queued", moment or 0, job.order


def _in_use_by(holders: list[Job], program: str) -> str:
    """Name the jobs that a request waits for. Its program's own come first, since the program may wait on itself."""
    own = [f"this program's own actor {job.title}" for job in holders if program and job.program == program]
    others = (f"{job.user}'s {job.kind} {job.title}" for job in holders if not program or job.program != program)
    named = list(islice(chain(own, others), 4))
    rest = f" and {len(holders) - 4} more" if len(holders) > 4 else ""
    return f"; in use by {', '.join(named)}{rest}" if named else ""


def _never_to_start(prerequisite: Job) -> Ending:
    outcome = "failed" if prerequisite.state == "failed" else "was cancelled"
    return Ending("cancelled", f"will not start, since job {prerequisite.spec.id}, which it waits for, {outcome}")
