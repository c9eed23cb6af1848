"""Answers the questions that users and the monitor ask about the cluster."""

import math

from remote.master.services import monitor_keys, turns, views
from remote.master.state.accounts import Requester
from remote.master.state.cluster_state import ClusterState
from remote.protocol import messages as m
from remote.protocol.error_codes import Refusal
from remote.protocol.records import WorkerSpec


def answer(cluster: ClusterState, caller: Requester, message: m.Message) -> m.Message | None:
    jobs = cluster.jobs
    if isinstance(message, m.Explain | m.GetTurn | m.GetJobs):
        jobs.schedule()  # A job for which there is room must not be shown as waiting.
    match message:
        case m.FindActor():
            job = jobs.named(caller.user, message.name)
            return jobs.followers.describe_actor(job) if job else None
        case m.Explain():
            return views.explanation(jobs.find_one(message.job, caller.user), cluster, caller)
        case m.GetTurn():
            return turns.describe(cluster, caller.user, message.workers)
        case m.FindJobs():
            found = (job for text in message.texts for job in jobs.find_all(text, caller.user, message.classes))
            return m.JobIds(list(dict.fromkeys(job.spec.id for job in found)))
        case m.ListJobs():
            listed = [*(jobs.ended.values() if message.ended else ()), *jobs.live()]
            return m.JobIds([job.spec.id for job in sorted(listed, key=lambda job: job.order)])
        case m.GetJobs():
            return m.JobViews(views.job_views(filter(None, map(jobs.get, message.ids)), jobs, caller))
        case m.GetWorkers():
            return m.Workers(_workers(cluster, message))
        case m.GetMonitorKey():
            return monitor_keys.give_key(cluster.accounts, caller)
        case m.GetViewers():
            return monitor_keys.list_viewers(cluster.accounts, caller)
    raise Refusal("invalid", f"the master takes no {type(message).__name__} message")


def _workers(cluster: ClusterState, query: m.GetWorkers) -> list[WorkerSpec]:
    named = cluster.workers.values() if query.ids is None else map(cluster.workers.get, query.ids)
    found = [worker.spec for worker in named if worker and query.machine in (None, worker.spec.machine)]
    stride = math.ceil(len(found) / query.most) if query.most and found else 1
    return found[int(cluster.journal.wall * 1000) % stride :: stride]
