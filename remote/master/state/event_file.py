"""Keeps recent events over a restart. Events are only for display, so a damaged file or a full disk stops nothing."""

import logging
import threading
import time
from pathlib import Path

import msgspec

from remote.home import locations
from remote.master.state.events import Events
from remote.protocol.status import Event

log = logging.getLogger(__name__)

_PERIOD_S = 1.0


class EventFile:
    """Restores `events` from `path`, and then logs and saves new ones. With no path, events are only logged."""

    def __init__(self, events: Events, path: Path | None) -> None:
        self._events, self._path = events, path
        self._unsaved, self._saved_at = False, 0.0
        self._writer: threading.Thread | None = None
        try:
            for event in msgspec.json.decode(path.read_bytes(), type=list[Event]) if path else ():
                events.restore(event)
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            log.warning("starting without the earlier events: %s", error)

    def keep_up(self) -> None:
        """Log new events, and save them soon. A thread does the writing, because writing waits for the disk."""
        self._log_news()
        is_writing = self._writer and self._writer.is_alive()
        if self._path and self._unsaved and not is_writing and time.monotonic() >= self._saved_at + _PERIOD_S:
            self._unsaved, self._saved_at = False, time.monotonic()
            self._writer = threading.Thread(target=_save, args=(self._path, list(self._events)), name="xparl-events")
            self._writer.start()

    def close(self) -> None:
        self._log_news()
        if self._writer:
            self._writer.join()
        if self._path and self._unsaved:
            _save(self._path, list(self._events))

    def _log_news(self) -> None:
        for event in self._events.take_news():
            log.info("%s", event.text)
            self._unsaved = True


def _save(path: Path, events: list[Event]) -> None:
    try:
        locations.write_private(path, msgspec.json.encode(events))
    except OSError as error:
        log.warning("the events were not saved: %s", error)
