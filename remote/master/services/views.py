"""Jobs as listings show them, with the reasons for which they wait."""

from collections.abc import Iterable

from remote.master.scheduling import queue_order
from remote.master.scheduling.queue import ResourceRequest
from remote.master.scheduling.wait_reasons import Reason
from remote.master.services import turns
from remote.master.state.accounts import Requester
from remote.master.state.cluster_state import ClusterState
from remote.master.state.job import Job
from remote.master.state.job_lifecycle import JobLifecycle
from remote.protocol import messages as m
from remote.protocol import privacy
from remote.protocol.records import Ending
from remote.protocol.status import JobView
from remote.resources import as_number


class JobViewMaker:
    """Makes the views of one listing. A job may be a copy that was made before the job moved on."""

    def __init__(self, jobs: JobLifecycle, caller: Requester) -> None:
        self._jobs, self._may_touch = jobs, caller.may_touch
        self.reasons: dict[ResourceRequest, Reason] = {}
        """Why requests wait. Finding that out is slow, so equal requests share it."""

    def view(self, job: Job) -> JobView:
        return privacy.job_for(self._full_view(job), self._may_touch)

    def _reason(self, job: Job, ending: Ending | None) -> str:
        jobs = self._jobs
        if job.state == "queued":
            present = jobs.queued.get(job.spec.id)
            return jobs.why_waiting(present, self.reasons) if present else "has just left the queue"
        if ending or job.cancelled:
            return ending.text if ending else job.cancelled
        present = jobs.running.get(job.spec.id)
        return jobs.how_running(present) if present else ""

    def _full_view(self, job: Job) -> JobView:
        spec, wanted = job.spec, job.spec.resources
        ending = job.ending if job.ended_attempt == job.attempt and job.state != "queued" else None
        placed = job.grant is not None and job.state != "queued"
        return JobView(
            id=spec.id,
            kind=job.kind,
            name=spec.name or spec.label,
            user=job.user,
            state=job.state,
            worker=job.grant.worker if job.grant and placed else None,
            pid=job.place.pid if job.place else None,
            reason=self._reason(job, ending),
            client=job.client or None,
            hostname=job.hostname if placed else None,
            n_cpu=as_number(wanted.cpu),
            n_gpu=as_number(sum(share.gpu for share in job.grant.gpus) if job.grant else wanted.gpu),
            gpu_memory=wanted.gpu_memory,
            max_memory=wanted.memory,
            gpus=list(job.place.gpus) if job.place else [],
            attempts=job.attempt,
            exit_code=ending.exit_code if ending else None,
            signal=ending.signal if ending else None,
            submitted_at=job.submitted_at,
            started_at=job.started_at,
            ended_at=job.ended_at,
            item=spec.command.item.decode(errors="backslashreplace") or None if spec.command else None,
            time_limit=spec.command.time_limit_s or None if spec.command else None,
            rerun_as=job.rerun_as or None,
            priority=wanted.priority,
            preemptions=job.preemptions,
            first_started_at=job.first_started_at or job.started_at,
            run_s=job.run_s,
            rerun_of=self._jobs.originals.get(spec.id),
            plain_exit=bool(ending and ending.plain_exit),
            resources={name: as_number(amount) for name, amount in wanted.custom},
        )


def job_views(listed: Iterable[Job], jobs: JobLifecycle, caller: Requester) -> list[JobView]:
    return list(map(JobViewMaker(jobs, caller).view, listed))


def explanation(job: Job, cluster: ClusterState, caller: Requester) -> m.Explanation:
    jobs, workers, use_of = cluster.jobs, cluster.workers, cluster.jobs.shares.use_of
    answer = m.Explanation(job_views([job], jobs, caller)[0])
    if job.state == "queued":
        buckets = list(turns.contenders(cluster))
        answer.place = queue_order.describe_turn(job.spec.id, job.user, jobs.queued_by_user[job.user], buckets, use_of)
    if caller.may_touch(job.user):
        answer.command = list(job.spec.command.argv) if job.spec.command else []
        answer.stderr = job.ending.stderr if job.ending else ""
        answer.log_offset = job.place.log_offset if job.place else 0
        if job.grant:
            alike = (worker for worker in workers.values() if worker.spec.storage == job.storage)
            holder = workers.get(job.grant.worker) or next(alike, None)
            answer.holder = holder.spec if holder else None
    return answer
