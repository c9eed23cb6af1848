"""Whose turn it is: the order in which the scheduler will try the requests that can start once there is room."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from remote.master.scheduling.placement import spread
from remote.master.scheduling.queue import Bucket, ResourceRequest
from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.master.state.job import Job
from remote.master.state.job_lifecycle import JobLifecycle

_PRIORITIES = "high", "normal", "low"


def contenders(lanes: Collection[Bucket], books: Collection[WorkerCapacity], jobs: JobLifecycle) -> Iterator[Bucket]:
    """The lanes that wait only for room, in the order of their users' turns, and the low ones last.

    A job that waits for another job, or for the rest of its group, is in no lane.
    """
    ready = [book for book in books if not book.closed]
    use = {user: jobs.shares.use_of(user) for user in {lane.head.user for lane in lanes}}
    fits: dict[ResourceRequest, bool] = {}
    for lane in sorted(lanes, key=lambda lane: (lane.is_low, use[lane.head.user], lane.arrival)):
        shape = lane.head._replace(jobs=("",) * len(lane.head.jobs), user="", program="")
        if shape not in fits:
            fits[shape] = bool(spread(shape, ready, outsiders=True))
        if fits[shape]:
            yield lane


def place(job: Job, lanes: list[Bucket], jobs: JobLifecycle) -> str:
    """Of a waiting job, completing "It ...". `lanes` are the contenders."""
    user = job.user
    own = [lane for lane in lanes if lane.head.user == user]
    requests = sorted(
        (_PRIORITIES.index(request.resources.priority), arrival, request.jobs)
        for lane in own
        for arrival, request in lane.requests.values()
    )
    order = [member for _, _, members in requests for member in members]
    if job.spec.id not in order:
        return "takes no turn in the queue meanwhile"
    low = job.resources.priority == "low"
    users = list(dict.fromkeys(lane.head.user for lane in lanes if lane.is_low == low))
    ahead = users[: users.index(user)]
    if low and not lanes[0].is_low:
        turn = "jobs of higher priority go first"
    elif ahead:
        have_less = jobs.shares.use_of(ahead[-1]) < jobs.shares.use_of(user)
        turn = f"{', '.join(ahead[:5])}{', with less recent use,' if have_less else ''} will go before {user}"
    else:
        turn = f"{user} goes next"
    number = order.index(job.spec.id) + 1
    return f"is number {number} of {user}'s {jobs.queued_by_user[user]} waiting job(s), and {turn}"
