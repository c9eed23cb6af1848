"""What every request passes: a key, and the headers that confine the page.

No cookie opens anything, since browsers send a host's cookies to all of its ports. The page keeps the key in storage
that only its own port can read, and sends it in a header. So no other site can make a request in the viewer's name.
"""

from __future__ import annotations

from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from remote.monitor.master_connection import MasterConnection, MasterDown
from remote.monitor.replies import error_response
from remote.monitor.tickets import Tickets

STATIC = Path(__file__).parent / "static"
PUBLIC = "/static"
"""The scripts and styles need no key, since they are what sends it. They say nothing of the cluster."""

_NO_KEY = "this needs a key, or the key has been revoked. `xparl monitor` prints an address with yours"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class AuthMiddleware:
    def __init__(self, app: ASGIApp, source: MasterConnection, tickets: Tickets) -> None:
        self._app, self._source, self._tickets = app, source, tickets
        # Through tunnels, several clusters can take turns at one address, so the page keeps a key for each.
        self._page = (STATIC / "index.html").read_text().replace("{cluster}", source.cluster_id)
        self._old_cookie = f"xparl_{source.cluster_id}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_confined(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
                if self._old_cookie in request.cookies:  # earlier releases kept the key there
                    headers.append("Set-Cookie", f"{self._old_cookie}=; Max-Age=0; Path=/")
            await send(message)

        request = Request(scope)
        instead = None if scope["path"].startswith(f"{PUBLIC}/") else await run_in_threadpool(self._check, request)
        await (instead or self._app)(scope, receive, send_confined)

    def _check(self, request: Request) -> Response | None:
        """The answer, unless the request may pass."""
        is_page = request.scope["path"] == "/" and request.method in ("GET", "HEAD")
        key = self._key_of(request, is_page)
        try:
            viewer = self._source.viewer(key)
        except MasterDown as error:
            return HTMLResponse(self._page, 503) if is_page else error_response(503, str(error))
        if viewer is None:
            # The page is sent all the same, since it may find a key in the browser's storage.
            refusal = HTMLResponse(self._page, 401) if is_page else error_response(401, _NO_KEY)
            refusal.headers["WWW-Authenticate"] = "Bearer"
            return refusal
        request.state.viewer, request.state.key = viewer, key
        return HTMLResponse(self._page) if is_page else None

    def _key_of(self, request: Request, is_page: bool) -> str:
        if is_page and (offered := request.query_params.get("key")):
            return offered
        if ticket := request.query_params.get("ticket"):
            return self._tickets.redeem(ticket, request.scope["path"])
        # The page has a header of its own, which leaves `Authorization` to a proxy that asks for a password.
        scheme, _, credential = request.headers.get("authorization", "").partition(" ")
        return request.headers.get("x-xparl-key") or (credential.strip() if scheme.lower() == "bearer" else "")
