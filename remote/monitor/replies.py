"""Helpers that the routes share, to read a request and to build its JSON response."""

from __future__ import annotations

import time

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from remote.monitor.cluster_cache import ClusterCache
from remote.protocol import privacy
from remote.protocol.records import Principal
from remote.protocol.status import ClusterView


def cache_of(request: Request) -> ClusterCache:
    cache: ClusterCache = request.app.state.cache
    return cache


def viewer_of(request: Request) -> Principal:
    viewer: Principal = request.state.viewer
    return viewer


def rights_of(request: Request) -> privacy.MayTouch:
    viewer = viewer_of(request)
    return lambda user: viewer.role == "owner" or viewer.user == user


def listing_of(request: Request) -> ClusterView:
    """Return the listing as the viewer may see it. Searches must use this too, or they would reveal hidden text."""
    return privacy.cluster_for(cache_of(request).listing.get(), rights_of(request))


def whole_number(request: Request, name: str) -> int | None:
    text = request.query_params.get(name)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) <= 15):
        raise HTTPException(400, f"{name} must be a whole number, not {text!r}")
    return None if text is None else int(text)


def reply(**fields: object) -> Response:
    """Return the fields as JSON, and the time in `now`. Pages count ages from it, as a browser's clock may be off."""
    return Response(msgspec.json.encode({"now": time.time(), **fields}), media_type="application/json")


def error_response(status: int, text: str) -> Response:
    return Response(msgspec.json.encode({"error": text}), status, media_type="application/json")
