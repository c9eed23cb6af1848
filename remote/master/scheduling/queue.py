"""Waiting requests, in lanes of equal ones, so that only each lane's head need be tried."""

from __future__ import annotations

import math
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from remote.resources import Resources

_HEAD_START = 1 << 60


class ResourceRequest(NamedTuple):
    """Room for one job, or for several equal ones that must start together."""

    jobs: tuple[str, ...]
    resources: Resources
    user: str = ""
    program: str = ""
    """The client that the job works for, directly or through other actors."""
    per_worker: int = 0
    time_limit_s: float = math.inf
    worker: str = ""
    """The only worker that will do, since the job's checkpoint is there."""


@dataclass(eq=False)
class Reservation:
    """Workers kept for a lane's head, so that smaller requests cannot starve it."""

    workers: dict[str, int]
    """How many of the head's jobs each is to take."""
    after_order: int
    """Grants up to this one were there first. The head may be waiting on their programs, so those can pass it."""
    timeout_s: float
    expires: float


@dataclass(eq=False)
class Bucket:
    key: tuple[object, ...]
    requests: OrderedDict[str, tuple[int, ResourceRequest]] = field(default_factory=OrderedDict)
    blocked: bool = False
    """The head did not fit when last tried, so only workers that have changed since can take it."""
    held_back: bool = False
    """A reservation stood in the head's way, and any change at all may lift that."""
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
        key = (
            request.user,
            request.program,
            request.resources,
            len(request.jobs),
            request.per_worker,
            request.time_limit_s,
            request.worker,
        )
        bucket = self.buckets.get(key) or self.buckets.setdefault(key, Bucket(key))
        self._arrivals += 1
        # A job that goes on from its checkpoint has had its turn, and takes the room back before later jobs do.
        bucket.requests[request.jobs[0]] = self._arrivals - (_HEAD_START if request.worker else 0), request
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
