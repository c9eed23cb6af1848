"""Let a call run on the worker that holds its inputs, as long as no process has to stand idle for that."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import islice

from remote.parallel.functions.calls import DependentItem
from remote.parallel.pools.work_queue import WorkItem, WorkQueue

_LOOKAHEAD = 32
"""How many calls may be passed over in favour of one whose inputs are at hand."""


def take_local(work: WorkQueue, worker: str, workers: Collection[str]) -> list[WorkItem]:
    """Take the first call for which none of `workers` is better than `worker`, if that call has shared inputs."""
    for position in range(min(len(work.queue), _LOOKAHEAD)):
        item = work.queue[position]
        if not (isinstance(item, DependentItem) and item.inputs.shared_values):
            break
        held = item.inputs.bytes_by_worker()
        if held[worker] >= max(held[each] for each in workers):
            if item.key.cancelled():
                break
            del work.queue[position]
            work.queue.appendleft(item)
            return work.take(len(work.queue))
    return []


def worker_for_process(works: Iterable[WorkQueue], starting: int) -> str:
    """Return where a new process is wanted: at the inputs of the first call that no `starting` process will take."""
    items = (work.queue[position] for work in works for position in range(min(len(work.queue), starting + 1)))
    item = next(islice(items, starting, None), None)
    return item.inputs.best_worker() if isinstance(item, DependentItem) else ""
