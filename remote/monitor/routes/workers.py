"""Workers and their cards."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

from msgspec.structs import asdict
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from remote.monitor import search
from remote.monitor.history import UsageHistory, has_outsider
from remote.monitor.replies import listing_of, picture_of, reply
from remote.protocol.status import ClusterView, GpuView, JobView, WorkerView

_JOBS_NAMED = 4
_SHOWN = ("id", "name", "item", "user", "priority")


def worker_rows(view: ClusterView, history: UsageHistory) -> list[dict[str, Any]]:
    """Every worker, gone or not, with what the monitor knows of its cards."""
    now, on_cards = time.time(), {job.id: job for job in view.jobs if job.state == "running" and job.n_gpu}

    def card_row(worker: WorkerView, card: GpuView) -> dict[str, Any]:
        first = list(dict.fromkeys((*card.high[:1], *card.low[:1], *card.jobs)))[:_JOBS_NAMED]
        named = [on_cards[job] for job in card.jobs if job in first and job in on_cards]
        return asdict(card) | {
            "jobs": [{field: getattr(job, field) for field in _SHOWN} for job in named],
            "job_count": len(card.jobs),
            "idle_s": history.idle_s(worker, card, now),
            "outsider": has_outsider(card),
        }

    running = Counter(job.worker for job in view.jobs if job.state == "running")  # low jobs book no slot
    alive = [
        asdict(worker) | {"job_count": running[worker.id], "cards": [card_row(worker, card) for card in worker.cards]}
        for worker in view.workers
    ]
    return alive + [
        asdict(gone.worker) | {"state": state, "reason": gone.cause, "gone_at": gone.time, "cards": []}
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
        of_cards = (fact for card in row["cards"] for fact in (card["model"], "lost" if card["lost"] else ""))
        return search.SearchEntry(row["id"], (row["hostname"], row["state"], row["origin"], *of_cards, *of_jobs))

    rows = worker_rows(view, picture_of(request).history)
    found = search.find(request.query_params.get("q", ""), rows, entry)
    return reply(address=view.address, workers=found, any=bool(rows))


def worker(request: Request) -> Response:
    picture, wanted = picture_of(request), request.path_params["id"]
    for row in worker_rows(listing_of(request), picture.history):
        if row["id"] == wanted:
            return reply(worker=row)
    raise HTTPException(404, f"there is no worker {wanted!r}")


ROUTES = [Route("/ui/workers", workers), Route("/ui/workers/{id}", worker)]
