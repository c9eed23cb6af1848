"""Supervises the monitor's process: gives it a port, and restarts it when it dies or hangs."""

import contextlib
import errno
import logging
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

from remote.exceptions import ClusterError
from remote.home import daemon_records
from remote.launch.daemons import start_stop
from remote.launch.daemons.config import MasterConfig, MonitorConfig
from remote.system.host import Address

log = logging.getLogger(__name__)

PORT_OFFSET = 100
"""The monitor's usual port is this far above the master's."""
_PORTS_TRIED = 50
_CHECK_S = 1.0
_LONGEST_PAUSE_S = 60.0
_SLOW_ANSWERS_S = 10.0
"""A healthy monitor may wait this long for a busy master."""


def listen(ip: str, port: int | None, master_port: int) -> socket.socket:
    """Listen on `port`, or else on the first free one of a fixed series, so that open pages survive a restart."""
    if port == master_port:
        raise ClusterError(f"--monitor_port must differ from the master's port, {port}")
    usual = master_port + PORT_OFFSET
    first = usual if usual + _PORTS_TRIED <= 65536 else master_port - PORT_OFFSET
    ports = [port] if port else [one for one in (usual, *range(first, first + _PORTS_TRIED)) if one <= 65535]
    for candidate in ports:
        try:
            return socket.create_server((ip, candidate))
        except OSError as error:
            assert error.errno
            why = os.strerror(error.errno).lower()
            if error.errno != errno.EADDRINUSE:
                break
    raise ClusterError(f"the monitor cannot listen on {ip}:{candidate}: {why}. See --monitor_host and --monitor_port")


def launch(master: MasterConfig, token: str, listener: socket.socket) -> start_stop.StartingDaemon:
    fields: dict[str, Any] = {"folder": master.folder, "foreground": master.foreground, "debug": master.debug}
    return start_stop.StartingDaemon(MonitorConfig(master.port, token, listener.fileno(), **fields))


def _monitors_of(master: Address) -> Iterator[daemon_records.Daemon]:
    return (one for one in daemon_records.running_daemons() if (one.role, one.address) == ("monitor", str(master)))


def stop(master: Address) -> None:
    start_stop.stop(_monitors_of(master))


@contextlib.contextmanager
def kept_running(config: MasterConfig, master: Address, token: str) -> Iterator[None]:
    """Supervise from the master's process. A clean stop ends the monitor; after a crash it stays to report that."""
    if config.monitor is None:
        yield
        return
    done = threading.Event()
    thread = threading.Thread(target=_supervise, args=(config, master, token, done), name="xparl-monitor", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    stop(master)


class _Watchdog:
    """Kills a monitor that stops touching its record. It counts checks, not time, in case the master was stalled."""

    def __init__(self, master: Address, timeout_s: float) -> None:
        self._master, self._timeout_s = master, timeout_s
        self._monitor: daemon_records.Daemon | None = None
        self._touched_ns, self._silent_s = 0, 0.0

    def check(self) -> None:
        if not (self._monitor and self._monitor.is_running()):
            self._monitor = next(_monitors_of(self._master), None)
        if self._monitor:
            before, self._touched_ns = self._touched_ns, self._monitor.path.stat().st_mtime_ns
            self._silent_s = self._silent_s + _CHECK_S if self._touched_ns == before else 0
            if self._silent_s > self._timeout_s:
                log.warning("the monitor has shown no sign of life for %.0f s; killing it", self._silent_s)
                self._silent_s = 0
                os.kill(self._monitor.pid, signal.SIGKILL)


def _supervise(config: MasterConfig, master: Address, token: str, done: threading.Event) -> None:
    """Restart the monitor whenever its port is free, which means that no monitor runs and none is being started."""
    assert config.monitor
    child: subprocess.Popen[bytes] | None = None
    pause_s = _CHECK_S
    watchdog = _Watchdog(master, 2 * config.settings.worker_timeout_s + _SLOW_ANSWERS_S)
    while not done.wait(pause_s):
        with contextlib.suppress(OSError):  # The monitor has just ended.
            watchdog.check()
        if child and child.poll() is None:
            continue
        try:
            listener = socket.create_server(config.monitor)
        except OSError:
            continue
        log.warning("the monitor has died; starting it again")
        try:
            with listener, launch(config, token, listener) as starting:
                child, _ = starting.ready()
            pause_s = _CHECK_S
        except (ClusterError, OSError) as error:
            log.error("%s", error)
            pause_s = min(4 * pause_s, _LONGEST_PAUSE_S)
