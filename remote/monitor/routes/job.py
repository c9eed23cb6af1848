"""One job. Everyone sees its record; only its user and the owner may read it, look inside it, end it or rerun it."""

from __future__ import annotations

import shlex
import threading

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from remote.exceptions import ClusterError
from remote.monitor.replies import picture_of, reply, viewer_of, whole_number
from remote.monitor.source import MasterDown
from remote.wire import credentials, limits
from remote.wire import messages as m
from remote.wire.session import M, Session

_TAIL_BYTES = 64 * 1024
_BEHIND_BYTES = 512 * 1024
"""A page that is further behind than this skips to the end."""
_rerunning = threading.Lock()


def _ask(request: Request, question: m.Message, kind: type[M], status_if_refused: int) -> M:
    try:
        return picture_of(request).source.ask(question, kind)
    except MasterDown:
        raise
    except ClusterError as refusal:
        raise HTTPException(status_if_refused, str(refusal)) from None


def _find(request: Request) -> m.Explanation:
    return _ask(request, m.Explain(request.path_params["id"][:100]), m.Explanation, 404)


def _may_touch(request: Request, known: m.Explanation) -> bool:
    viewer = viewer_of(request)
    return viewer.role == "owner" or viewer.user == known.job.user


def _find_own(request: Request) -> m.Explanation:
    if not _may_touch(request, known := _find(request)):
        raise HTTPException(403, f"job {known.job.id} belongs to {known.job.user}")
    return known


def _holder(request: Request, known: m.Explanation) -> Session:
    if not known.job.attempts:
        raise HTTPException(409, "the job has not started")
    if known.holder is None:
        raise HTTPException(409, "the log is on the job's machine, where no worker runs now")
    return picture_of(request).source.worker(known.holder)


def record(request: Request) -> Response:
    known = _find(request)
    mine = _may_touch(request, known)
    command = shlex.join(word.decode(errors="backslashreplace") for word in known.command if mine)
    return reply(job=known.job, mine=mine, stderr=known.stderr if mine else "", command=command, place=known.place)


def activity(request: Request) -> Response:
    known = _find_own(request)
    with _holder(request, known) as worker:
        assert known.holder
        found = worker.ask(m.Inspect(known.job.id, "stack" in request.query_params), m.Activity)
        return reply(activity=found, ip=known.holder.ip)


def log(request: Request) -> Response:
    """Goes on from `offset`, if that is a place in the log on `storage`; else starts afresh near the end."""
    known, offset = _find_own(request), whole_number(request, "offset")
    with _holder(request, known) as worker:
        assert known.holder
        job, storage = known.job.id, known.holder.storage
        afresh = offset is None or request.query_params.get("storage") != storage
        pieces: list[tuple[int, bytes]] = []
        if offset is not None and not afresh:
            part = _read(worker, m.ReadLog(job, offset), _BEHIND_BYTES, pieces)
            afresh = part.next_offset - offset >= _BEHIND_BYTES
        if afresh:
            pieces.clear()
            part = _read(worker, m.ReadLog(job, tail=_TAIL_BYTES), _BEHIND_BYTES, pieces)
    cut = afresh and part.next_offset > _TAIL_BYTES
    final = part.final and not known.job.is_live
    return reply(pieces=pieces, offset=part.next_offset, storage=storage, afresh=afresh, cut=cut, final=final)


def download(request: Request) -> Response:
    known = _find_own(request)
    pieces: list[tuple[int, bytes]] = []
    with _holder(request, known) as worker:
        _read(worker, m.ReadLog(known.job.id), 2 * limits.LOG_BYTES, pieces)
    headers = {"Content-Disposition": f'attachment; filename="{known.job.id}.log"'}
    return Response(b"".join(data for _, data in pieces), headers=headers, media_type="text/plain")


def _read(worker: Session, first: m.ReadLog, limit_bytes: int, pieces: list[tuple[int, bytes]]) -> m.Log:
    """Add to `pieces` until the log's end or the limit, which a job that never stops writing makes necessary."""
    part = worker.ask(first, m.Log)
    while True:
        pieces += part.pieces
        limit_bytes -= sum(len(data) for _, data in part.pieces)
        if part.final or not part.pieces or limit_bytes <= 0:
            return part
        part = worker.ask(m.ReadLog(first.job, part.next_offset), m.Log)


def cancel(request: Request) -> Response:
    picture, job = picture_of(request), _find_own(request).job
    picture.source.ask(m.Cancel(job.id, f"was cancelled by {viewer_of(request).user} in the monitor"), m.Done)
    picture.listing.expire()
    return reply()


def rerun(request: Request) -> Response:
    """Asked twice, as from two tabs, it gives the same copy."""
    picture = picture_of(request)
    with _rerunning:
        job = _find_own(request).job
        copy = job.rerun_as or credentials.new_id()
        if not job.rerun_as:
            _ask(request, m.Rerun([(job.id, copy)]), m.Queued, 409)
    picture.listing.expire()
    return reply(id=copy)


ROUTES = [
    Route("/ui/jobs/{id}", record),
    Route("/ui/jobs/{id}/activity", activity),
    Route("/ui/jobs/{id}/log", log),
    Route("/ui/jobs/{id}/log.txt", download),
    Route("/ui/jobs/{id}/cancel", cancel, methods=["POST"]),
    Route("/ui/jobs/{id}/rerun", rerun, methods=["POST"]),
]
