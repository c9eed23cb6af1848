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

from remote.monitor.history import History, has_outsider
from remote.monitor.replies import picture_of, reply
from remote.wire.status import CardView, ClusterView, WorkerView

_JOBS_NAMED = 4
_SHOWN = ("id", "name", "item", "user", "priority")


def worker_rows(view: ClusterView, history: History) -> list[dict[str, Any]]:
    """Every worker, the dead too, with what the monitor knows of its cards."""
    now, on_cards = time.time(), {job.id: job for job in view.jobs if job.state == "running" and job.n_gpu}

    def card_row(worker: WorkerView, card: CardView) -> dict[str, Any]:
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
        asdict(dead.worker) | {"state": "dead", "reason": dead.cause, "died_at": dead.time, "cards": []}
        for dead in history.dead
    ]


def workers(request: Request) -> Response:
    picture = picture_of(request)
    view = picture.listing.get()
    return reply(address=view.address, workers=worker_rows(view, picture.history))


def worker(request: Request) -> Response:
    picture, wanted = picture_of(request), request.path_params["id"]
    for row in worker_rows(picture.listing.get(), picture.history):
        if row["id"] == wanted:
            return reply(worker=row)
    raise HTTPException(404, f"there is no worker {wanted!r}")


ROUTES = [Route("/ui/workers", workers), Route("/ui/workers/{id}", worker)]
