"""Why a job is held up, as data and in words."""

from __future__ import annotations

import math
from collections.abc import Collection
from itertools import chain, islice
from typing import Literal, NamedTuple

from msgspec.structs import replace

from remote.master.scheduling.gpu_resource import GpuCapacity
from remote.master.scheduling.placement import spread
from remote.master.scheduling.queue import ResourceRequest
from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.master.state.job import Job
from remote.protocol import gpu_memory
from remote.resources import UNIT, Resources, format_count, format_duration, format_size


class Reason(NamedTuple):
    kind: Literal["no_workers", "never", "launching", "closed", "reserved", "busy"]
    text: str
    holders: tuple[str, ...] = ()
    """Jobs that hold what is short, on workers that could take the request without them."""


def explain(
    request: ResourceRequest, books: Collection[WorkerCapacity], launchable: Collection[WorkerCapacity] = ()
) -> Reason:
    wanted, count = request.resources, len(request.jobs)
    low = wanted.priority == "low"
    needs = f"needs {wanted} at low priority" if low else f"needs {wanted}"
    if count > 1:
        needs += f" for each of {count} ranks at once"
        if wanted.wants_gpu and wanted.gpu < UNIT:
            needs += ", no two on one card"
    if request.per_worker:
        needs += f", {request.per_worker} to a worker"
    if request.worker:
        needs += " on the worker that has its files"
    if not spread(request, books):
        if spread(request, chain(books, launchable)):
            return Reason("launching", f"{needs}, and waits for a worker to be launched")
        if spread(request._replace(time_limit_s=math.inf), chain(books, launchable)):
            limit = format_duration(request.time_limit_s)
            return Reason("never", f"{needs}, but the workers that have that will end before its time limit of {limit}")
        if not books:
            return Reason("no_workers", f"{needs}, and the cluster has no worker yet")
        return Reason("never", f"{needs}, but {_lack(wanted, books)}")
    able = [book for book in books if book.suits(request) and book.capacity(wanted, 1)]
    ready = [book for book in able if not book.closed]
    if not ready:
        return Reason("closed", f"{needs}, and the worker on {able[0].spec.hostname} {able[0].closed}")
    if shut := next((book for book in able if book.closed and book.offer(wanted)), None):
        needs += f", the worker on {shut.spec.hostname} {shut.closed}"
    holders = tuple(job for book in ready for job in _in_the_way(request, book))
    if low:
        return Reason("busy", f"{needs}, and {_shortage_for_low(wanted, count, ready)}", holders)
    if count > 1:
        return Reason("busy", f"{needs}, and there is not room for all of them", holders)
    if roomy := next((book for book in ready if book.offer(wanted)), None):
        text = f"{needs}, and the room on {roomy.spec.hostname} is kept for a request that is ahead of it"
        return Reason("reserved", text)
    return Reason("busy", f"{needs}, and {_shortage(wanted, ready)}", holders)


def _in_the_way(request: ResourceRequest, book: WorkerCapacity) -> list[str]:
    wanted = request.resources
    low = wanted.priority == "low"
    count = book.capacity(wanted, request.per_worker or len(request.jobs), outsiders=True)
    if not count:
        return []
    free = book.idle if low else book.cpus
    lacks_cpu, lacks_memory = free.cpu < wanted.cpu * count, free.memory < wanted.memory * count
    cards = _cards_in_the_way(wanted, count, book)
    return [
        job
        for job, holding in book.holdings.items()
        if low or job not in book.lows
        if free.slots < count
        or (lacks_cpu and holding.grant.cpu)
        or (lacks_memory and holding.grant.memory)
        or (cards and any(share.uuid in cards for share in holding.grant.cards))
    ]


def _cards_in_the_way(wanted: Resources, count: int, book: WorkerCapacity) -> set[str]:
    """If the worker's cards lack room for `count` such jobs, those that would do if they were empty."""
    if not wanted.wants_gpu:
        return set()
    if count == 1:
        has_room = book.gpus.pick(wanted) is not None
    else:
        only_cards = replace(wanted, cpu=0, memory=0)
        has_room = book.capacity(only_cards, count, outsiders=True, beside=book.holdings) == count
    return set() if has_room else {uuid for uuid, page in book.gpus.books.items() if _would_do(wanted, page)}


def _would_do(wanted: Resources, page: GpuCapacity) -> bool:
    empty = GpuCapacity(page.card)
    empty.load = page.load
    return empty.share_for(wanted) is not None


def running(job: str, book: WorkerCapacity, has_begun: bool) -> str:
    """What holds up a job that has its grant, if anything."""
    grant = book.holdings[job].grant
    if job in book.evicted:
        return "is making room for a job of higher priority"
    if not has_begun:
        return "waits for a low job to make room" if book.displaced_by(grant) else "is starting"
    pages = [book.gpus.books[share.uuid] for share in grant.cards] if job in book.lows else []
    return next((page.load.throttle.note for page in pages if page.shares and page.load.throttle), "")


def who_holds(holders: list[Job], program: str) -> str:
    """To follow a reason. The program's own actors come first, since it may be waiting on itself."""
    own = [f"this program's own actor {job.title}" for job in holders if program and job.program == program]
    others = (f"{job.user}'s {job.kind} {job.title}" for job in holders if not program or job.program != program)
    named = list(islice(chain(own, others), 4))
    rest = f" and {len(holders) - 4} more" if len(holders) > 4 else ""
    return f"; in use by {', '.join(named)}{rest}" if named else ""


def _lack(wanted: Resources, books: Collection[WorkerCapacity]) -> str:
    named = [book for book in books if book.is_on(wanted.host)]
    if not named:
        return f"no worker is on that host (there are: {_some({book.spec.hostname for book in books})})"
    who = "no worker there" if wanted.host else "no worker"
    if wanted.container and not any(book.spec.engine for book in named):
        return f"{who} has one (Podman or Docker must work for the worker's user when it starts)"
    if wanted.wants_gpu:
        models = {card.model for book in named for card in book.spec.cards}
        cards = [[page.card for page in book.gpus.books.values() if page.matches(wanted)] for book in named]
        if not models:
            return f"{who} offers a GPU (workers offer them with --gpu_num or --gpu)"
        if not any(cards):
            return f"{who} has that model (there are: {_some(models)})"
        if wanted.gpu > (most := max(map(len, cards)) * UNIT):
            return f"{who} has more than {format_count(most, 'GPU')}"
        if wanted.gpu_memory > (most := max(card.memory for some in cards for card in some)):
            return f"no card has more than {format_size(most)}"
    if wanted.cpu > (most := max(book.spec.cpu for book in named)):
        return f"{who} has more than {format_count(most, 'CPU')}"
    if wanted.memory > (most := max(book.spec.memory for book in named)):
        return f"{who} has more than {format_size(most)} of memory"
    if any(book.capacity(wanted, 1) for book in named):
        return "the whole cluster has room for fewer"
    return "no single worker has all of that"


def _card_trouble(wanted: Resources, books: list[WorkerCapacity]) -> str:
    for book in books:
        for page in book.gpus.books.values():
            if not page.matches(wanted) or page.card.memory < wanted.gpu_memory:
                continue
            card = f"GPU {page.card.index} on {book.spec.hostname}"
            if page.load.silent:
                return f"{card} does not answer"
            if page.has_outsider or (page.load.outside and wanted.gpu_memory and not (page.shares or page.lows)):
                return f"a process outside the cluster holds {format_size(page.load.outside)} of {card}"
    return ""


def _shortage_for_low(wanted: Resources, count: int, books: list[WorkerCapacity]) -> str:
    if count > 1:
        return "too little is idle for all of them"
    if not wanted.wants_gpu:
        return "too little is idle"
    if any(book.gpus.pick(wanted) for book in books):
        return "where there is a card for it, too few CPUs or too little memory is idle"
    lack = "too few cards are idle" if wanted.gpu > UNIT else "no card is idle"
    return _card_trouble(wanted, books) or lack + " or has room beside a high job" * gpu_memory.can_be_throttled(wanted)


def _shortage(wanted: Resources, books: list[WorkerCapacity]) -> str:
    if wanted.wants_gpu and not any(book.gpus.pick(wanted) for book in books):
        if trouble := _card_trouble(wanted, books):
            return trouble
        pages = [page for book in books for page in book.gpus.books.values() if page.matches(wanted)]
        free = sum(UNIT - page.gpu_booked for page in pages)
        free_memory = sum(page.card.memory - page.memory_booked for page in pages)
        if free and free >= wanted.gpu and free_memory >= wanted.gpu_memory:
            return f"the free room ({format_count(free, 'GPU')} in all) is split over several cards or workers"
        return f"{format_count(free, 'GPU')} of {len(pages)} free"
    books = [book for book in books if book.gpus.pick(wanted) is not None]
    if wanted.cpu > max(book.cpus.cpu for book in books):
        free, total = sum(book.cpus.cpu for book in books), sum(book.spec.cpu for book in books)
        split = ", split over several workers" if free >= wanted.cpu else ""
        return f"{format_count(free, 'CPU')} of {total / UNIT:g} free{split}"
    if wanted.memory > (most := max(book.cpus.memory for book in books)):
        return f"no worker has more than {format_size(most)} of memory unbooked"
    if not any(book.cpus.slots for book in books):
        return "every job slot is in use (see --max_jobs)"
    return "no single worker has all of that free"


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:8]) + (", ..." if len(names) > 8 else "")
