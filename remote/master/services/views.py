"""The master's state, as listings show it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

from msgspec.structs import replace

from remote._version import VERSION
from remote.master.scheduling import memory_pool, queue_order
from remote.master.scheduling.queue import ResourceRequest
from remote.master.scheduling.wait_reasons import Reason
from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.master.state.accounts import Requester
from remote.master.state.cluster_state import ClusterState
from remote.master.state.job import Job
from remote.master.state.job_lifecycle import JobLifecycle
from remote.master.state.members import WorkerEntry
from remote.protocol import messages as m
from remote.protocol import privacy
from remote.protocol.records import HeldValues
from remote.protocol.status import (
    ClientView,
    ClusterView,
    Event,
    GpuView,
    JobView,
    ShareView,
    Total,
    ValuesView,
    WorkerView,
)
from remote.resources import UNIT, as_number

_NO_VALUES = ValuesView()
_LARGEST_SUM = 1 << 62
"""Whatever the workers report, the sum must fit in a message."""


def cluster_view(cluster: ClusterState, query: m.GetStatus, caller: Requester) -> ClusterView:
    jobs = cluster.jobs
    capacities = _capacities(cluster)
    listed = [
        *islice(jobs.running.values(), query.running),
        *_queue_heads(jobs, query.queued),
        *islice(reversed(jobs.ended.values()), query.ended),
    ]
    cpu, gpu, memory = _totals(capacities)
    first = next(queue_order.contenders(cluster.manager.buckets(), capacities, jobs.shares.use_of), None)
    view = ClusterView(
        address=cluster.identity.address,
        monitor_url=cluster.settings.monitor_url,
        version=VERSION,
        cpu=cpu,
        gpu=gpu,
        memory=memory,
        workers=[_worker_view(cluster.workers[capacity.spec.id], capacity) for capacity in capacities],
        clients=_client_views(cluster, query.functions),
        jobs=_job_views(listed, jobs),
        job_counts={"queued": len(jobs.queued), "running": len(jobs.running), **+jobs.ended_by_state},
        events=[_event_view(event, jobs) for event in cluster.journal.events],
        shares=_shares(jobs, first.head.user if first else None),
        latest_rerun=next(reversed(jobs.originals), None),
        resources=_custom_totals(capacities),
    )
    return privacy.cluster_for(view, caller.may_touch)


def _capacities(cluster: ClusterState) -> list[WorkerCapacity]:
    return [cluster.manager.capacity(worker) for worker in cluster.workers]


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


def job_views(listed: Iterable[Job], jobs: JobLifecycle, caller: Requester) -> list[JobView]:
    return [privacy.job_for(job, caller.may_touch) for job in _job_views(listed, jobs)]


def _job_views(listed: Iterable[Job], jobs: JobLifecycle) -> list[JobView]:
    reasons: dict[ResourceRequest, Reason] = {}
    return [_job_view(job, jobs, reasons) for job in listed]


def _shares(jobs: JobLifecycle, first: str | None) -> list[ShareView]:
    running, queued = Counter(job.user for job in jobs.running.values()), +jobs.queued_by_user
    use = {user: jobs.shares.use_of(user) for user in (*jobs.shares.users(), *queued)}
    users, total = sorted(use, key=use.__getitem__), sum(use.values()) or 1
    return [ShareView(user, use[user], use[user] / total, running[user], queued[user], user == first) for user in users]


def explanation(job: Job, cluster: ClusterState, caller: Requester) -> m.Explanation:
    jobs, workers, use_of = cluster.jobs, cluster.workers, cluster.jobs.shares.use_of
    answer = m.Explanation(job_views([job], jobs, caller)[0])
    if job.state == "queued":
        buckets = list(queue_order.contenders(cluster.manager.buckets(), _capacities(cluster), use_of))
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


def _totals(capacities: list[WorkerCapacity]) -> tuple[Total, Total, Total]:
    ready = [capacity for capacity in capacities if not capacity.closed]
    cpu = sum(capacity.spec.cpu for capacity in capacities)
    gpus = [gpu for capacity in capacities for gpu in capacity.gpus.by_uuid.values()]
    usable = [gpu for capacity in ready for gpu in capacity.gpus.by_uuid.values() if not gpu.load.silent]
    return (
        Total(
            total=as_number(cpu),
            free=as_number(sum(capacity.cpus.cpu for capacity in ready)),
            booked=as_number(cpu - sum(capacity.cpus.cpu for capacity in capacities)),
        ),
        Total(
            total=len(gpus),
            free=as_number(sum(UNIT - gpu.gpu_booked for gpu in usable)),
            booked=as_number(sum(gpu.gpu_booked for gpu in gpus)),
        ),
        Total(
            total=memory_pool.totals((capacity.spec, capacity.cpus.memory) for capacity in capacities)[0],
            free=memory_pool.totals((capacity.spec, capacity.cpus.memory) for capacity in ready)[1],
            booked=sum(capacity.spec.memory - capacity.cpus.memory for capacity in capacities),
        ),
    )


def _custom_totals(capacities: list[WorkerCapacity]) -> dict[str, Total]:
    parts: dict[str, tuple[int, int, int]] = {}
    for capacity in capacities:
        for name, unbooked in capacity.cpus.custom.items():
            offered = dict(capacity.spec.custom)[name]
            total, free, booked = parts.get(name, (0, 0, 0))
            parts[name] = total + offered, free + (0 if capacity.closed else unbooked), booked + offered - unbooked
    return {name: Total(*map(as_number, parts[name])) for name in sorted(parts)}


def _worker_view(worker: WorkerEntry, capacity: WorkerCapacity) -> WorkerView:
    spec = worker.spec
    cpu, gpu, memory = _totals([capacity])
    gpus = [
        GpuView(
            index=gpu.spec.index,
            uuid=gpu.spec.uuid,
            model=gpu.spec.model,
            memory=gpu.spec.memory,
            booked=as_number(gpu.gpu_booked),
            memory_booked=gpu.memory_booked,
            memory_outside=gpu.load.outside,
            memory_used=gpu.load.used,
            utilisation=gpu.load.utilisation,
            temperature=gpu.load.temperature,
            jobs=[*gpu.shares, *gpu.lows],
            high=[job for job in gpu.shares if capacity.holdings[job].grant.priority == "high"],
            low=list(gpu.lows),
            throttle=gpu.load.throttle if gpu.shares and gpu.lows else None,
            lost=gpu.load.silent,
        )
        for gpu in capacity.gpus.by_uuid.values()
    ]
    state = "draining" if worker.draining else "unavailable" if capacity.closed else "ready"
    free_slots = max(capacity.idle.slots, 0)
    return WorkerView(
        id=spec.id,
        hostname=spec.hostname,
        pid=spec.pid,
        state=state if worker.peer else "away",
        reason=capacity.closed,
        ip=spec.ip,
        port=spec.port,
        version=spec.version,
        python=spec.python,
        cpu=cpu,
        gpu=gpu,
        memory=memory,
        slots=Total(spec.slots, 0 if capacity.closed else free_slots, spec.slots - free_slots),
        cpu_percent=worker.load.cpu_percent,
        memory_used=worker.load.memory_used,
        gpus=gpus,
        origin=spec.origin,
        ends_at=spec.ends_at,
        unfetched_jobs=worker.load.unfetched_jobs,
        unfetched_bytes=worker.load.unfetched_bytes,
        machine_cpus=worker.load.machine_cpus,
        machine_memory=worker.load.machine_memory,
        resources=_custom_totals([capacity]),
        values=_values_view(worker.load.values),
    )


def _values_view(held: Sequence[HeldValues]) -> ValuesView:
    if not held:
        return _NO_VALUES
    sums = sum(each.count for each in held), sum(each.memory for each in held), sum(each.disk for each in held)
    return ValuesView(*(min(amount, _LARGEST_SUM) for amount in sums))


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
            values=_values_view(values.get(client_id, ())),
            functions=client.functions if with_functions else [],
        )
        for client_id, client in cluster.clients.items()
    ]


def _job_view(job: Job, jobs: JobLifecycle, reasons: dict[ResourceRequest, Reason]) -> JobView:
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
        rerun_of=jobs.originals.get(spec.id),
        plain_exit=bool(ending and ending.plain_exit),
        resources={name: as_number(amount) for name, amount in wanted.custom},
    )
