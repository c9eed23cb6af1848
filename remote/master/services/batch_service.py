"""Takes in batch commands and their reruns. Either all the jobs of one message are queued, or none."""

import math
from collections import deque
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from itertools import takewhile

from msgspec.structs import replace

from remote.master.state.accounts import Requester
from remote.master.state.cluster_state import ClusterState
from remote.master.state.job import Job, split_secrets
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import Interface, JobSpec, Variables


class BatchService:
    def __init__(self, state: ClusterState) -> None:
        self._state, self._journal, self._manager, self._jobs = state, state.journal, state.manager, state.jobs
        self._reruns: deque[tuple[int, m.Copy]] = deque(maxlen=limits.ENDED_COMMANDS)
        """The reruns that a drop folder's watcher may have to deliver, each with its `Job.order`, oldest first."""
        self.unstored: list[str] = []
        """Jobs whose submitters must not hear that they are queued, unless the coming commit succeeds."""

    def submit(self, caller: Requester, message: m.SubmitCommands) -> m.Message:
        """Queue the tasks. Known ones are skipped, so that a submitter may repeat a message."""
        user, template = message.user or caller.user, message.spec
        if user != caller.user and caller.role != "owner":
            raise Refusal("forbidden", f"only the cluster's owner can submit jobs that are charged to {user}")
        if not (template.command and user.isprintable()):
            raise Refusal("invalid", "the request has no command, or no proper user")
        template = replace(template, interface=Interface(), name=None, group=None, constructor=None, code=None)
        template = replace(template, detached=True, waits_if_unfit=True, start_timeout_s=math.inf, follows_client=False)
        template, secrets = split_secrets(template, message.secrets)
        assert template.command
        tasks = {task.id: task for task in message.tasks if self._is_new(task.id, user)}
        specs = [
            replace(template, id=task.id, command=replace(template.command, argv=task.argv, item=task.item))
            for task in tasks.values()
        ]
        if not specs:
            return m.Queued()
        self._check(specs)
        _check_variables(template, secrets)
        if missing := self._state.missing_blobs(template):
            return m.NeedBlobs(template.id, missing)
        names, now = tuple(name for name, _ in secrets), self._journal.wall
        jobs = [Job(spec, user, "", "", now, secrets=secrets, secret_names=names) for spec in specs]
        for job in jobs:
            self._jobs.replace_failed(job)
        return self._enter(jobs)

    def rerun(self, caller: Requester, message: m.Rerun) -> m.Message:
        """Queue copies of ended commands. A copy waits for the live reruns of the jobs that its original waited for."""
        renamed = dict(message.jobs)
        if not len(message.jobs) == len(renamed) == len(set(renamed.values())):
            raise Refusal("invalid", "a job is named twice")
        olds = sorted((self._ended_command(old, caller) for old in renamed), key=lambda job: job.order)
        olds = [old for old in olds if self._is_new(renamed[old.spec.id], old.user)]
        copies: dict[str, Job] = {}
        given, missing = dict(message.secrets), set[bytes]()
        for old in olds:
            assert old.spec.command
            if self._state.missing_blobs(old.spec):
                text = f"the files shipped with job {old.spec.id} are no longer on the master; submit it anew"
                raise Refusal("conflict", text)
            after = tuple(filter(None, (self._successor(other, renamed) for other in old.spec.command.after)))
            command = replace(old.spec.command, after=after, followed=False)
            spec = replace(old.spec, id=renamed[old.spec.id], command=command)
            usable = given if old.user == caller.user else {}  # Nobody's secrets go to another user's job.
            secrets = tuple((name, usable[name]) for name in old.secret_names if name in usable)
            _check_variables(spec, secrets)
            missing |= set(old.secret_names) - dict(secrets).keys()
            copy = Job(spec, old.user, "", "", self._journal.wall, secrets=secrets, secret_names=old.secret_names)
            copy.first_run = old.first_run or old.spec.id
            copies[spec.id] = copy
        ordered = _prerequisites_first({job: copy.spec for job, copy in copies.items()})
        self._check_room(len(copies))
        for old in olds:
            self._jobs.note_rerun(old, renamed[old.spec.id])
        queued = self._enter([copies[job] for job in ordered])
        self.note_reruns(copies.values())
        queued.missing = sorted(name.decode(errors="backslashreplace") for name in missing)
        return queued

    def note_reruns(self, jobs: Iterable[Job]) -> None:
        """Remember the reruns among `jobs` that have shipped files and an item, as a drop folder's jobs do."""
        for job in sorted((job for job in jobs if job.first_run), key=lambda job: job.order):
            item = job.spec.command and job.spec.command.item
            if item and job.spec.bundle:
                self._reruns.append((job.order, m.Copy(job.spec.id, job.first_run, job.user, item[:256])))

    def list_reruns(self, caller: Requester, after_order: int) -> m.Reruns:
        newer = list(takewhile(lambda entry: entry[0] > after_order, reversed(self._reruns)))
        piece = [entry for entry in reversed(newer) if caller.may_touch(entry[1].user)][: limits.JOBS_PER_MESSAGE]
        last = piece or self._reruns
        return m.Reruns([copy for _, copy in piece], last[-1][0] if last else 0)

    def secret_names(self, caller: Requester, message: m.GetSecretNames) -> m.Message:
        return m.SecretNames(sorted({name for job in self._own(caller, message.ids) for name in job.secret_names}))

    def note_reported(self, caller: Requester, message: m.NoteReported) -> None:
        for job in self._own(caller, message.ids):
            self._jobs.note_reported(job)

    def _own(self, caller: Requester, ids: list[str]) -> list[Job]:
        return [job for job in map(self._jobs.get, ids) if job and job.user == caller.user]

    def _successor(self, job_id: str, renamed: dict[str, str]) -> str | None:
        """Return the job that a rerun waits for in place of `job_id`: its latest rerun, unless that has ended."""
        job = self._jobs.get(job_id)
        while job and job.rerun_as and job.spec.id not in renamed:
            job = self._jobs.get(job.rerun_as)
        if job is None:
            return None
        return job.spec.id if job.is_live else renamed.get(job.spec.id)

    def _ended_command(self, job_id: str, caller: Requester) -> Job:
        job = self._jobs.get(job_id)
        if job is None:
            raise Refusal("not_found", f"there is no job {job_id!r}")
        if not caller.may_touch(job.user):
            raise Refusal("forbidden", f"job {job_id} belongs to {job.user}")
        if not job.spec.command:
            raise Refusal("invalid", f"job {job_id} is an actor; only commands can be rerun")
        if job.is_live:
            raise Refusal("conflict", f"job {job_id} is still {job.state}; cancel it first")
        return job

    def _is_new(self, job_id: str, user: str) -> bool:
        known = self._jobs.get(job_id)
        if known and not (known.spec.command and known.user == user):
            raise Refusal("conflict", f"the id {job_id} is taken")
        return known is None

    def _check(self, specs: list[JobSpec]) -> None:
        self._check_room(len(specs))
        first = specs[0]
        assert first.command
        after = first.command.after
        for job in after:
            if not self._jobs.get(job):
                raise Refusal("not_found", f"there is no job {job!r} to wait for")
        if len(after) * len(specs) > limits.PREREQUISITES:
            text = f"jobs times the jobs that they wait for is over the limit of {limits.PREREQUISITES}"
            raise Refusal("invalid", text)
        for spec in specs:
            assert spec.command
            size = sum(len(part) + 8 for part in (*spec.command.argv, spec.command.item))
            if not spec.command.argv or size > limits.COMMAND_BYTES:
                raise Refusal("invalid", f"a command is empty, or over the limit of {limits.COMMAND_BYTES} bytes")

    def _check_room(self, count: int) -> None:
        if why := self._state.why_no_room(count):
            raise Refusal("unavailable", why)

    def _enter(self, jobs: list[Job]) -> m.Queued:
        for job in jobs:
            self._jobs.submit_command(job)
        self.unstored += [job.spec.id for job in jobs]
        if not jobs:
            return m.Queued()
        request = self._jobs.request_of(jobs[0])
        return m.Queued("" if self._manager.could_ever_fit(request) else self._manager.explain(request).text)

    def withdraw_unstored(self, why: str) -> None:
        for job in filter(None, map(self._jobs.get, self.unstored)):
            self._jobs.cancel(job, why)


def _check_variables(spec: JobSpec, secrets: Variables) -> None:
    if sum(len(name) + len(value) + 8 for name, value in spec.env + secrets) + len(spec.cwd) > 2 * limits.ENV_BYTES:
        raise Refusal("invalid", f"the variables are over the limit of {limits.ENV_BYTES} bytes")


def _prerequisites_first(specs: dict[str, JobSpec]) -> list[str]:
    """Sort the jobs so that each follows those that it waits for, which can be reruns newer than itself."""
    graph: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(specs, ()))
    for job, spec in specs.items():
        assert spec.command
        graph.add(job, *filter(specs.__contains__, spec.command.after))
    try:
        return list(graph.static_order())
    except CycleError:
        raise Refusal("invalid", "these jobs wait for each other") from None
