"""What every request passes: a key, for a change its origin, and the headers that confine the page."""

from __future__ import annotations

from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from remote.monitor.replies import failure
from remote.monitor.source import MasterDown, Source

_YEAR_S = 365 * 86_400
_NO_KEY = "this needs a key, or the key's token has been revoked. `xparl monitor` prints an address with yours"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "private, no-cache",
}


class Gate:
    def __init__(self, app: ASGIApp, source: Source) -> None:
        self._app, self._source = app, source
        # Browsers share cookies among a host's ports, and tunnels make every cluster's host localhost.
        self._cookie = f"xparl_{source.cluster_id}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_confined(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        instead = await run_in_threadpool(self._check, Request(scope))
        await (instead or self._app)(scope, receive, send_confined)

    def _check(self, request: Request) -> Response | None:
        """The answer, unless the request may pass."""
        front_door = request.scope["path"] == "/" and request.method == "GET"
        offered = request.query_params.get("key") if front_door else None
        scheme, _, credential = request.headers.get("authorization", "").partition(" ")
        bearer = credential.strip() if scheme.lower() == "bearer" else None
        try:
            viewer = self._source.viewer(offered or bearer or request.cookies.get(self._cookie, ""))
        except MasterDown as error:
            return failure(503, str(error))
        if viewer is None:
            refusal = _sign_in_page() if front_door else failure(401, _NO_KEY)
            refusal.headers["WWW-Authenticate"] = "Bearer"
            return refusal
        if offered:
            welcome = RedirectResponse("./", 303)  # relative, so that it holds through a tunnel
            welcome.set_cookie(self._cookie, offered, _YEAR_S, httponly=True, samesite="lax")
            return welcome
        if request.method not in ("GET", "HEAD") and not _is_from_our_page(request, bool(bearer)):
            return failure(403, "a change must come from the monitor's own page, or carry the key as a bearer token")
        request.state.viewer = viewer
        return None


def _is_from_our_page(request: Request, has_bearer: bool) -> bool:
    origin = request.headers.get("origin")
    return has_bearer if origin is None else origin.partition("://")[2] == request.headers.get("host")


def _sign_in_page() -> Response:
    """It has its style within, since the style sheets need a key too."""
    policy = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:"}
    return HTMLResponse((Path(__file__).parent / "static" / "sign-in.html").read_bytes(), 401, policy)
