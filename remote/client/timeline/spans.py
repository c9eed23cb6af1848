"""Unpack the entries of the call log into each process's calls, with their times by this program's clock."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from remote.calls import items, times
from remote.client.call_log import Entry, Outcome, Process
from remote.client.timeline.clocks import WorkerClock

_FUNCTIONS_LABEL = "Functions"
"""The class of the processes of remote functions, whose generators are called as its methods."""


class Span(NamedTuple):
    start: float
    end: float
    name: str
    outcome: Outcome


def spans_of(entries: Iterable[Entry]) -> dict[Process, list[Span]]:
    """Return each process's calls, in the order of their starts."""
    measured: dict[Process, list[Span]] = defaultdict(list)
    found: dict[Process, list[Span]] = defaultdict(list)
    replies: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for entry in entries:
        spans, made_at = _of_batch(entry) if entry.name else _of_methods(entry)
        if entry.last_outcome == "lost":
            found[entry.process] += spans
        else:
            measured[entry.process] += spans
            replies[entry.process.worker].append((made_at, entry.received_at))
    clocks = {worker: WorkerClock(each) for worker, each in replies.items()}
    while measured:
        process, spans = measured.popitem()
        to_own = clocks[process.worker].to_own
        found[process] += (Span(to_own(start), to_own(end), name, outcome) for start, end, name, outcome in spans)
    return {process: sorted(spans) for process, spans in found.items() if spans}


def without_overlaps(spans: list[Span]) -> list[list[Span]]:
    """Share sorted spans out among as few rows as can be. Perfetto drops a span that overlaps another in its row."""
    rows: list[list[Span]] = []
    for span in spans:
        row = next((row for row in rows if row[-1].end <= span.start), None)
        if row is None:
            rows.append([span])
        else:
            row.append(span)
    return rows


def _of_batch(entry: Entry) -> tuple[list[Span], float]:
    *marks, made_at = items.times_of(entry.data)
    spans = [Span(start, end, entry.name, "done") for start, end in zip(marks[::2], marks[1::2], strict=True)]
    spans[-1] = spans[-1]._replace(outcome=entry.last_outcome)
    return spans, made_at


def _of_methods(entry: Entry) -> tuple[list[Span], float]:
    calls, made_at = times.unpack(entry.data)
    prefix = "" if entry.process.label == _FUNCTIONS_LABEL else f"{entry.process.label}."
    return [Span(start, end, prefix + method, outcome) for method, start, end, outcome in calls], made_at
