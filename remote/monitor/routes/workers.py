"""The routes for workers and their GPUs."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

from msgspec.structs import asdict, astuple
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from remote.monitor import search
from remote.monitor.history import UsageHistory, has_outsider
from remote.monitor.replies import cache_of, listing_of, reply
from remote.protocol.status import ClusterView, GpuView, JobView, WorkerView

_JOBS_NAMED = 4
_SHOWN = ("id", "name", "item", "user", "priority")


def _as_json(worker: WorkerView) -> dict[str, Any]:
    """Return the fields under their public keys. `asdict` would use the attributes' names, which differ."""
    return dict(zip(worker.__struct_encode_fields__, astuple(worker), strict=True))


def worker_rows(view: ClusterView, history: UsageHistory) -> list[dict[str, Any]]:
    """Return a row for every worker, present or gone, with what the monitor knows of its GPUs."""
    now, on_gpus = time.time(), {job.id: job for job in view.jobs if job.state == "running" and job.n_gpu}

    def gpu_row(worker: WorkerView, gpu: GpuView) -> dict[str, Any]:
        first = list(dict.fromkeys((*gpu.high[:1], *gpu.low[:1], *gpu.jobs)))[:_JOBS_NAMED]
        named = [on_gpus[job] for job in gpu.jobs if job in first and job in on_gpus]
        return asdict(gpu) | {
            "jobs": [{field: getattr(job, field) for field in _SHOWN} for job in named],
            "job_count": len(gpu.jobs),
            "idle_s": history.idle_s(worker, gpu, now),
            "outsider": has_outsider(gpu),
        }

    running = Counter(job.worker for job in view.jobs if job.state == "running")  # Low jobs count, unlike in slots.
    alive = [
        _as_json(worker) | {"job_count": running[worker.id], "cards": [gpu_row(worker, gpu) for gpu in worker.gpus]}
        for worker in view.workers
    ]
    return alive + [
        _as_json(gone.worker) | {"state": state, "reason": gone.cause, "gone_at": gone.time, "cards": []}
        for state, workers in (("dead", history.dead), ("left", history.left))
        for gone in workers
    ]


def workers(request: Request) -> Response:
    view = listing_of(request)
    running: dict[str | None, list[JobView]] = {}
    for job in view.jobs:
        if job.state == "running":
            running.setdefault(job.worker, []).append(job)

    def entry(row: dict[str, Any]) -> search.SearchEntry:
        jobs = running.get(row["id"], ())
        of_jobs = {fact for job in jobs for fact in (job.user, job.name, job.item, job.priority.replace("normal", ""))}
        of_gpus = (fact for gpu in row["cards"] for fact in (gpu["model"], "lost" if gpu["lost"] else ""))
        return search.SearchEntry(row["id"], (row["hostname"], row["state"], row["origin"], *of_gpus, *of_jobs))

    rows = worker_rows(view, cache_of(request).history)
    found = search.find(request.query_params.get("q", ""), rows, entry)
    return reply(address=view.address, workers=found, any=bool(rows))


def worker(request: Request) -> Response:
    cache, wanted = cache_of(request), request.path_params["id"]
    for row in worker_rows(listing_of(request), cache.history):
        if row["id"] == wanted:
            return reply(worker=row)
    raise HTTPException(404, f"there is no worker {wanted!r}")


ROUTES = [Route("/ui/workers", workers), Route("/ui/workers/{id}", worker)]
