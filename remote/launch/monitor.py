"""Placing the monitor on a port, and starting it again when it dies."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import socket
import subprocess
import threading
from collections.abc import Iterator

from remote import home
from remote.exceptions import ClusterError
from remote.launch import daemons
from remote.launch.orders import MasterOrder, MonitorOrder
from remote.wire.host import Address

log = logging.getLogger(__name__)

_OFFSET = 100
_PORTS_TRIED = 50
_CHECK_S = 1.0
_LONGEST_PAUSE_S = 60.0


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


def launch(master: MasterOrder, token: str, listener: socket.socket) -> daemons.Starting:
    common = {"folder": master.folder, "foreground": master.foreground, "debug": master.debug}
    return daemons.launch(MonitorOrder(master.port, token, listener.fileno(), **common))  # type: ignore[arg-type]


def stop(master: Address) -> None:
    daemons.stop(one for one in home.running_daemons() if (one.role, one.address) == ("monitor", str(master)))


@contextlib.contextmanager
def kept_running(order: MasterOrder, master: Address, token: str) -> Iterator[None]:
    """For the master's process. A master that stops takes its monitor along; one that is killed leaves it to say so."""
    done = threading.Event()
    thread = threading.Thread(target=_revive, args=(order, token, done), name="xparl-monitor", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    stop(master)


def _revive(order: MasterOrder, token: str, done: threading.Event) -> None:
    """The port is the sign of life: it is free only when no monitor runs, and none is being started."""
    child: subprocess.Popen[bytes] | None = None
    pause_s = _CHECK_S
    while not done.wait(pause_s):
        if child and child.poll() is None:
            continue
        try:
            listener = socket.create_server(order.monitor)
        except OSError:
            continue
        log.warning("the monitor has died; starting it again")
        try:
            with listener, launch(order, token, listener) as starting:
                child, _ = starting.ready()
            pause_s = _CHECK_S
        except (ClusterError, OSError) as error:
            log.error("%s", error)
            pause_s = min(4 * pause_s, _LONGEST_PAUSE_S)
