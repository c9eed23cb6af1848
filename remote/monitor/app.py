"""Builds the web application from the routes and the pages, and turns errors into HTTP responses."""

from __future__ import annotations

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from remote.exceptions import ClusterError
from remote.monitor.auth import PUBLIC, STATIC, AuthMiddleware, Tickets
from remote.monitor.cluster_cache import ClusterCache
from remote.monitor.master_connection import MasterDown
from remote.monitor.replies import error_response
from remote.monitor.routes import cluster, job, jobs, metrics, queue, workers
from remote.protocol.error_codes import ErrorCode, Refusal

_ROUTES = [*cluster.ROUTES, *workers.ROUTES, *jobs.ROUTES, *job.ROUTES, *queue.ROUTES, *metrics.ROUTES]
_STATUS: dict[ErrorCode, int] = {"invalid": 400, "forbidden": 403, "not_found": 404, "conflict": 409}
"""The viewer did not cause any other refusal, so that gets 502. The pages take 503 to mean that the master is down."""


def make_app(cache: ClusterCache) -> Starlette:
    pages, tickets = Mount(PUBLIC, StaticFiles(directory=STATIC)), Tickets()
    app = Starlette(
        routes=[*_ROUTES, pages],
        middleware=[
            Middleware(AuthMiddleware, master=cache.master, tickets=tickets),
            Middleware(GZipMiddleware, minimum_size=4096, compresslevel=1),
        ],
        exception_handlers={HTTPException: _on_error, ClusterError: _on_error},
    )
    app.state.cache, app.state.tickets = cache, tickets
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, error.detail)
    if isinstance(error, Refusal):
        return error_response(_STATUS.get(error.code, 502), error.text)
    return error_response(503 if isinstance(error, MasterDown) else 502, str(error))
