"""The routes for the cluster as a whole: its status, its overview and its connected programs."""

from __future__ import annotations

import time

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from remote.monitor import summary
from remote.monitor.history import SPAN_S, STEP_S, sample_of
from remote.monitor.replies import cache_of, listing_of, reply, rights_of, viewer_of
from remote.monitor.routes.workers import worker_rows
from remote.protocol import messages as m
from remote.protocol import privacy

_LINES = 30


def status(request: Request) -> Response:
    view = privacy.cluster_for(cache_of(request).status.get(), rights_of(request))
    return Response(msgspec.json.encode(view), media_type="application/json")


def whoami(request: Request) -> Response:
    view = cache_of(request).master.ask(m.GetStatus(queued=0, ended=0, running=0, workers=False), m.Status).cluster
    return reply(user=viewer_of(request).user, address=view.address)


def overview(request: Request) -> Response:
    view, history = listing_of(request), cache_of(request).history
    return reply(
        address=view.address,
        history={"span_s": SPAN_S, "step_s": STEP_S, "samples": [*history.samples, sample_of(view, time.time())]},
        counts={"clients": len(view.clients), **view.job_counts},
        workers=worker_rows(view, history),
        holders=summary.holders(view),
        waiting=summary.waiting(view.jobs)[:_LINES],
        events=summary.merged_events(view.events),
    )


def clients(request: Request) -> Response:
    view, may_touch = cache_of(request).listing.get(), rights_of(request)
    return reply(address=view.address, clients=[privacy.client_for(client, may_touch) for client in view.clients])


ROUTES = [
    Route("/api/v1/cluster", status),
    Route("/ui/whoami", whoami),
    Route("/ui/overview", overview),
    Route("/ui/clients", clients),
]
