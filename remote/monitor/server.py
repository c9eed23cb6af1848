"""The monitor's process: it keeps the history, and serves the pages from the first visit on."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from remote.credentials.tokens import Token
from remote.exceptions import ClusterError
from remote.home import daemon_records
from remote.monitor.cluster_cache import ClusterCache
from remote.monitor.history import STEP_S, UsageHistory
from remote.monitor.master_connection import MasterConnection
from remote.system.host import Address
from remote.transport.backoff import Backoff
from remote.transport.event_loop import EventLoop

log = logging.getLogger(__name__)

_SAVE_S = 60.0
_SETTLE_S = 2.0  # The first sample waits this long for a new cluster's workers, or the history would open with a dip.


class Monitor:
    """Serves in `run`, until `stop`. `listener` is a socket that already listens."""

    def __init__(self, listener: socket.socket, master: Address, token: Token, folder: Path) -> None:
        self._listener = listener
        self._cache = ClusterCache(MasterConnection(master, token), UsageHistory())
        self._history_file = folder / "history.json"
        self._loop = EventLoop()
        self._stopped = threading.Event()
        self._record = daemon_records.Daemon.of_this_process("monitor", master).path
        self._serving = self._web_is_alive = False

    def connect(self) -> None:
        self._cache.history.load(self._history_file)
        self._cache.master.reconnect()

    def run(self) -> None:
        self._in_thread("xparl-history", self._keep_history)
        # The web server starts at the first visit, since its libraries are a third of this process's start and memory.
        self._loop.watch(self._listener.fileno(), self._first_visit)
        try:
            self._loop.run()
        finally:
            self._stopped.set()
            self._cache.history.save(self._history_file)

    def stop(self) -> None:
        """Any thread or signal handler may call this."""
        self._loop.stop()

    def _in_thread(self, name: str, work: Callable[[], None]) -> None:
        """Run `work` in a thread whose end stops the monitor. Only a monitor that exits is restarted."""

        def run() -> None:
            try:
                work()
            except Exception:
                log.exception("crashed")
            finally:
                self.stop()

        threading.Thread(target=run, name=name, daemon=True).start()

    def _first_visit(self) -> None:
        self._loop.unwatch(self._listener.fileno())
        self._in_thread("xparl-web", self._serve)

    def _serve(self) -> None:
        self._serving = True
        import uvicorn

        from remote.monitor.app import make_app

        # There is no access log, since the address that signs a browser in holds a key.
        config = uvicorn.Config(make_app(self._cache), log_config=None, access_log=False, lifespan="off", ws="none")
        config.callback_notify, config.timeout_notify = self._note_web_alive, 0
        uvicorn.Server(config).run([self._listener])

    async def _note_web_alive(self) -> None:
        self._web_is_alive = True

    def _touch_record(self) -> None:
        """Show that both threads are alive. The master kills a monitor whose record stays untouched."""
        if self._web_is_alive or not self._serving:
            self._web_is_alive = False
            with contextlib.suppress(OSError):
                os.utime(self._record)

    def _keep_history(self) -> None:
        master, backoff = self._cache.master, Backoff()
        next_poll, next_save = time.monotonic() + _SETTLE_S, time.monotonic() + _SAVE_S
        while True:
            now = time.monotonic()
            try:
                if not master.is_up:
                    master.reconnect()
                    backoff.reset()
                if now >= next_poll:
                    next_poll = now + STEP_S
                    self._cache.poll()
            except ClusterError as error:
                log.debug("%s", error)
            if now >= next_save:
                next_save = now + _SAVE_S
                self._cache.history.save(self._history_file)
            self._touch_record()
            if self._stopped.wait(1 if master.is_up else backoff.next_delay_s()):
                return
