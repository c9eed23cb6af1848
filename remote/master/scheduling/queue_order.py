"""Whose turn it is: what a grant costs its user, and the order in which the scheduler will try waiting requests."""

from collections.abc import Callable, Collection, Iterator

from remote.master.scheduling.queue import Bucket, ResourceRequest
from remote.master.scheduling.reservations import spread
from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.protocol.records import Grant
from remote.resources import GIB, UNIT

UseOf = Callable[[str], float]
"""Gives a user's recent use, in CPU seconds."""

_PRIORITIES = "high", "normal", "low"
_CPUS_PER_GPU = 10
_GIB_PER_CPU = 8
_LOW_DISCOUNT = 10
_LEAST_WEIGHT = UNIT // 100


def weight(grant: Grant) -> int:
    """Return what a grant counts as for fair share, in parts of a CPU. Even a job that books nothing holds a slot."""
    gpu = sum(share.gpu for share in grant.gpus)
    full = grant.cpu + _CPUS_PER_GPU * gpu + grant.memory * UNIT // (_GIB_PER_CPU * GIB)
    return max(full // _LOW_DISCOUNT if grant.priority == "low" else full, _LEAST_WEIGHT)


def contenders(buckets: Collection[Bucket], workers: Collection[WorkerCapacity], use_of: UseOf) -> Iterator[Bucket]:
    """Yield the buckets that would fit if running jobs ended, in the order of their users' turns, low ones last."""
    ready = [worker for worker in workers if not worker.closed]
    use = {user: use_of(user) for user in {bucket.head.user for bucket in buckets}}
    fits: dict[ResourceRequest, bool] = {}
    for bucket in sorted(buckets, key=lambda bucket: (bucket.is_low, use[bucket.head.user], bucket.arrival)):
        shape = bucket.head.shape._replace(user="", program="")
        if shape not in fits:
            fits[shape] = bool(spread(shape, ready, outsiders=True))
        if fits[shape]:
            yield bucket


def describe_turn(job: str, user: str, queued: int, buckets: list[Bucket], use_of: UseOf) -> str:
    """Say where a job stands among its user's `queued` jobs, completing "It ...". `buckets` are the `contenders`."""
    own = [entry for bucket in buckets if bucket.head.user == user for entry in bucket.requests.values()]
    own.sort(key=lambda entry: (_PRIORITIES.index(entry[1].resources.priority), entry[0]))
    priorities = {member: request.resources.priority for _, request in own for member in request.jobs}
    if job not in priorities:  # For example, the job waits for another job, or for the rest of its group.
        return "takes no turn in the queue meanwhile"
    low = priorities[job] == "low"
    users = list(dict.fromkeys(bucket.head.user for bucket in buckets if bucket.is_low == low))
    ahead = users[: users.index(user)]
    if low and not buckets[0].is_low:
        turn = "jobs of higher priority go first"
    elif ahead:
        have_less = use_of(ahead[-1]) < use_of(user)
        turn = f"{', '.join(ahead[:5])}{', with less recent use,' if have_less else ''} will go before {user}"
    else:
        turn = f"{user} goes next"
    return f"is number {list(priorities).index(job) + 1} of {user}'s {queued} waiting job(s), and {turn}"
