"""Write the program's calls in Chrome's trace event format, whose processes are workers and whose threads are jobs."""

from __future__ import annotations

import itertools
import json
import os
import time
from collections.abc import Iterator
from typing import Any

from remote.calls import stream as s
from remote.client import call_log, connect
from remote.client.call_log import Process
from remote.client.futures import is_settled
from remote.client.output import notice
from remote.client.threads.waiting import deadline_after, wait_until
from remote.client.timeline.spans import Span, spans_of, without_overlaps

_ANSWER_S = 1.0
"""How long to wait for the actors, which cannot answer while C code holds their GIL."""
_EVENTS_PER_WRITE = 10_000


def timeline(path: str | os.PathLike[str]) -> None:
    """Write a trace of this program's calls that have ended, to be opened at https://ui.perfetto.dev.

    It has the calls of functions, pools, executors and actors' methods, with the times that their processes measured.
    Only the latest calls are remembered. If any have been dropped, both the trace and a notice say how many.
    """
    path = os.fspath(path)
    _fetch_unsent_times()
    (batches, dropped_items), (methods, dropped_methods) = call_log.batches.read(), call_log.methods.read()
    spans, dropped = spans_of(batches + methods), dropped_items + dropped_methods
    origin = min((each[0].start for each in spans.values()), default=time.monotonic())
    events = _events(spans, origin)
    lack = f"lacks {dropped:,} older call(s), since only the latest are remembered"
    if dropped:
        events = itertools.chain([{"name": f"This trace {lack}", "ph": "i", "s": "g", "ts": 0}], events)
    facts = {"started_at": time.time() - (time.monotonic() - origin), "dropped_calls": dropped}
    with open(path, "w", encoding="ascii") as file:
        file.write('{"traceEvents": [')
        separator = ""
        while some := list(itertools.islice(events, _EVENTS_PER_WRITE)):
            file.write(separator + json.dumps(some, separators=(",", ":"))[1:-1])
            separator = ",\n"
        file.write(f'],\n"otherData": {json.dumps(facts)}}}\n')
    if dropped:
        notice(f"the timeline in {os.fsdecode(path)} {lack}")


def _fetch_unsent_times() -> None:
    """An actor holds the times of its last few calls back if they came in quick succession."""
    client = connect.current
    queues = [driver.call_queue for driver in client.drivers()] if client else []
    answers = [answer for queue in queues if (answer := queue.ask_at_once(s.TIMES))]
    wait_until(queues, lambda: all(map(is_settled, answers)), deadline_after(_ANSWER_S), lends=False)


def _events(spans: dict[Process, list[Span]], origin: float) -> Iterator[dict[str, Any]]:
    """The ids are made up, since real ones repeat between machines. The tracks' names have the real ones."""
    ids = itertools.count(1)
    workers: dict[str, int] = {}
    for process in sorted(spans, key=lambda process: (process.hostname, process.worker, spans[process][0])):
        if process.worker not in workers:
            workers[process.worker] = next(ids)
            title = f"{process.hostname} (worker {process.worker})"
            yield {"name": "process_name", "ph": "M", "pid": workers[process.worker], "args": {"name": title}}
        for number, row in enumerate(without_overlaps(spans[process]), start=1):
            track = {"pid": workers[process.worker], "tid": next(ids)}
            title = f"{process.label} {process.job} (pid {process.pid})" + (f", row {number}" if number > 1 else "")
            yield {"name": "thread_name", "ph": "M", **track, "args": {"name": title}}
            for span in row:
                start_ns, end_ns = round((span.start - origin) * 1e9), round((span.end - origin) * 1e9)
                times = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
                yield {"name": span.name, "ph": "X", **track, **times, "args": {"outcome": span.outcome}}
