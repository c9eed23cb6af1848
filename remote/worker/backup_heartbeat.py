"""Sends a worker's heartbeats for a limited time while its loop is held up, as by a slow network disk.

Making a job's folder and writing its log stay on the loop, since handing them to a thread would slow every start and
all output. The stand-in touches no disk, and has a connection of its own, since a socket belongs to one thread.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from remote.protocol import messages as m
from remote.protocol.records import Settings, WorkerLoad
from remote.resources import format_duration
from remote.transport.session import Session

TIMEOUTS = 40
"""After this many of the cluster's worker timeouts the loop counts as stuck for good, and the worker falls silent."""
_LATE_BEATS = 1.5


class BackupHeartbeat:
    """`on_sent` is called on its thread."""

    def __init__(self, worker: str, connect: Callable[[float], Session], on_sent: Callable[[], object]) -> None:
        self._worker, self._connect, self._on_sent = worker, connect, on_sent
        self._last = time.monotonic(), Settings(), WorkerLoad(), list[str]()
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="xparl-stand-in", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def note_beat(self, settings: Settings, load: WorkerLoad, clients: list[str]) -> None:
        """The loop has come round."""
        self._last = time.monotonic(), settings, load, clients

    def _run(self) -> None:
        while not self._stopped.is_set():
            beat_at, settings, _, _ = self._last
            if (left_s := beat_at + _LATE_BEATS * settings.heartbeat_s - time.monotonic()) > 0:
                self._stopped.wait(left_s)
            else:
                self._cover()

    def _cover(self) -> None:
        """Until the loop comes round. The limit is counted in beats, so a pause of the whole machine uses none up."""
        beat_at, settings, load, clients = last = self._last
        beats_left = TIMEOUTS * settings.worker_timeout_s / settings.heartbeat_s
        while self._last is last:
            if (beats_left := beats_left - 1) >= 0:
                held = format_duration(max(round(time.monotonic() - beat_at), 1))
                trouble = f"has been held up for {held}, as by a slow disk"
                self._send(m.Heartbeat(replace(load, trouble=trouble), clients, self._worker), settings)
            if self._stopped.wait(settings.heartbeat_s):
                return

    def _send(self, beat: m.Heartbeat, settings: Settings) -> None:
        try:
            with self._connect(settings.worker_timeout_s / 2) as master:
                master.ask(beat, m.Done)
        except Exception:  # the next beat tries again, and the worker's log may lie on the disk that is slow
            return
        self._on_sent()
