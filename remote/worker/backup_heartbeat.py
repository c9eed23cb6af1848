"""Sends a worker's heartbeats for a limited time while its event loop is held up, as by a slow network disk.

Jobs' folders and logs are written on the event loop, since a thread would slow every start and all output. The backup
thread touches no disk, and has a connection of its own, since a socket belongs to one thread.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from remote.access.find_master import Access
from remote.protocol import messages as m
from remote.protocol.records import Settings, WorkerLoad
from remote.resources import format_duration
from remote.transport.session import Session

TIMEOUTS = 40
"""After this many worker timeouts the event loop counts as stuck for good, and the heartbeats stop."""
_LATE_BEATS = 1.5


class BackupHeartbeat:
    """`run` needs a thread of its own, and calls `on_sent` there after each heartbeat that it sends."""

    def __init__(self, worker: str, access: Access, on_sent: Callable[[], object]) -> None:
        self._worker, self._access, self._on_sent = worker, access, on_sent
        self._last = time.monotonic(), Settings(), WorkerLoad(), list[str]()

    def note_heartbeat(self, settings: Settings, load: WorkerLoad, clients: list[str]) -> None:
        """Note that the event loop has sent a heartbeat of its own."""
        self._last = time.monotonic(), settings, load, clients

    def run(self, stopped: threading.Event) -> None:
        while not stopped.is_set():
            beat_at, settings, _, _ = self._last
            left_s = beat_at + _LATE_BEATS * settings.heartbeat_s - time.monotonic()
            if left_s > 0:
                stopped.wait(left_s)
            else:
                self._send_while_held_up(stopped)

    def _send_while_held_up(self, stopped: threading.Event) -> None:
        """The limit is counted in heartbeats, so that a pause of the whole machine uses none of it up."""
        beat_at, settings, load, clients = last = self._last
        beats_left = TIMEOUTS * settings.worker_timeout_s / settings.heartbeat_s
        while self._last is last:
            beats_left -= 1
            if beats_left >= 0:
                held = format_duration(max(round(time.monotonic() - beat_at), 1))
                trouble = f"has been held up for {held}, as by a slow disk"
                self._send(m.Heartbeat(replace(load, trouble=trouble), clients, self._worker), settings)
            if stopped.wait(settings.heartbeat_s):
                return

    def _send(self, beat: m.Heartbeat, settings: Settings) -> None:
        try:
            with Session.with_master(self._access.address, self._access.token, settings.worker_timeout_s / 2) as master:
                master.ask(beat, m.Done)
        except Exception:  # The next heartbeat tries again. Nothing is logged, since the log may be on the slow disk.
            return
        self._on_sent()
