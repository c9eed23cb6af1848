"""The programs that are connected."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from remote.monitor.replies import cache_of, reply


def clients(request: Request) -> Response:
    view = cache_of(request).listing.get()
    return reply(address=view.address, clients=view.clients)


ROUTES = [Route("/ui/clients", clients)]
