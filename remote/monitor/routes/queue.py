"""The route for the queue: whose turn it is, what waits, what runs, and what has just ended."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from remote.monitor import summary
from remote.monitor.replies import listing_of, reply

_LINES = 50
_LATEST = 10
_PRIORITY_ORDER = {"high": 0, "normal": 1, "low": 2}


def queue(request: Request) -> Response:
    view = listing_of(request)
    unlisted = {share.user: share.queued for share in view.shares}
    turns = sorted(view.shares, key=lambda share: not share.next)
    rows: dict[str, list[summary.Waiting]] = {share.user: [] for share in turns if share.queued}
    groups = summary.waiting(view.jobs, by_name=True)
    for group in sorted(groups, key=lambda group: _PRIORITY_ORDER[group.first.priority]):
        own = rows[group.first.user]
        if len(own) < max(_LINES // len(rows), 1):  # Users share the lines, so one long queue hides no other.
            own.append(group)
            unlisted[group.first.user] -= group.count
    commands = [job for job in view.jobs if job.kind == "command"]
    running = [job for job in commands if job.state == "running"]
    return reply(
        shares=view.shares,
        queued=view.job_counts["queued"],
        waiting=[{"user": user, "groups": shown, "more": unlisted[user]} for user, shown in rows.items()],
        running=running[:_LATEST],
        running_count=len(running),
        ended=[job for job in commands if not job.is_live][:_LATEST],
    )


ROUTES = [Route("/ui/queue", queue)]
