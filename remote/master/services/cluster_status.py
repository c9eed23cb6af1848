"""Answers `GetStatus`. A long answer is made and sent in parts, so that it never holds the master up.

Which workers and jobs are listed, the jobs' states and all counts are those of one moment. Only the workers' figures
and the jobs' reasons are read a little later.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from msgspec.structs import replace

from remote._version import VERSION
from remote.master.services import turns
from remote.master.services.views import JobViewMaker
from remote.master.services.worker_views import WorkerViewMaker, values_view
from remote.master.state import long_tasks
from remote.master.state.accounts import Requester
from remote.master.state.cluster_state import ClusterState
from remote.master.state.job import Job
from remote.master.state.job_lifecycle import JobLifecycle
from remote.protocol import messages as m
from remote.protocol import privacy
from remote.protocol.records import HeldValues
from remote.protocol.status import ClientView, ClusterView, Event, ShareView, Total
from remote.transport.listener import Peer

log = logging.getLogger(__name__)


def send(cluster: ClusterState, caller: Requester, query: m.GetStatus, peer: Peer, ref: int) -> long_tasks.Steps:
    cluster.jobs.schedule()  # A job for which there is room must not be shown as waiting.
    try:
        view, effort = privacy.cluster_for(_outline(cluster, query), caller.may_touch), 0
        for spent in _fill_in(view, cluster, query, caller):
            effort += spent
            if effort >= long_tasks.STEP:
                cluster.journal.send(peer, m.StatusPart(view.workers, view.jobs), ref)
                view.workers, view.jobs, effort = [], [], 0
                yield
        cluster.journal.send(peer, m.Status(view), ref)
    except Exception as error:  # A listing changes nothing, so its error need not end the master.
        log.exception("failed to make a listing")
        cluster.journal.send(peer, m.Refused("internal", f"the request failed: {error!r}"), ref)


def _outline(cluster: ClusterState, query: m.GetStatus) -> ClusterView:
    """Return the view without its workers, their totals and its jobs."""
    jobs, nothing = cluster.jobs, Total(0, 0)
    return ClusterView(
        address=cluster.identity.address,
        monitor_url=cluster.settings.monitor_url,
        version=VERSION,
        cpu=nothing,
        gpu=nothing,
        memory=nothing,
        workers=[],
        clients=_client_views(cluster, query.functions),
        jobs=[],
        job_counts={"queued": len(jobs.queued), "running": len(jobs.running), **+jobs.ended_by_state},
        events=[_event_view(event, jobs) for event in cluster.journal.events],
        shares=_shares(jobs, turns.next_user(cluster)),
        latest_rerun=next(reversed(jobs.originals), None),
    )


def _fill_in(view: ClusterView, cluster: ClusterState, query: m.GetStatus, caller: Requester) -> Iterator[int]:
    """Add the rows and the totals to `view`, and yield the effort that each row has taken."""
    jobs, job_views, worker_views = cluster.jobs, JobViewMaker(cluster.jobs, caller), WorkerViewMaker()
    workers = list(cluster.workers.values()) if query.workers else []
    capacities = cluster.manager.capacities() if query.workers else []
    running = list(map(replace, islice(jobs.running.values(), query.running)))
    queued = list(map(replace, _queue_heads(jobs, query.queued)))
    ended = list(islice(reversed(jobs.ended.values()), query.ended))
    queued_views = []
    for job in queued:  # These come first, since the head of a busy queue is soon gone.
        known = len(job_views.reasons)
        queued_views.append(job_views.view(job))
        yield 1 + (len(job_views.reasons) - known) * len(cluster.workers)
    for worker, capacity in zip(workers, capacities, strict=True):
        view.workers.append(worker_views.view(worker, capacity))
        yield 1 + len(worker.spec.gpus) // 2
    yield from worker_views.sum_up_memory()
    view.cpu, view.gpu, memory = worker_views.cpu.in_units(), worker_views.gpu.in_units(), worker_views.memory
    view.memory = Total(memory.total, memory.free, memory.booked)
    view.resources = {name: worker_views.custom[name].in_units() for name in sorted(worker_views.custom)}
    for job_view in chain(map(job_views.view, running), queued_views, map(job_views.view, ended)):
        view.jobs.append(job_view)
        yield 1


def _event_view(event: Event, jobs: JobLifecycle) -> Event:
    job = jobs.get(event.subject)
    return replace(event, user=job.user) if job else event


def _queue_heads(jobs: JobLifecycle, count: int) -> list[Job]:
    """Return the oldest waiting jobs, and a few of each user who has none among them, since those may go first."""
    queued = iter(jobs.queued.values())
    listed = list(islice(queued, count))
    seen = {job.user for job in listed}
    wanted = +Counter({user: min(many, count, 100) for user, many in jobs.queued_by_user.items() if user not in seen})
    total = len(listed) + wanted.total()
    for job in queued:
        if len(listed) == total:
            break
        if wanted.get(job.user):
            listed.append(job)
            wanted[job.user] -= 1
    return listed


def _shares(jobs: JobLifecycle, first: str | None) -> list[ShareView]:
    running, queued = Counter(job.user for job in jobs.running.values()), +jobs.queued_by_user
    use = {user: jobs.shares.use_of(user) for user in (*jobs.shares.users(), *queued)}
    users, total = sorted(use, key=use.__getitem__), sum(use.values()) or 1
    return [ShareView(user, use[user], use[user] / total, running[user], queued[user], user == first) for user in users]


def _client_views(cluster: ClusterState, with_functions: bool) -> list[ClientView]:
    values: dict[str, list[HeldValues]] = {}
    for worker in cluster.workers.values():
        for held in worker.load.values:
            values.setdefault(held.client, []).append(held)
    return [
        ClientView(
            id=client_id,
            user=client.user,
            hostname=client.greeting.hostname,
            pid=client.greeting.pid,
            script=client.greeting.script,
            connected_at=client.connected_at,
            actors=len(cluster.jobs.by_client.get(client_id, ())),
            values=values_view(values.get(client_id, ())),
            functions=client.functions if with_functions else [],
        )
        for client_id, client in cluster.clients.items()
    ]
