"""Tells whose turn is next: for listings, and for programs that give resources up when the turn is another user's."""

import heapq
from collections.abc import Iterator
from itertools import islice

from remote.master.scheduling import queue_order
from remote.master.scheduling.queue import Bucket
from remote.master.state.cluster_state import ClusterState
from remote.protocol import messages as m

_REQUESTS_TOLD = 10
_PERIOD_S = 1.0
_QUESTIONS_PER_S = 50
_WORKERS_PER_QUESTION = 1000
"""Clients ask less often when they are many. Looking at this many workers costs as much as a question does."""


def contenders(cluster: ClusterState) -> Iterator[Bucket]:
    return queue_order.contenders(cluster.manager.buckets(), cluster.manager.capacities(), cluster.jobs.shares.use_of)


def next_user(cluster: ClusterState) -> str | None:
    first = next(contenders(cluster), None)
    return first.head.user if first else None


def describe(cluster: ClusterState, user: str, workers: list[str]) -> m.Turn:
    jobs, shares = cluster.jobs, cluster.jobs.shares
    questions = len(cluster.clients) * (1 + len(cluster.workers) / _WORKERS_PER_QUESTION)
    turn = m.Turn(max(_PERIOD_S, questions / _QUESTIONS_PER_S), any(other != user for other in shares.running_users()))
    turn.draining = [worker.spec.id for worker in map(cluster.workers.get, workers) if worker and worker.draining]
    others_wait = len(jobs.queued) > jobs.queued_by_user[user]
    first = next_user(cluster) if others_wait else None
    if first is not None and first != user and shares.use_of(first) <= shares.use_of(user):
        buckets = (bucket for bucket in cluster.manager.buckets() if bucket.head.user == first)
        heads = (entry for bucket in buckets for entry in islice(bucket.requests.values(), _REQUESTS_TOLD))
        turn.requests = {request.jobs[0]: request.resources for _, request in heapq.nsmallest(_REQUESTS_TOLD, heads)}
        turn.free_cpu = max((each.cpus.cpu for each in cluster.manager.capacities() if not each.closed), default=0)
    return turn
