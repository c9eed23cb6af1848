"""This machine's identity and network addresses."""

from __future__ import annotations

import functools
import ipaddress
import os
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from remote.exceptions import ClusterError
from remote.protocol.records import WorkerSpec, printable

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 6006
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> Address:
        host, colon, port = text.strip().removeprefix("tcp://").partition(":")
        if not colon:
            port = str(DEFAULT_PORT)
        if not (host and len(host.split()) == 1 and port.isascii() and port.isdigit() and 0 < int(port) < 65536):
            raise ValueError(f"an address is HOST:PORT, with a name or an IPv4 address for HOST, not {text!r}")
        return cls(host, int(port))

    def resolved(self) -> Address:
        """Look the name up now, since ZeroMQ would do so on the one thread that carries all its traffic."""
        try:
            return Address(socket.gethostbyname(self.host), self.port)
        except (OSError, UnicodeError) as error:
            raise ClusterError(f"{self} is unreachable: the name cannot be resolved ({error})") from None


def hostname() -> str:
    return printable(socket.gethostname())


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() if sys.platform == "linux" else ""


def machine_id() -> str:
    """Return an id that is equal for two processes exactly if they share a loopback interface."""
    return f"{boot_id()}/{os.stat('/proc/self/ns/net').st_ino}" if sys.platform == "linux" else hostname()


def pid_namespace() -> str:
    """Return an id that is equal for two processes only if a pid means the same to both, or "" if that is unknown."""
    try:
        return f"{boot_id()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def is_local(ip: str) -> bool:
    """Return whether `ip` is one of this machine's own addresses."""
    try:
        return is_loopback(ip) or address_towards(ip) == ip
    except OSError:
        return False


def address_towards(ip: str) -> str:
    """Return this machine's address on the route to `ip`. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((ip, 9))
        return str(probe.getsockname()[0])


def outward_address() -> str:
    """Return the address that other machines most likely reach this one at, preferring the default route's."""
    import psutil

    routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:])
    preferred = [route[0] for route in routes if route[1] == route[7] == "00000000"]  # Destination and mask are zero.
    addresses, stats = psutil.net_if_addrs(), psutil.net_if_stats()
    for name in [*preferred, *(name for name in stats if stats[name].isup)]:
        for address in addresses.get(name, ()):
            if address.family == socket.AF_INET and not is_loopback(address.address):
                return address.address
    return LOOPBACK


def worker_ip(worker: WorkerSpec, master: Address) -> str:
    """Return the address at which this process reaches a worker and its jobs."""
    if worker.machine == machine_id():
        return LOOPBACK
    return master.host if worker.beside_master and not is_loopback(master.host) else worker.ip
