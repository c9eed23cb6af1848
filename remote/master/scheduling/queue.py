"""Waiting requests, in buckets of equal ones, so that the scheduler need only try the head of each bucket."""

import math
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from remote.resources import Resources

_RESUMING_FIRST = 1 << 60


class ResourceRequest(NamedTuple):
    """A request for one job, or for several equal jobs that must start together."""

    jobs: tuple[str, ...]
    resources: Resources
    user: str = ""
    program: str = ""
    """The client that the job works for, directly or through other actors."""
    per_worker: int = 0
    time_limit_s: float = math.inf
    worker: str = ""
    """The only worker that will do, since the job's checkpoint is there."""
    prefers_worker: str = ""
    """The worker to try first. Requests that differ only in this are equal, and share a bucket."""

    @property
    def shape(self) -> "ResourceRequest":
        """The request without what tells it apart from equal ones."""
        return self._replace(jobs=("",) * len(self.jobs), prefers_worker="")


@dataclass(eq=False)
class Reservation:
    """Workers that are kept for a bucket's head, so that smaller requests cannot starve the head."""

    workers: dict[str, int]
    """For each worker, how many of the head's jobs it is to take."""
    after_order: int
    """Grants up to this `Holding.order` came first. The head may wait on their programs, so those may overtake."""
    timeout_s: float
    expires: float


@dataclass(eq=False)
class Bucket:
    key: tuple[object, ...]
    requests: OrderedDict[str, tuple[int, ResourceRequest]] = field(default_factory=OrderedDict)
    """Each request with its arrival number, by the id of its first job."""
    blocked: bool = False
    """The head did not fit when last tried, so only workers that have changed since can take it."""
    held_back: bool = False
    """Another bucket's reservation stopped the head, and any change at all may end that reservation."""
    reservation: Reservation | None = None

    @property
    def head(self) -> ResourceRequest:
        return next(iter(self.requests.values()))[1]

    @property
    def is_low(self) -> bool:
        return self.head.resources.priority == "low"

    @property
    def arrival(self) -> int:
        return next(iter(self.requests.values()))[0]


class WaitingQueue:
    def __init__(self) -> None:
        self.buckets: dict[tuple[object, ...], Bucket] = {}
        self._places: dict[str, tuple[Bucket, ResourceRequest]] = {}
        self._arrivals = 0

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, job: object) -> bool:
        return job in self._places

    def find(self, job: str) -> tuple[Bucket, ResourceRequest]:
        return self._places[job]

    def add(self, request: ResourceRequest) -> Bucket:
        shape = request.resources, len(request.jobs), request.per_worker, request.time_limit_s, request.worker
        key = request.user, request.program, shape
        bucket = self.buckets.get(key) or self.buckets.setdefault(key, Bucket(key))
        self._arrivals += 1
        # A job that resumes from its checkpoint has waited once already, so it goes before all new jobs.
        bucket.requests[request.jobs[0]] = self._arrivals - (_RESUMING_FIRST if request.worker else 0), request
        for job in request.jobs:
            self._places[job] = bucket, request
        return bucket

    def remove(self, job: str) -> None:
        """Take out the whole request that the job is part of."""
        bucket, request = self._places[job]
        del bucket.requests[request.jobs[0]]
        for member in request.jobs:
            del self._places[member]
        if not bucket.requests:
            del self.buckets[bucket.key]
