"""Placing the monitor on a port, and starting it again when it dies or hangs."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator

from remote.exceptions import ClusterError
from remote.home import daemon_records
from remote.launch.daemons import start_stop
from remote.launch.daemons.config import MasterConfig, MonitorConfig
from remote.system.host import Address

log = logging.getLogger(__name__)

_OFFSET = 100
_PORTS_TRIED = 50
_CHECK_S = 1.0
_LONGEST_PAUSE_S = 60.0
_SLOW_ANSWERS_S = 10.0
"""A sound monitor may wait this long on a busy master."""


def usual_port(master_port: int) -> int:
    return master_port + _OFFSET


def listen(ip: str, port: int | None, master_port: int) -> socket.socket:
    """A port that was asked for must be had. Else the first free one of a fixed series will do, so that a cluster
    that is started again has the same address, and open pages find it."""
    if port == master_port:
        raise ClusterError(f"--monitor_port must differ from the master's port, {port}")
    usual = usual_port(master_port)
    first = usual if usual + _PORTS_TRIED <= 65536 else master_port - _OFFSET
    ports = [port] if port else [usual] * (usual <= 65535) + list(range(first, first + _PORTS_TRIED))
    for candidate in ports:
        try:
            return socket.create_server((ip, candidate))
        except OSError as error:
            assert error.errno
            why = os.strerror(error.errno).lower()
            if error.errno != errno.EADDRINUSE:
                break
    raise ClusterError(f"the monitor cannot listen on {ip}:{candidate}: {why}. See --monitor_host and --monitor_port")


def launch(master: MasterConfig, token: str, listener: socket.socket) -> start_stop.Starting:
    common = {"folder": master.folder, "foreground": master.foreground, "debug": master.debug}
    return start_stop.launch(MonitorConfig(master.port, token, listener.fileno(), **common))  # type: ignore[arg-type]


def _monitors_of(master: Address) -> Iterator[daemon_records.Daemon]:
    return (one for one in daemon_records.running_daemons() if (one.role, one.address) == ("monitor", str(master)))


def stop(master: Address) -> None:
    start_stop.stop(_monitors_of(master))


@contextlib.contextmanager
def kept_running(config: MasterConfig, master: Address, token: str) -> Iterator[None]:
    """For the master's process. A master that stops takes its monitor along; one that is killed leaves it to say so."""
    if config.monitor is None:
        yield
        return
    done = threading.Event()
    thread = threading.Thread(target=_revive, args=(config, master, token, done), name="xparl-monitor", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    stop(master)


class _Watchdog:
    """A monitor touches its record every second. Checks are counted, not time, so a stall of ours counts for little."""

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


def _revive(config: MasterConfig, master: Address, token: str, done: threading.Event) -> None:
    """The port is the sign of life: it is free only when no monitor runs, and none is being started."""
    assert config.monitor
    child: subprocess.Popen[bytes] | None = None
    pause_s = _CHECK_S
    watchdog = _Watchdog(master, 2 * config.settings.worker_timeout_s + _SLOW_ANSWERS_S)
    while not done.wait(pause_s):
        with contextlib.suppress(OSError):  # it has just ended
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
