"""The life of jobs, from request to grant to end, restarts included.

queued --grant--> running --gone--> succeeded | failed | cancelled
   ^                 |
   +-----restart-----+
"""

from __future__ import annotations

import heapq
import math
from collections import Counter, OrderedDict, defaultdict

import msgspec

from remote.master.accounts import Accounts, Caller
from remote.master.job import Job
from remote.master.journal import Journal, Refusal
from remote.master.members import Client, Worker
from remote.master.queue import Request
from remote.master.reasons import Reason
from remote.master.worker_manager import WorkerManager
from remote.resources import format_duration
from remote.wire import limits
from remote.wire import messages as m
from remote.wire.records import Cause, Ending, Grant, Interface, JobSpec, JobState, Report, Route

_FINAL_STATES: dict[Cause, JobState] = {"finished": "succeeded", "cancelled": "cancelled"}


class Jobs:
    def __init__(
        self, journal: Journal, manager: WorkerManager, accounts: Accounts, workers: dict[str, Worker]
    ) -> None:
        self._journal, self._manager, self._accounts, self._workers = journal, manager, accounts, workers
        self.queued: OrderedDict[str, Job] = OrderedDict()
        self.running: dict[str, Job] = {}
        self.ended: OrderedDict[str, Job] = OrderedDict()
        self.by_client: dict[str, dict[str, Job]] = {}
        self.blobs_in_use: Counter[str] = Counter()
        self._named: dict[tuple[str, str], Job] = {}
        self._groups: dict[str, dict[int, Job]] = {}
        """The members of each group that is not yet granted, by rank."""
        self._followers: defaultdict[str, dict[Client, None]] = defaultdict(dict)
        self._deadlines: list[tuple[float, str, int]] = []
        self._just_queued: list[Job] = []
        self.just_started: set[tuple[str, int]] = set()
        """Attempts whose grants are not yet stored."""

    def get(self, job: str) -> Job | None:
        return self.running.get(job) or self.queued.get(job) or self.ended.get(job)

    def live(self) -> list[Job]:
        return [*self.running.values(), *self.queued.values()]

    def named(self, user: str, name: str) -> Job | None:
        return self._named.get((user, name))

    def find(self, text: str, caller: Caller) -> Job:
        """The job that a person means by an id, the start of one, or one of their own actors' names."""
        if job := self.get(text) or self.named(caller.user, text):
            return job
        known = [*self.live(), *reversed(self.ended.values())]
        if job := next((job for job in known if job.spec.name == text and job.user == caller.user), None):
            return job
        matches = [job for job in known if len(text) >= 3 and job.spec.id.startswith(text)]
        if len(matches) == 1:
            return matches[0]
        raise Refusal(f"{len(matches)} job ids start with {text!r}" if matches else f"there is no job {text!r}")

    # What clients ask

    def submit(self, spec: JobSpec, client: Client) -> None:
        job = Job(spec, client.user, client.greeting.client, client.program, self._journal.wall)
        self._enter(job)
        self._followers[spec.id][client] = None
        client.follows.add(spec.id)
        self._enqueue(job)
        if spec.group and len(self._groups[spec.group.id]) > 1:
            return  # an earlier rank has passed the check below, which takes long for a big group
        request = self.request_of(job)
        if not spec.patient and self._manager.worker_num and not self._manager.could_ever_fit(request):
            self._end(job, Ending("no_room", f"can never start: it {self._manager.explain(request).text}"))

    def follow(self, job: Job, client: Client) -> None:
        if job.is_live:
            self._followers[job.spec.id][client] = None
            client.follows.add(job.spec.id)
        self._journal.send(client.peer, self._update(job))

    def unfollow_all(self, client: Client) -> None:
        for job in client.follows:
            del self._followers[job][client]
        client.follows.clear()

    def cancel(self, job: Job, why: str) -> None:
        if job.state == "queued":
            self._end(job, Ending("cancelled", why))
        elif job.state == "running":
            job.cancelled = job.cancelled or why
            self._save(job)
            self._send_kill(job)

    def end_all(self, why: str) -> None:
        """For when the workers are told to end everything and will not report back."""
        for job in self.live():
            if job.is_live:
                self._end(job, Ending("cancelled", why))

    def fail_just_started(self, why: str) -> set[tuple[str, int]]:
        """For when their grants cannot be stored. No worker may be told to launch the attempts returned."""
        for job_id, _ in sorted(self.just_started):
            if job := self.running.get(job_id):
                self._end(job, Ending("not_started", why))
        return self.just_started

    # What workers say

    def is_current(self, worker: Worker, report: Report) -> bool:
        job = self.running.get(report.job)
        return bool(job and job.grant and (job.attempt, job.grant.worker) == (report.attempt, worker.spec.id))

    def apply(self, worker: Worker, report: Report) -> None:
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
        self._notify(job)

    def reconcile(self, worker: Worker, reports: list[Report]) -> None:
        """Bring the ledger and a returning worker into line: either may have missed the other's last words."""
        reported = {report.job for report in reports if self.is_current(worker, report)}
        for report in reports:
            self.apply(worker, report)
        for job in [self.running[job] for job in self._manager.book(worker.spec.id).holdings]:
            if job.spec.id in reported:
                if job.cancelled:
                    self._send_kill(job)
            elif job.cancelled or job.place or job.ended_attempt == job.attempt:
                self._attempt_over(job, Ending("lost", "was lost: its worker no longer knows it"))
            else:
                self._send_launch(job)

    def lose(self, jobs: list[str], why: str) -> None:
        for job in [self.running[job] for job in jobs]:
            known = job.ending if job.ended_attempt == job.attempt else None
            self._attempt_over(job, known or Ending("lost", f"was lost: {why}"))

    # Time and scheduling

    def schedule(self) -> None:
        if not self._journal.trouble:
            for job, grant in self._manager.schedule(self._journal.now):
                self._start(self.queued[job], grant)
        for waiting in self._just_queued:
            if waiting.state == "queued":
                self._notify(waiting)
        self._just_queued.clear()

    def expire(self) -> None:
        self.schedule()  # a job does not run out of time while there is room for it
        reasons: dict[Request, Reason] = {}
        while self._deadlines and self._deadlines[0][0] <= self._journal.now:
            _, job_id, attempt = heapq.heappop(self._deadlines)
            if (job := self.queued.get(job_id)) and job.attempt == attempt:
                waited = format_duration(job.spec.start_timeout_s)
                self._end(job, Ending("no_room", f"found no room in {waited}: it {self.why_waiting(job, reasons)}"))
        if len(self._deadlines) > 2 * len(self.queued) + 1000:
            self._deadlines = sorted(entry for entry in self._deadlines if entry[1] in self.queued)

    def why_waiting(self, job: Job, known: dict[Request, Reason]) -> str:
        """`known` lets the caller explain many equal requests at the cost of one."""
        if self._journal.trouble:
            return f"cannot start while {self._journal.trouble}"
        if (group := job.spec.group) and not self._manager.is_waiting(job.spec.id):
            return f"waits for the rest of its group: {len(self._groups[group.id])} of {group.size} ranks have asked"
        request = self.request_of(job)
        shape = request._replace(jobs=("",) * len(request.jobs))
        if shape not in known:
            reason = self._manager.explain(request)
            known[shape] = reason._replace(text=reason.text + self._who_holds(reason, job))
        return known[shape].text

    def _who_holds(self, reason: Reason, job: Job) -> str:
        holders = sorted((self.running[held] for held in reason.holders), key=lambda held: held.program != job.program)
        named = [
            f"{'this program' if held.program == job.program else held.user}'s "
            f"{'own ' if held.program == job.program else ''}actor {held.title}"
            for held in holders[:4]
        ]
        rest = f" and {len(holders) - 4} more" if len(holders) > 4 else ""
        return f"; in use by {', '.join(named)}{rest}" if named else ""

    def validate(self) -> None:
        live = self.live()
        assert all(job.state == "queued" for job in self.queued.values())
        assert all(job.state == "running" for job in self.running.values())
        assert not any(job.is_live for job in self.ended.values())
        groups = [list(members.values()) for members in self._groups.values()]
        partial = {job.spec.id for jobs in groups for job in jobs if job.spec.group and len(jobs) < job.spec.group.size}
        assert partial == {job for job in self.queued if not self._manager.is_waiting(job)}
        assert self._manager.waiting_num == len(self.queued) - len(partial)
        assert sum(map(len, self.by_client.values())) == len(live)
        assert self.blobs_in_use == Counter(digest for job in live for digest in job.spec.blobs)
        assert self._named == {(job.user, job.spec.name): job for job in live if job.spec.name is not None}
        assert all(job in self.queued or job in self.running for job in self._followers)

    # Recovery

    def recover(self, stored: list[Job]) -> None:
        for job in sorted(stored, key=lambda job: job.ended_at or job.submitted_at):
            if not job.is_live:
                self.ended[job.spec.id] = job
                continue
            self._enter(job)
            if job.state == "queued":
                self._enqueue(job)
            else:
                assert job.grant
                self.running[job.spec.id] = job
                self._manager.restore_job(job.spec.id, job.grant, job.program)
                self._accounts.admit_job(job.spec.id, job.attempt, job.user)

    # Transitions

    def request_of(self, job: Job) -> Request:
        """A group's request has the right size here, but not its members' ids."""
        spec = job.spec
        if spec.group and not job.attempt:
            return Request((spec.id,) * spec.group.size, spec.resources, job.user, job.program, spec.group.per_worker)
        return Request((spec.id,), spec.resources, job.user, job.program)

    def _enter(self, job: Job) -> None:
        self.by_client.setdefault(job.client, {})[job.spec.id] = job
        self.blobs_in_use.update(job.spec.blobs)
        if job.spec.name is not None:
            self._named[job.user, job.spec.name] = job

    def _enqueue(self, job: Job) -> None:
        spec = job.spec
        job.state = "queued"
        self.queued[spec.id] = job
        self._just_queued.append(job)
        self._save(job)
        if spec.start_timeout_s < math.inf:
            heapq.heappush(self._deadlines, (self._journal.now + spec.start_timeout_s, spec.id, job.attempt))
        request = self.request_of(job)
        if spec.group and not job.attempt:
            members = self._groups.setdefault(spec.group.id, {})
            members[spec.group.rank] = job
            if len(members) < spec.group.size:
                return
            request = request._replace(jobs=tuple(members[rank].spec.id for rank in sorted(members)))
        self._manager.request_job(request)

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
        job.state, job.grant, job.place, job.started_at = "running", grant, None, self._journal.wall
        job.hostname, job.storage = worker.hostname, worker.storage
        job.attempt += 1
        self.just_started.add((job.spec.id, job.attempt))
        self._save(job)
        self._send_launch(job)
        self._notify(job)

    def _send_launch(self, job: Job) -> None:
        assert job.grant
        spec = job.spec
        brief = msgspec.structs.replace(spec, interface=Interface(concurrency=spec.interface.concurrency))
        secret = self._accounts.admit_job(spec.id, job.attempt, job.user)
        launch = m.Launch(brief, job.attempt, job.user, job.grant, secret, self._accounts.call_secret(job.user))
        self._journal.send(self._workers[job.grant.worker].peer, launch)

    def _send_kill(self, job: Job) -> None:
        assert job.grant
        self._journal.send(self._workers[job.grant.worker].peer, m.Kill(job.spec.id, job.attempt, job.cancelled))

    def _attempt_over(self, job: Job, ending: Ending) -> None:
        if job.cancelled and ending.invites_restart:
            ending = msgspec.structs.replace(ending, cause="cancelled", text=job.cancelled)
        if not (ending.invites_restart and job.attempt <= job.spec.interface.max_restarts):
            self._end(job, ending)
            return
        self._release(job)
        job.ending, job.ended_attempt, job.place = ending, job.attempt, None
        self._journal.note("restart", job.spec.id, f"{job.title} {ending.text}, and starts again")
        self._enqueue(job)

    def _release(self, job: Job) -> None:
        self._manager.update_job(job.spec.id)
        self._accounts.dismiss_job(job.spec.id)
        self.running.pop(job.spec.id, None)
        self.queued.pop(job.spec.id, None)

    def _end(self, job: Job, ending: Ending) -> None:
        spec = job.spec
        self._release(job)
        job.state = _FINAL_STATES.get(ending.cause, "failed")
        job.ending, job.ended_attempt, job.ended_at = ending, job.attempt, self._journal.wall
        job.spec = msgspec.structs.replace(spec, interface=Interface(), env=())
        self._save(job)
        self._notify(job)
        if ending.cause != "finished":
            self._journal.note(job.state, spec.id, f"{job.title} {ending.text}")
        self._forget_live(job)
        self.ended[spec.id] = job
        if len(self.ended) > limits.ENDED_JOBS:
            self._journal.save("jobs", self.ended.popitem(last=False)[0], None)
        if spec.group and not job.attempt:
            for member in self._groups.pop(spec.group.id, {}).values():
                if member.is_live:
                    self._end(member, ending)

    def _forget_live(self, job: Job) -> None:
        spec = job.spec
        for client in self._followers.pop(spec.id, ()):
            client.follows.discard(spec.id)
        del self.by_client[job.client][spec.id]
        if not self.by_client[job.client]:
            del self.by_client[job.client]
        for digest in spec.blobs:
            self.blobs_in_use[digest] -= 1
            if not self.blobs_in_use[digest]:
                del self.blobs_in_use[digest]
        if spec.name is not None:
            del self._named[job.user, spec.name]

    def _save(self, job: Job) -> None:
        self._journal.save("jobs", job.spec.id, job)

    def route(self, job: Job) -> Route | None:
        if job.state == "running" and job.grant and job.place and job.ended_attempt != job.attempt:
            return Route(job.attempt, self._workers[job.grant.worker].spec, job.place)
        return None

    def _update(self, job: Job) -> m.JobUpdate:
        return m.JobUpdate(job.spec.id, job.state, self.route(job), job.ending, job.ended_attempt)

    def _notify(self, job: Job) -> None:
        if followers := self._followers.get(job.spec.id):
            update = self._update(job)
            for client in followers:
                self._journal.send(client.peer, update)
