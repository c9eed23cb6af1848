"""Commands, as they are handed in: checked as a whole, so that either all of a message's jobs are queued or none."""

from __future__ import annotations

import math
from collections.abc import Container
from graphlib import CycleError, TopologicalSorter

from msgspec.structs import replace

from remote.master.state import job_secrets
from remote.master.state.accounts import Requester
from remote.master.state.job import Job
from remote.master.state.job_lifecycle import JobLifecycle
from remote.master.state.journal import Journal
from remote.master.state.rerun_list import RerunList
from remote.master.worker_manager import WorkerManager
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import Interface, JobSpec, Variables


class BatchService:
    def __init__(self, journal: Journal, manager: WorkerManager, jobs: JobLifecycle, blobs: Container[str]) -> None:
        self._journal, self._manager, self._jobs, self._blobs = journal, manager, jobs, blobs
        self.reruns = RerunList()
        self.unstored: list[str] = []
        """Jobs whose submitters must not hear that they are queued, unless the coming commit succeeds."""

    def submit(self, caller: Requester, message: m.SubmitCommands) -> m.Message:
        """Tasks that are known already are passed over, so that a submitter may repeat itself."""
        user, template = message.user or caller.user, message.spec
        if user != caller.user and caller.role != "owner":
            raise Refusal("forbidden", f"only the cluster's owner can submit jobs that are charged to {user}")
        if not (template.command and user.isprintable()):
            raise Refusal("invalid", "the request has no command, or no proper user")
        template = replace(
            template, interface=Interface(), name=None, group=None, constructor=None, detached=True, waits_if_unfit=True
        )
        template = replace(template, start_timeout_s=math.inf, code=None, follows_client=False)
        template, secrets = job_secrets.set_apart(template, message.secrets)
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
        if missing := self._missing_blobs(template):
            return m.NeedBlobs(template.id, missing)
        names, now = tuple(name for name, _ in secrets), self._journal.wall
        jobs = [Job(spec, user, "", "", now, secrets=secrets, secret_names=names) for spec in specs]
        for job in jobs:
            self._jobs.replace_failed(job)
        return self._enter(jobs)

    def rerun(self, caller: Requester, message: m.Rerun) -> m.Message:
        """A job that waited for another waits for that one's rerun, if it has one that is not over."""
        renamed = dict(message.jobs)
        if not len(message.jobs) == len(renamed) == len(set(renamed.values())):
            raise Refusal("invalid", "a job is named twice")
        olds = sorted((self._ended_command(old, caller) for old in renamed), key=lambda job: job.order)
        olds = [old for old in olds if self._is_new(renamed[old.spec.id], old.user)]
        fresh: dict[str, Job] = {}
        given, missing = dict(message.secrets), set[bytes]()
        for old in olds:
            assert old.spec.command
            if self._missing_blobs(old.spec):
                raise Refusal(
                    "conflict", f"the files shipped with job {old.spec.id} are no longer on the master; submit it anew"
                )
            after = tuple(filter(None, (self._successor(other, renamed) for other in old.spec.command.after)))
            command = replace(old.spec.command, after=after, followed=False)
            spec = replace(old.spec, id=renamed[old.spec.id], command=command)
            secrets = tuple(
                (name, given[name]) for name in old.secret_names if name in given and old.user == caller.user
            )
            _check_variables(spec, secrets)
            missing |= set(old.secret_names) - dict(secrets).keys()
            fresh[spec.id] = Job(
                spec, old.user, "", "", self._journal.wall, secrets=secrets, secret_names=old.secret_names
            )
            fresh[spec.id].first_run = old.first_run or old.spec.id
        ordered = _prerequisites_first({job: copy.spec for job, copy in fresh.items()})
        self._check_room(len(fresh))
        for old in olds:
            self._jobs.note_rerun(old, renamed[old.spec.id])
        queued = self._enter([fresh[job] for job in ordered])
        self.reruns.add(fresh.values())
        queued.missing = sorted(name.decode(errors="backslashreplace") for name in missing)
        return queued

    def secret_names(self, caller: Requester, message: m.GetSecretNames) -> m.Message:
        return m.SecretNames(sorted({name for job in self._own(caller, message.ids) for name in job.secret_names}))

    def note_reported(self, caller: Requester, message: m.NoteReported) -> None:
        for job in self._own(caller, message.ids):
            self._jobs.note_reported(job)

    def _own(self, caller: Requester, ids: list[str]) -> list[Job]:
        return [job for job in map(self._jobs.get, ids) if job and job.user == caller.user]

    def _successor(self, job_id: str, renamed: dict[str, str]) -> str | None:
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
        if unknown := next((job for job in after if not self._jobs.get(job)), None):
            raise Refusal("not_found", f"there is no job {unknown!r} to wait for")
        if len(after) * len(specs) > limits.PREREQUISITES:
            raise Refusal(
                "invalid", f"jobs times the jobs that they wait for is over the limit of {limits.PREREQUISITES}"
            )
        for spec in specs:
            assert spec.command
            if (
                not spec.command.argv
                or sum(len(part) + 8 for part in (*spec.command.argv, spec.command.item)) > limits.COMMAND_BYTES
            ):
                raise Refusal("invalid", f"a command is empty, or over the limit of {limits.COMMAND_BYTES} bytes")

    def _check_room(self, count: int) -> None:
        if self._journal.trouble:
            raise Refusal("unavailable", self._journal.trouble)
        if len(self._jobs.queued) + count > limits.QUEUED_JOBS:
            raise Refusal("unavailable", f"the queue is at its limit of {limits.QUEUED_JOBS} waiting jobs")

    def _missing_blobs(self, spec: JobSpec) -> list[str]:
        return [digest for digest in spec.blobs if digest not in self._jobs.blobs_in_use and digest not in self._blobs]

    def _enter(self, jobs: list[Job]) -> m.Queued:
        for job in jobs:
            self._jobs.submit_command(job)
        self.unstored += [job.spec.id for job in jobs]
        if jobs and not self._manager.could_ever_fit(request := self._jobs.request_of(jobs[0])):
            return m.Queued(self._manager.explain(request).text)
        return m.Queued()

    def withdraw_unstored(self, why: str) -> None:
        for job in filter(None, map(self._jobs.get, self.unstored)):
            self._jobs.cancel(job, why)


def _check_variables(spec: JobSpec, secrets: Variables) -> None:
    if sum(len(name) + len(value) + 8 for name, value in spec.env + secrets) + len(spec.cwd) > 2 * limits.ENV_BYTES:
        raise Refusal("invalid", f"the variables are over the limit of {limits.ENV_BYTES} bytes")


def _prerequisites_first(specs: dict[str, JobSpec]) -> list[str]:
    """A job can be older than the rerun that it waits for, and must still be queued after it."""
    graph: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(specs, ()))
    for job, spec in specs.items():
        assert spec.command
        graph.add(job, *filter(specs.__contains__, spec.command.after))
    try:
        return list(graph.static_order())
    except CycleError:
        raise Refusal("invalid", "these jobs wait for each other") from None
