"""The life of jobs, from request to grant to end, restarts included.

queued --grant--> running --gone--> succeeded | failed | cancelled
   ^                 |
   +-----restart-----+
"""

from __future__ import annotations

import heapq
import math
from collections import Counter, OrderedDict

import msgspec
from msgspec.structs import replace

from remote.master.scheduling.fair_share import FairShare
from remote.master.scheduling.prerequisites import Prerequisites
from remote.master.scheduling.queue import ResourceRequest
from remote.master.scheduling.wait_reasons import Reason, who_holds
from remote.master.state import job_secrets
from remote.master.state.accounts import Accounts
from remote.master.state.ended_jobs import EndedJobs
from remote.master.state.failed_commands import FailedCommands
from remote.master.state.followers import Followers
from remote.master.state.job import Job
from remote.master.state.journal import Journal
from remote.master.state.members import ClientEntry, WorkerEntry
from remote.master.worker_manager import WorkerManager
from remote.protocol import messages as m
from remote.protocol.records import PREEMPTED, Cause, Ending, Grant, Interface, JobSpec, JobState, Report
from remote.protocol.retries import INTERRUPTIONS
from remote.resources import format_duration

_FINAL_STATES: dict[Cause, JobState] = {"finished": "succeeded", "cancelled": "cancelled"}
_LEAST_RETRY_WAIT_S = 60.0
"""A retry waits for the worker with its files as long as it has run so far, since starting afresh costs that much."""


class JobLifecycle:
    def __init__(
        self,
        journal: Journal,
        manager: WorkerManager,
        accounts: Accounts,
        workers: dict[str, WorkerEntry],
        shares: FairShare,
    ) -> None:
        self._journal, self._manager, self._accounts, self._workers = journal, manager, accounts, workers
        self.shares = shares
        self.queued_by_user: Counter[str] = Counter()
        self._prerequisites = Prerequisites()
        self._failed_commands = FailedCommands()
        self._submitted = 0
        self.queued: OrderedDict[str, Job] = OrderedDict()
        self.running: dict[str, Job] = {}
        self.ended = EndedJobs()
        self.by_client: dict[str, dict[str, Job]] = {}
        self.blobs_in_use: Counter[str] = Counter()
        self._named: dict[tuple[str, str], Job] = {}
        self._groups: dict[str, dict[int, Job]] = {}
        """The members of each group that is not yet granted, by rank."""
        self.followers = Followers(journal, workers)
        self._deadlines: list[tuple[float, str, int]] = []
        self._just_queued: dict[str, Job] = {}
        self.just_started: set[tuple[str, int]] = set()
        """Attempts whose grants are not yet stored."""

    def get(self, job: str) -> Job | None:
        return self.running.get(job) or self.queued.get(job) or self.ended.get(job)

    def live(self) -> list[Job]:
        return [*self.running.values(), *self.queued.values()]

    def named(self, user: str, name: str) -> Job | None:
        return self._named.get((user, name))

    # What clients ask

    def submit(self, spec: JobSpec, client: ClientEntry) -> None:
        spec, secrets = job_secrets.set_apart(spec)
        job = Job(spec, client.user, client.greeting.client, client.program, self._journal.wall, secrets=secrets)
        self._admit(job)
        self._enqueue(job)
        if spec.group and len(self._groups[spec.group.id]) > 1:
            return  # an earlier rank has passed the check below, which takes long for a big group
        request = self.request_of(job)
        if not spec.waits_if_unfit and self._manager.worker_num and not self._manager.could_ever_fit(request):
            self._end(job, Ending("no_room", f"can never start: it {self._manager.explain(request).text}"))

    def submit_command(self, job: Job) -> None:
        assert job.spec.command
        self._admit(job)
        self._enqueue(job)
        for other in filter(None, map(self.ended.get, job.spec.command.after)):
            if other.state != "succeeded" and job.is_live:
                self._end(job, _never_to_start(other))

    def replace_failed(self, new: Job) -> None:
        for old in self._failed_commands.replaced_by(new):
            old.replaced = True
            self._save(old)

    def note_reported(self, job: Job) -> None:
        if job.spec.command and job.state in ("failed", "cancelled") and not job.reported:
            job.reported = True
            self._failed_commands.add(job)
            self._save(job)

    def note_rerun(self, job: Job, copy: str) -> None:
        job.rerun_as = copy
        self.ended.originals[copy] = job.spec.id
        self._save(job)

    def cancel(self, job: Job, why: str) -> None:
        if job.state == "queued":
            self._end(job, Ending("cancelled", why))
        elif job.state == "running":
            job.cancelled = job.cancelled or why
            self._save(job)
            self._send_kill(job)

    def end_all(self, why: str) -> None:
        """End the actors, when the workers are told to end everything. Commands go on with the next master."""
        for job in self.live():
            if job.is_live and not job.spec.command:
                self._end(job, Ending("cancelled", why))

    def fail_just_started(self, why: str) -> set[tuple[str, int]]:
        """For when their grants cannot be stored. No worker may be told to launch the attempts returned."""
        for job_id, _ in sorted(self.just_started):
            if (job := self.running.get(job_id)) and job.spec.command and not job.cancelled:
                self._release(job)  # it was promised a run, and waits until the store works again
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
        """Bring the ledger and a returning worker into line: either may have missed the other's last words."""
        reported = {report.job for report in reports if self.is_current(worker, report)}
        for report in reports:
            self.apply(worker, report)
        capacity = self._manager.capacity(worker.spec.id)
        for job in [self.running[job] for job in capacity.holdings]:
            evicted = job.spec.id in capacity.evicted
            if job.spec.id in reported:
                if job.cancelled or evicted:
                    self._send_kill(job)
            elif job.cancelled or job.place or job.ended_attempt == job.attempt:
                self._attempt_over(job, Ending("lost", "was lost: its worker no longer knows it"))
            elif evicted:
                self._attempt_over(job, PREEMPTED)
            else:
                self._send_launch(job)

    def lose(self, jobs: list[str], why: str) -> None:
        for job in [self.running[job] for job in jobs]:
            known = job.ending if job.ended_attempt == job.attempt else None
            self._attempt_over(job, known or Ending("lost", f"was lost: {why}"))

    def stop_waiting_for(self, worker: str, only_in_vain: bool = False) -> None:
        """It will not take them, so the jobs whose checkpoints are there start afresh wherever they can."""
        for job in map(self.queued.__getitem__, self._manager.waiting_for(worker, only_in_vain)):
            self._take_any_worker(job)

    def _take_any_worker(self, job: Job) -> None:
        job.resume_on = ""
        self._save(job)
        self._manager.update_job(job.spec.id)
        self._manager.request_job(self.request_of(job))

    # Time and scheduling

    def schedule(self) -> None:
        if not self._journal.trouble:
            grants = self._manager.schedule(self._journal.now, self.shares.use_of)
            evicted = self._manager.evict()
            for job, grant in grants:
                self._start(self.queued[job], grant)
            for job, gpu_memory in evicted.items():
                low = self.running[job]
                if gpu_memory > low.gpu_memory_seen:  # or it would be put straight back beside the high job
                    low.gpu_memory_seen = gpu_memory
                    self._save(low)
                self._send_kill(low)
        for waiting in self._just_queued.values():
            if waiting.state == "queued":
                self.followers.notify(waiting)
        self._just_queued.clear()

    def expire(self) -> None:
        self.schedule()  # a job does not run out of time while there is room for it
        known: dict[ResourceRequest, Reason] = {}
        while self._deadlines and self._deadlines[0][0] <= self._journal.now:
            _, job_id, attempt = heapq.heappop(self._deadlines)
            if not (job := self.queued.get(job_id)) or job.attempt != attempt:
                continue
            if job.resume_on:
                self._take_any_worker(job)
            elif not job.spec.command:
                waited = format_duration(job.spec.start_timeout_s)
                self._end(job, Ending("no_room", f"found no room in {waited}: it {self.why_waiting(job, known)}"))
        if len(self._deadlines) > 2 * len(self.queued) + 1000:
            self._deadlines = sorted(entry for entry in self._deadlines if entry[1] in self.queued)

    def why_waiting(self, job: Job, known: dict[ResourceRequest, Reason]) -> str:
        """`known` lets the caller explain many equal requests at the cost of one."""
        if self._journal.trouble:
            return f"cannot start while {self._journal.trouble}"
        if awaited := self._prerequisites.awaited.get(job.spec.id):
            rest = f" and {len(awaited) - 1} more" if len(awaited) > 1 else ""
            return f"waits for job {next(iter(awaited))}{rest} to succeed"
        if (group := job.spec.group) and not self._manager.is_waiting(job.spec.id):
            return f"waits for the rest of its group: {len(self._groups[group.id])} of {group.size} ranks have asked"
        request = self.request_of(job)
        shape = request._replace(jobs=("",) * len(request.jobs))
        if shape not in known:
            reason = self._manager.explain(request)
            holders = who_holds([self.running[held] for held in reason.holders], job.program)
            known[shape] = reason._replace(text=reason.text + holders)
        if request.resources != job.spec.resources:
            return f"gave way for want of GPU memory, so it now {known[shape].text}"
        return known[shape].text

    def how_running(self, job: Job) -> str:
        """What there is to say of a job that has not ended, completing "It ..."."""
        if not (job.state == "running" and job.grant):
            return ""
        return self._manager.explain_running(job.spec.id, bool(job.place))

    def validate(self) -> None:
        live = self.live()
        assert all(job.state == "queued" for job in self.queued.values())
        assert all(job.state == "running" for job in self.running.values())
        assert not any(job.is_live for job in self.ended.values())
        groups = [list(members.values()) for members in self._groups.values()]
        partial = {job.spec.id for jobs in groups for job in jobs if job.spec.group and len(jobs) < job.spec.group.size}
        partial |= self._prerequisites.awaited.keys()
        assert +self.queued_by_user == Counter(job.user for job in self.queued.values())
        assert all(
            other in self.queued or other in self.running
            for held in self._prerequisites.awaited.values()
            for other in held
        )
        assert partial == {job for job in self.queued if not self._manager.is_waiting(job)}
        assert self._manager.waiting_num == len(self.queued) - len(partial)
        assert sum(map(len, self.by_client.values())) == len(live)
        pinned = [job.spec.blobs for job in live] + [_kept_blobs(job) for job in self.ended.values()]
        assert self.blobs_in_use == Counter(digest for digests in pinned for digest in digests)
        assert self._named == {(job.user, job.spec.name): job for job in live if job.spec.name is not None}
        assert all(job in self.queued or job in self.running for job in self.followers.by_job)

    # Recovery

    def recover(self, stored: list[Job]) -> None:
        self._submitted = max((job.order for job in stored), default=0)
        for job in sorted(stored, key=_order_of_recovery):
            if not job.is_live:
                self._remember(job)
                continue
            self._enter(job)
            if job.state == "queued":
                self._enqueue(job, save=False)
            else:
                assert job.grant
                self.running[job.spec.id] = job
                left_s = self.request_of(job).time_limit_s - (self._journal.wall - (job.started_at or 0))
                self._manager.restore_job(
                    job.spec.id, job.grant, job.program or job.spec.id, self._journal.now + left_s
                )
                self._accounts.admit_job(job.spec.id, job.attempt, job.user)
                self.shares.resume(job.user, job.grant)
        self._manager.evict()  # their workers are told when they return
        for job in self.live():
            if job.secrets_file:
                self.cancel(job, "was cancelled, since the master's file with its secret variables is lost")

    # Transitions

    def request_of(self, job: Job) -> ResourceRequest:
        """A group's request has the right size here, but not its members' ids."""
        spec = job.spec
        if spec.group and not job.attempt:
            wanted = replace(spec.resources, has_peers=spec.group.size > 1)
            return ResourceRequest((spec.id,) * spec.group.size, wanted, job.user, job.program, spec.group.per_worker)
        time_limit_s = (spec.command and spec.command.time_limit_s) or math.inf
        return ResourceRequest((spec.id,), job.resources, job.user, job.program, 0, time_limit_s, job.resume_on)

    def _admit(self, job: Job) -> None:
        job.order = self._submitted = self._submitted + 1
        self._enter(job)

    def _enter(self, job: Job) -> None:
        self.by_client.setdefault(job.client, {})[job.spec.id] = job
        self.blobs_in_use.update(job.spec.blobs)
        if job.spec.name is not None:
            self._named[job.user, job.spec.name] = job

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
        request = self.request_of(job)
        if spec.group and not job.attempt:
            members = self._groups.setdefault(spec.group.id, {})
            members[spec.group.rank] = job
            if len(members) < spec.group.size:
                return
            request = request._replace(jobs=tuple(members[rank].spec.id for rank in sorted(members)))
        self._manager.request_job(request)

    def _is_live(self, job: str) -> bool:
        return job in self.queued or job in self.running

    def fits_group(self, spec: JobSpec, user: str) -> bool:
        if spec.group is None:
            return True
        members = self._groups.get(spec.group.id, {})
        first = next(iter(members.values()), None)
        alike = first is None or (
            first.spec.group is not None
            and (first.user, first.spec.resources) == (user, spec.resources)
            and msgspec.structs.replace(first.spec.group, rank=spec.group.rank) == spec.group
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
        brief = msgspec.structs.replace(spec, resources=job.resources, interface=interface, env=spec.env + job.secrets)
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
            ending = msgspec.structs.replace(ending, cause="cancelled", text=job.cancelled, plain_exit=False)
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
        self._manager.update_job(job.spec.id)
        self._accounts.dismiss_job(job.spec.id)
        if self.running.pop(job.spec.id, None) and job.grant:
            self.shares.end(job.user, job.grant)
        elif self.queued.pop(job.spec.id, None):
            self.queued_by_user[job.user] -= 1

    def _end(self, job: Job, ending: Ending) -> None:
        """End the job, and those that cannot start without it. A loop, since a chain of them can be long."""
        doomed = [(job, ending)]
        for job, ending in doomed:
            if not job.is_live:
                continue
            spec = job.spec
            self._record_end(job, ending)
            if spec.group and not job.attempt:
                doomed += [(member, ending) for member in self._groups.pop(spec.group.id, {}).values()]
            for dependant in map(self.queued.__getitem__, self._prerequisites.ended(spec.id, job.state == "succeeded")):
                if job.state == "succeeded":
                    self._manager.request_job(self.request_of(dependant))
                else:
                    doomed.append((dependant, _never_to_start(job)))

    def _record_end(self, job: Job, ending: Ending) -> None:
        self._release(job)
        job.state = _FINAL_STATES.get(ending.cause, "failed")
        job.ending, job.ended_attempt, job.ended_at = ending, job.attempt, self._journal.wall
        job.secrets, job.secrets_file = (), ""
        if not job.spec.command:  # a command can be rerun
            job.spec = msgspec.structs.replace(job.spec, interface=Interface(), env=())
        self._save(job)
        self.followers.notify(job)
        if ending.cause != "finished":
            self._journal.note(job.state, job.spec.id, f"{job.title} {ending.text}")
        self._forget_live(job)
        self._remember(job)

    def _remember(self, job: Job) -> None:
        self.blobs_in_use.update(_kept_blobs(job))
        self._failed_commands.add(job)
        if forgotten := self.ended.remember(job):
            self._failed_commands.remove(forgotten)
            self._unpin(_kept_blobs(forgotten))
            self._journal.save("jobs", forgotten.spec.id, None)

    def _unpin(self, digests: list[str]) -> None:
        for digest in digests:
            self.blobs_in_use[digest] -= 1
            if not self.blobs_in_use[digest]:
                del self.blobs_in_use[digest]

    def _forget_live(self, job: Job) -> None:
        spec = job.spec
        self.followers.forget_job(job)
        del self.by_client[job.client][spec.id]
        if not self.by_client[job.client]:
            del self.by_client[job.client]
        self._unpin(spec.blobs)
        if spec.name is not None:
            del self._named[job.user, spec.name]

    def _save(self, job: Job) -> None:
        self._journal.save("jobs", job.spec.id, job)


def _order_of_recovery(job: Job) -> tuple[bool, float, int]:
    """Waiting jobs come last, since each must find the jobs that it waits for.

    Grants are entered as they were made, so that the same low jobs are found to be in their way.
    """
    moment = job.started_at if job.state == "running" else job.ended_at
    return job.state == "queued", moment or 0, job.order


def _kept_blobs(job: Job) -> list[str]:
    """An ended command keeps its environment, for a rerun. Its files, which may be large, stay only in the cache."""
    return [job.spec.command.environment] if job.spec.command and job.spec.command.environment else []


def _never_to_start(prerequisite: Job) -> Ending:
    outcome = "failed" if prerequisite.state == "failed" else "was cancelled"
    return Ending("cancelled", f"will not start, since job {prerequisite.spec.id}, which it waits for, {outcome}")
