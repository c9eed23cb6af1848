"""The route for the list of jobs. It searches, sorts and cuts pages here, so a browser gets only what it shows."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from remote.monitor import search
from remote.monitor.replies import listing_of, reply, whole_number
from remote.protocol.status import JobView

_PAGE = 50
_STATES = {"running": 0, "queued": 1}
_ORDERS: dict[str, Callable[[JobView, float], Any]] = {
    "state": lambda job, now: (_STATES.get(job.state, 2), -(job.ended_at or job.submitted_at)),
    "name": lambda job, now: job.name.casefold(),
    "user": lambda job, now: job.user.casefold(),
    "host": lambda job, now: job.hostname or "",
    "cpu": lambda job, now: job.n_cpu,
    "gpu": lambda job, now: job.n_gpu,
    "time": lambda job, now: job.duration_s(now),
    "submitted": lambda job, now: job.submitted_at,
}


def jobs(request: Request) -> Response:
    query = request.query_params
    sort = query.get("sort") or "state"
    if (order := _ORDERS.get(sort.removeprefix("-"))) is None:
        raise HTTPException(400, f"sort must be one of {', '.join(_ORDERS)}, not {sort!r}")
    view, now = listing_of(request), time.time()
    found = view.jobs
    for field in ("user", "client", "worker", "kind"):
        if wanted := query.get(field):
            found = [job for job in found if getattr(job, field) == wanted]
    found = search.find(query.get("q", ""), found, _entry)
    counts = Counter(job.state for job in found)
    if state := query.get("state"):
        found = [job for job in found if job.state == state or (state == "ended" and not job.is_live)]
    found = sorted(found, key=lambda job: order(job, now), reverse=sort.startswith("-"))
    pages = max(math.ceil(len(found) / _PAGE), 1)
    page = min(whole_number(request, "page") or 1, pages)
    unlisted_queued = view.job_counts["queued"] - sum(job.state == "queued" for job in view.jobs)
    return reply(
        jobs=found[(page - 1) * _PAGE : page * _PAGE],
        found=len(found),
        page=page,
        pages=pages,
        counts=counts,
        users=sorted({job.user for job in view.jobs}),
        unlisted_queued=unlisted_queued,
        unlisted_ended=sum(view.job_counts.values()) - len(view.jobs) - unlisted_queued,
    )


def _entry(job: JobView) -> search.SearchEntry:
    marks = job.priority.replace("normal", ""), "rerun" if job.rerun_as or job.rerun_of else ""
    return search.SearchEntry(job.id, (job.name, job.item, job.user, job.hostname, job.state, *marks), job.reason)


ROUTES = [Route("/ui/jobs", jobs)]
