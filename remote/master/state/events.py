"""The recent events that the master remembers. A flood of one sort does not push out the others."""

import re
from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace

from remote.protocol.privacy import without_error
from remote.protocol.status import Event

PER_KIND = 100
ALIKE = 10
_MOST_UNLOGGED = 200
_NUMBER = re.compile(r"\d+")


class Events:
    """Events, oldest first. Of similar events only the latest are kept, and the oldest of those counts the rest."""

    def __init__(self) -> None:
        self._events: dict[int, Event] = {}
        self._by_kind: dict[str, dict[int, str]] = {}
        """For each kind, the `_likeness` of each of its events, by serial number."""
        self._serial = 0
        self._unlogged: deque[Event] = deque(maxlen=_MOST_UNLOGGED)

    def __iter__(self) -> Iterator[Event]:
        return iter(self._events.values())

    def add(self, event: Event) -> None:
        self._unlogged.append(event)
        self.restore(event)

    def restore(self, event: Event) -> None:
        """Enter an event without having it logged, as for an event that an earlier master noted."""
        self._serial += 1
        self._events[self._serial] = event
        of_kind = self._by_kind.setdefault(event.kind, {})
        of_kind[self._serial] = likeness = _likeness(event)
        alike = [serial for serial, other in of_kind.items() if other == likeness]
        if len(alike) > ALIKE:
            del of_kind[alike[0]]
            oldest_kept = self._events[alike[1]]
            self._events[alike[1]] = replace(oldest_kept, count=oldest_kept.count + self._events.pop(alike[0]).count)
        elif len(of_kind) > PER_KIND:
            oldest = next(iter(of_kind))
            del of_kind[oldest], self._events[oldest]

    def take_news(self) -> list[Event]:
        """Return the latest of the events that were added since the last call."""
        news = list(self._unlogged)
        self._unlogged.clear()
        return news


def _likeness(event: Event) -> str:
    """Return what similar events share: a job's name and cause without figures, or else the event's subject."""
    name, is_job, cause = event.text.partition(f" ({event.subject}) ")
    return f"{name} {_NUMBER.sub('', without_error(cause))}" if is_job else event.subject
