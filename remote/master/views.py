"""The master's state, as listings show it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING

from remote._version import VERSION
from remote.master.accounts import Caller
from remote.master.job import Job
from remote.master.jobs import Jobs
from remote.master.members import Client, Worker
from remote.master.queue import Request
from remote.master.reasons import Reason
from remote.master.worker_book import WorkerBook
from remote.resources import as_number
from remote.wire import messages as m
from remote.wire.status import CardView, ClientView, ClusterView, JobView, ShareView, Total, WorkerView

if TYPE_CHECKING:
    from remote.master.cluster import Cluster


def cluster_view(cluster: Cluster, query: m.GetStatus) -> ClusterView:
    jobs = cluster.jobs
    books = [cluster.manager.book(worker) for worker in cluster.workers]
    listed = [
        *islice(jobs.running.values(), query.running),
        *_queue_heads(jobs, query.queued),
        *islice(reversed(jobs.ended.values()), query.ended),
    ]
    cpu, gpu, memory = _totals(books)
    return ClusterView(
        address=cluster.identity.address,
        monitor_url=cluster.settings.monitor_url,
        version=VERSION,
        cpu=cpu,
        gpu=gpu,
        memory=memory,
        workers=[_worker_view(cluster.workers[book.spec.id], book) for book in books],
        clients=[_client_view(client, jobs) for client in cluster.clients.values()],
        jobs=job_views(listed, jobs),
        job_counts={"queued": len(jobs.queued), "running": len(jobs.running), **+jobs.ended.counts},
        events=list(cluster.journal.events),
        shares=_shares(jobs),
    )


def _queue_heads(jobs: Jobs, count: int) -> list[Job]:
    """The oldest waiting jobs, and a few of each user whose jobs are all further back, since those may go first."""
    queued = iter(jobs.queued.values())
    listed = list(islice(queued, count))
    seen = {job.user for job in listed}
    wanted = +Counter({user: min(many, count, 100) for user, many in jobs.queued_by_user.items() if user not in seen})
    left = wanted.total()
    for job in queued if left else ():
        if wanted.get(job.user):
            listed.append(job)
            wanted[job.user] -= 1
            if not (left := left - 1):
                break
    return listed


def job_views(listed: Iterable[Job], jobs: Jobs) -> list[JobView]:
    reasons: dict[Request, Reason] = {}
    return [_job_view(job, jobs, reasons) for job in listed]


def _shares(jobs: Jobs) -> list[ShareView]:
    running, queued = Counter(job.user for job in jobs.running.values()), +jobs.queued_by_user
    use = {user: jobs.shares.use_of(user) for user in (*jobs.shares.users(), *queued)}
    users, total = sorted(use, key=use.__getitem__), sum(use.values()) or 1
    first = next((user for user in users if queued[user]), None)
    return [ShareView(user, use[user], use[user] / total, running[user], queued[user], user == first) for user in users]


def _turn(job: Job) -> int:
    return ("high", "normal", "low").index(job.spec.resources.priority)


def _place(job: Job, jobs: Jobs) -> str:
    own = sorted((other for other in jobs.queued.values() if other.user == job.user), key=_turn)
    number = next(position for position, other in enumerate(own, 1) if other is job)
    waiting = [share.user for share in _shares(jobs) if share.queued]
    ahead = waiting[: waiting.index(job.user)]
    turn = (
        f"{', '.join(ahead[:5])}, with less recent use, will go before {job.user}" if ahead else f"{job.user} goes next"
    )
    return f"is number {number} of {job.user}'s {jobs.queued_by_user[job.user]} waiting job(s), and {turn}"


def explanation(job: Job, jobs: Jobs, workers: dict[str, Worker], caller: Caller) -> m.Explanation:
    answer = m.Explanation(_job_view(job, jobs, {}), place=_place(job, jobs) if job.state == "queued" else "")
    if caller.may_touch(job.user):
        answer.command = list(job.spec.command.argv) if job.spec.command else []
        answer.stderr = job.ending.stderr if job.ending else ""
        answer.log_offset = job.place.log_offset if job.place else 0
        if job.grant:
            alike = (worker for worker in workers.values() if worker.spec.storage == job.storage)
            holder = workers.get(job.grant.worker) or next(alike, None)
            answer.holder = holder.spec if holder else None
    return answer


def _totals(books: list[WorkerBook]) -> tuple[Total, Total, Total]:
    return (
        Total(as_number(sum(book.spec.cpu for book in books)), as_number(sum(book.cpus.cpu for book in books))),
        Total(sum(len(book.spec.cards) for book in books), as_number(sum(book.gpus.free for book in books))),
        Total(sum(book.spec.memory for book in books), sum(book.cpus.memory for book in books)),
    )


def _worker_view(worker: Worker, book: WorkerBook) -> WorkerView:
    spec = worker.spec
    cpu, gpu, memory = _totals([book])
    cards = [
        CardView(
            index=page.card.index,
            uuid=page.card.uuid,
            model=page.card.model,
            memory=page.card.memory,
            booked=as_number(page.gpu_booked),
            memory_booked=page.memory_booked,
            memory_outside=page.load.outside,
            memory_used=page.load.used,
            utilisation=page.load.utilisation,
            temperature=page.load.temperature,
            jobs=[*page.shares, *page.lows],
            high=[job for job in page.shares if book.holdings[job].grant.priority == "high"],
            low=list(page.lows),
            throttle=page.load.throttle if page.shares and page.lows else None,
        )
        for page in book.gpus.books.values()
    ]
    state = "away" if not worker.peer else "draining" if worker.draining else "unavailable" if book.closed else "ready"
    return WorkerView(
        id=spec.id,
        hostname=spec.hostname,
        pid=spec.pid,
        state=state,
        reason=book.closed,
        ip=spec.ip,
        port=spec.port,
        version=spec.version,
        python=spec.python,
        cpu=cpu,
        gpu=gpu,
        memory=memory,
        slots=Total(spec.slots, max(book.idle.slots, 0)),
        cpu_percent=worker.load.cpu_percent,
        memory_used=worker.load.memory_used,
        cards=cards,
        origin=spec.origin,
        ends_at=spec.ends_at,
        unfetched_jobs=worker.load.unfetched_jobs,
        unfetched_bytes=worker.load.unfetched_bytes,
    )


def _client_view(client: Client, jobs: Jobs) -> ClientView:
    said = client.greeting
    actors = len(jobs.by_client.get(said.client, ()))
    return ClientView(said.client, client.user, said.hostname, said.pid, said.script, client.connected_at, actors)


def _job_view(job: Job, jobs: Jobs, reasons: dict[Request, Reason]) -> JobView:
    spec, wanted = job.spec, job.spec.resources
    ending = job.ending if job.ended_attempt == job.attempt and job.state != "queued" else None
    placed = job.grant is not None and job.state != "queued"
    if job.state == "queued":
        reason = jobs.why_waiting(job, reasons)
    else:
        reason = ending.text if ending else job.cancelled or jobs.how_running(job)
    return JobView(
        id=spec.id,
        kind=job.kind,
        name=spec.name or spec.label,
        user=job.user,
        state=job.state,
        worker=job.grant.worker if job.grant and placed else None,
        pid=job.place.pid if job.place else None,
        reason=reason,
        client=job.client or None,
        hostname=job.hostname if placed else None,
        n_cpu=as_number(wanted.cpu),
        n_gpu=as_number(sum(share.gpu for share in job.grant.cards) if job.grant else wanted.gpu),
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
    )
