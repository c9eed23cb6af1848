"""The web application: the routes, the pages, and what each failure answers."""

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
from remote.monitor.auth import PUBLIC, STATIC, AuthMiddleware
from remote.monitor.cluster_cache import ClusterCache
from remote.monitor.master_connection import MasterDown
from remote.monitor.replies import error_response
from remote.monitor.routes import clients, cluster, job, jobs, metrics, queue, workers
from remote.monitor.tickets import Tickets
from remote.protocol.error_codes import ErrorCode, Refusal

_PARTS = (cluster, workers, jobs, job, clients, queue, metrics)
_STATUS: dict[ErrorCode, int] = {"invalid": 400, "forbidden": 403, "not_found": 404, "conflict": 409}
"""Any other refusal is no fault of the viewer's. It gets 502, since the pages take 503 for a master that is down."""


def make_app(cache: ClusterCache) -> Starlette:
    pages, tickets = Mount(PUBLIC, StaticFiles(directory=STATIC)), Tickets()
    app = Starlette(
        routes=[*(route for part in _PARTS for route in part.ROUTES), pages],
        middleware=[
            Middleware(AuthMiddleware, source=cache.source, tickets=tickets),
            Middleware(GZipMiddleware, minimum_size=4096, compresslevel=1),
        ],
        exception_handlers={HTTPException: _failed, ClusterError: _failed},
    )
    app.state.cache, app.state.tickets = cache, tickets
    return app


async def _failed(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, error.detail)
    if isinstance(error, Refusal):
        return error_response(_STATUS.get(error.code, 502), error.text)
    return error_response(503 if isinstance(error, MasterDown) else 502, str(error))
