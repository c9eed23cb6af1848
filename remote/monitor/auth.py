"""Checks the key of every request, and adds security headers to every response.

A cookie is never accepted, since browsers send a host's cookies to all of its ports. The page keeps the key in storage
that only its own port can read, and sends it in a header. So no other site can make a request in the viewer's name.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from remote.monitor.master_connection import MasterConnection, MasterDown
from remote.monitor.replies import error_response

STATIC = Path(__file__).parent / "static"
PUBLIC = "/static"  # The scripts and styles need no key, since the scripts send the key. They hold no cluster data.
TICKET_VALID_S = 60.0

_NO_KEY = "this needs a key, or the key has been revoked. `xparl monitor` prints an address with yours"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Tickets:
    """A download link cannot send a header, so it carries a ticket for the key. Each is valid for one path, once."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._issued: dict[tuple[str, str], tuple[str, float]] = {}

    def issue(self, key: str, path: str) -> str:
        ticket, now = secrets.token_urlsafe(24), self._clock()
        with self._lock:
            self._issued = {name: entry for name, entry in self._issued.items() if entry[1] > now}
            self._issued[ticket, path] = key, now + TICKET_VALID_S
        return ticket

    def redeem(self, ticket: str, path: str) -> str:
        """Return the key that the ticket stands for, or "" if the ticket is not valid."""
        with self._lock:
            key, expires = self._issued.pop((ticket, path), ("", 0.0))
        return key if expires > self._clock() else ""


class AuthMiddleware:
    def __init__(self, app: ASGIApp, master: MasterConnection, tickets: Tickets) -> None:
        self._app, self._master, self._tickets = app, master, tickets
        # Through SSH tunnels, one address can lead to different clusters, so the page keeps a key for each.
        self._page = (STATIC / "index.html").read_text().replace("{cluster}", master.cluster_id)
        self._old_cookie = f"xparl_{master.cluster_id}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
                if self._old_cookie in request.cookies:  # A browser may still hold a key in this cookie.
                    headers.append("Set-Cookie", f"{self._old_cookie}=; Max-Age=0; Path=/")
            await send(message)

        request = Request(scope)
        response = None if scope["path"].startswith(f"{PUBLIC}/") else await run_in_threadpool(self._check, request)
        await (response or self._app)(scope, receive, send_with_headers)

    def _check(self, request: Request) -> Response | None:
        """Return the response to send at once, or None if the request may go on to its route."""
        is_page = request.scope["path"] == "/" and request.method in ("GET", "HEAD")
        key = self._key_of(request, is_page)
        try:
            viewer = self._master.viewer(key)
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
