"""The recent events that the master remembers. A flood of one sort does not push out the others."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace

from remote.protocol.privacy import without_error
from remote.protocol.status import Event

PER_KIND = 100
ALIKE = 10
_UNTOLD = 200
_NUMBER = re.compile(r"\d+")


class Events:
    """Oldest first. Of events that are alike only the latest are kept, and the first of those counts the others."""

    def __init__(self) -> None:
        self._events: dict[int, Event] = {}
        self._by_kind: dict[str, dict[int, str]] = {}
        """For each kind, its events' numbers, with what each shares with those that are like it."""
        self._serial = 0
        self._untold: deque[Event] = deque(maxlen=_UNTOLD)

    def __iter__(self) -> Iterator[Event]:
        return iter(self._events.values())

    def add(self, event: Event) -> None:
        self._untold.append(event)
        self.restore(event)

    def restore(self, event: Event) -> None:
        """Enter an event without making news of it, as for one that an earlier master noted."""
        self._serial += 1
        self._events[self._serial] = event
        of_kind = self._by_kind.setdefault(event.kind, {})
        of_kind[self._serial] = likeness = _likeness(event)
        alike = [serial for serial, other in of_kind.items() if other == likeness]
        if len(alike) > ALIKE:
            del of_kind[alike[0]]
            heir = self._events[alike[1]]
            self._events[alike[1]] = replace(heir, count=heir.count + self._events.pop(alike[0]).count)
        elif len(of_kind) > PER_KIND:
            oldest = next(iter(of_kind))
            del of_kind[oldest], self._events[oldest]

    def take_news(self) -> list[Event]:
        """The latest of the events that were added since the last call."""
        news = list(self._untold)
        self._untold.clear()
        return news


def _likeness(event: Event) -> str:
    """Jobs are alike if they share a name and a cause, whatever its figures. Each worker stands for itself."""
    name, is_job, cause = event.text.partition(f" ({event.subject}) ")
    return f"{name} {_NUMBER.sub('', without_error(cause))}" if is_job else event.subject
