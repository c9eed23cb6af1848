"""The routes for one job. Everyone sees its record, but only its user and the cluster's owner may do more."""

from __future__ import annotations

import shlex
import threading
from collections.abc import Iterator

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from remote.credentials import tokens
from remote.exceptions import ClusterError
from remote.monitor.log_reader import PAGE_BYTES, LogReader
from remote.monitor.replies import cache_of, reply, rights_of, viewer_of, whole_number
from remote.protocol import messages as m
from remote.protocol import privacy
from remote.resources import MIB
from remote.transport.session import Session

_DOWNLOAD_BYTES = 8 * MIB
_rerunning = threading.Lock()


def _find(request: Request) -> m.Explanation:
    return cache_of(request).master.ask(m.Explain(request.path_params["id"][:100]), m.Explanation)


def _find_own(request: Request) -> m.Explanation:
    known = _find(request)
    if not rights_of(request)(known.job.user):
        raise HTTPException(403, f"job {known.job.id} belongs to {known.job.user}")
    return known


def _worker_session(request: Request, known: m.Explanation) -> Session:
    if not known.job.attempts:
        raise HTTPException(409, "the job has not started")
    if known.holder is None:
        raise HTTPException(409, "the log is on the job's machine, where no worker runs now")
    return cache_of(request).master.worker(known.holder)


def _reader(known: m.Explanation, worker: Session) -> LogReader:
    return LogReader(known.job.id, lambda question: worker.ask(question, m.Log))


def record(request: Request) -> Response:
    known, may_touch = _find(request), rights_of(request)
    job, mine = privacy.job_for(known.job, may_touch), may_touch(known.job.user)
    command = shlex.join(word.decode(errors="backslashreplace") for word in known.command if mine)
    return reply(job=job, mine=mine, stderr=known.stderr if mine else "", command=command, place=known.place)


def activity(request: Request) -> Response:
    known = _find_own(request)
    with _worker_session(request, known) as worker:
        assert known.holder
        found = worker.ask(m.Inspect(known.job.id, "stack" in request.query_params), m.Activity)
        return reply(activity=found, ip=known.holder.ip)


def log(request: Request) -> Response:
    """Return the page from `offset` on or up to `before`, or the last page if that position is not in this log."""
    known, offset, before = _find_own(request), whole_number(request, "offset"), whole_number(request, "before")
    with _worker_session(request, known) as worker:
        assert known.holder
        storage, reader = known.holder.storage, _reader(known, worker)
        end = reader.end()
        if request.query_params.get("storage") != storage or max(offset or 0, before or 0) > end:
            offset = before = None
        if "following" in request.query_params and end - (offset or 0) > PAGE_BYTES:
            offset = None  # A browser that is this far behind would never catch up, so it skips to the end.
        page = reader.before(end if before is None else before) if offset is None else reader.after(offset)
    return reply(
        pieces=page.pieces,
        start=page.start,
        offset=page.end,
        storage=storage,
        afresh=offset is None and before is None,
        more=page.end < end,
        final=not known.job.is_live and page.end >= end,
    )


def ticket(request: Request) -> Response:
    """Issue a ticket for one download of the log, since a link cannot send the page's key."""
    path = f"/ui/jobs/{_find_own(request).job.id}/log.txt"
    return reply(ticket=request.app.state.tickets.issue(request.state.key, path))


def download(request: Request) -> Response:
    known, master = _find_own(request), cache_of(request).master
    with _worker_session(request, known) as worker:
        end = _reader(known, worker).end()

    def parts() -> Iterator[bytes]:
        """Connect anew for each part, since the browser may never ask for the next one."""
        offset = 0
        while offset < end:
            if not master.viewer(request.state.key):
                raise ClusterError("the key was revoked during the download")
            with _worker_session(request, known) as worker:
                data, offset = _reader(known, worker).plain(offset, min(offset + _DOWNLOAD_BYTES, end))
            yield data

    headers = {"Content-Disposition": f'attachment; filename="{known.job.id}.log"'}
    return StreamingResponse(parts(), headers=headers, media_type="text/plain")


def cancel(request: Request) -> Response:
    cache, job = cache_of(request), _find_own(request).job
    cache.master.ask(m.Cancel(job.id, f"was cancelled by {viewer_of(request).user} in the monitor"), m.Done)
    cache.listing.expire()
    return reply()


def rerun(request: Request) -> Response:
    """Submit a copy of the job. A second request, as from another tab, returns the same copy."""
    cache = cache_of(request)
    with _rerunning:
        job = _find_own(request).job
        copy = job.rerun_as or tokens.new_id()
        missing = [] if job.rerun_as else cache.master.ask(m.Rerun([(job.id, copy)]), m.Queued).missing
    cache.listing.expire()
    return reply(id=copy, missing=missing)


ROUTES = [
    Route("/ui/jobs/{id}", record),
    Route("/ui/jobs/{id}/activity", activity),
    Route("/ui/jobs/{id}/log", log),
    Route("/ui/jobs/{id}/log.txt", download),
    Route("/ui/jobs/{id}/ticket", ticket, methods=["POST"]),
    Route("/ui/jobs/{id}/cancel", cancel, methods=["POST"]),
    Route("/ui/jobs/{id}/rerun", rerun, methods=["POST"]),
]
