"""What listings leave out of other users' jobs and programs.

The master applies these rules to each request. The monitor asks as the owner, and applies them again for each viewer.
"""

import re
from collections.abc import Callable

from msgspec.structs import replace

from remote.protocol.status import ClientView, ClusterView, Event, JobView

MayTouch = Callable[[str], bool]
"""Whether the viewer may see all of a job that belongs to this user."""

_ERROR = re.compile(r"(failed in its constructor|could not be started[^:]*): .*", re.DOTALL)
"""Matches the endings that quote an error, because an error can hold a job's arguments, paths or secrets."""


def without_error(text: str) -> str:
    found = _ERROR.search(text)
    return text[: found.end(1)] if found else text


def job_for(job: JobView, may_touch: MayTouch) -> JobView:
    """Hide the error and the item of another user's job. The item is part of the command's arguments."""
    return job if may_touch(job.user) else replace(job, item=None, reason=without_error(job.reason))


def client_for(client: ClientView, may_touch: MayTouch) -> ClientView:
    """Hide the functions of another user's program, as the methods that such a user's actor runs are hidden."""
    return client if not client.functions or may_touch(client.user) else replace(client, functions=[])


def cluster_for(view: ClusterView, may_touch: MayTouch) -> ClusterView:
    jobs = [job_for(job, may_touch) for job in view.jobs]
    clients = [client_for(client, may_touch) for client in view.clients]
    return replace(view, jobs=jobs, clients=clients, events=[_event_for(event, may_touch) for event in view.events])


def _event_for(event: Event, may_touch: MayTouch) -> Event:
    return event if may_touch(event.user) else replace(event, text=without_error(event.text))
