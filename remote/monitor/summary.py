"""Sums a listing up into who holds what, what waits and what happened, for both the page and the terminal."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

from remote.protocol.status import ClusterView, Event, JobView


class UserSummary(msgspec.Struct):
    user: str
    running: int = 0
    queued: int = 0
    cpu: float = 0
    gpu: float = 0
    memory: int = 0


class Waiting(msgspec.Struct):
    """One user's jobs that wait for one reason, and the oldest of them."""

    first: JobView
    count: int = 1


class EventSummary(msgspec.Struct):
    """The latest of consecutive events with one cause, and their number."""

    event: Event
    count: int = 1


def holders(view: ClusterView) -> list[UserSummary]:
    """Return what each user holds and has queued, with the largest holder first."""
    # A listing has only the head of a long queue, but the shares count all of it.
    found = {share.user: UserSummary(share.user, queued=share.queued) for share in view.shares if share.queued}
    for job in view.jobs:
        if job.state == "running":
            holder = found.get(job.user) or found.setdefault(job.user, UserSummary(job.user))
            holder.running += 1
            holder.cpu += job.n_cpu
            holder.gpu += job.n_gpu
            holder.memory += job.max_memory
    for holder in found.values():
        holder.cpu, holder.gpu = round(holder.cpu, 4), round(holder.gpu, 4)
    return sorted(found.values(), key=lambda holder: (-holder.gpu, -holder.cpu, holder.user))


def waiting(jobs: Iterable[JobView], by_name: bool = False) -> list[Waiting]:
    """Group the queued jobs by user and reason, with the longest wait first."""
    groups: dict[tuple[str, str, str], Waiting] = {}
    for job in sorted((job for job in jobs if job.state == "queued"), key=lambda job: job.submitted_at):
        key = job.user, job.reason, job.name if by_name else ""
        if group := groups.get(key):
            group.count += 1
        else:
            groups[key] = Waiting(job)
    return list(groups.values())


def merged_events(events: list[Event]) -> list[EventSummary]:
    """Merge consecutive events with one cause, latest first, so that a hundred exits do not bury a death."""
    runs: list[EventSummary] = []
    for event in reversed(events):
        if runs and _cause(event) == _cause(runs[-1].event):
            runs[-1].count += event.count
        else:
            runs.append(EventSummary(event, event.count))
    return runs


def _cause(event: Event) -> tuple[str, str]:
    return event.kind, "" if event.kind == "joined" else event.text.rpartition(f"({event.subject}) ")[2]
