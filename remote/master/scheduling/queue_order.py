"""Whose turn it is: the order in which the scheduler will try the requests that can start once there is room."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from remote.master.scheduling.placement import spread
from remote.master.scheduling.queue import Bucket, ResourceRequest
from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.master.state.job import Job
from remote.master.state.job_lifecycle import JobLifecycle

_PRIORITIES = "high", "normal", "low"


def contenders(
    buckets: Collection[Bucket], capacities: Collection[WorkerCapacity], jobs: JobLifecycle
) -> Iterator[Bucket]:
    """The lanes that wait only for room, in the order of their users' turns, and the low ones last.

    A job that waits for another job, or for the rest of its group, is in no lane.
    """
    ready = [capacity for capacity in capacities if not capacity.closed]
    use = {user: jobs.shares.use_of(user) for user in {bucket.head.user for bucket in buckets}}
    fits: dict[ResourceRequest, bool] = {}
    for bucket in sorted(buckets, key=lambda bucket: (bucket.is_low, use[bucket.head.user], bucket.arrival)):
        shape = bucket.head._replace(jobs=("",) * len(bucket.head.jobs), user="", program="")
        if shape not in fits:
            fits[shape] = bool(spread(shape, ready, outsiders=True))
        if fits[shape]:
            yield bucket


def place(job: Job, buckets: list[Bucket], jobs: JobLifecycle) -> str:
    """Of a waiting job, completing "It ...". `buckets` are the contenders."""
    user = job.user
    own = [bucket for bucket in buckets if bucket.head.user == user]
    requests = sorted(
        (_PRIORITIES.index(request.resources.priority), arrival, request.jobs)
        for bucket in own
        for arrival, request in bucket.requests.values()
    )
    order = [member for _, _, members in requests for member in members]
    if job.spec.id not in order:
        return "takes no turn in the queue meanwhile"
    low = job.resources.priority == "low"
    users = list(dict.fromkeys(bucket.head.user for bucket in buckets if bucket.is_low == low))
    ahead = users[: users.index(user)]
    if low and not buckets[0].is_low:
        place = "jobs of higher priority go first"
    elif ahead:
        have_less = jobs.shares.use_of(ahead[-1]) < jobs.shares.use_of(user)
        place = f"{', '.join(ahead[:5])}{', with less recent use,' if have_less else ''} will go before {user}"
    else:
        place = f"{user} goes next"
    number = order.index(job.spec.id) + 1
    return f"is number {number} of {user}'s {jobs.queued_by_user[user]} waiting job(s), and {place}"
