"""Reserves ports for commands, which may bind them late or never.

A reservation is an abstract Unix socket that is named after the port. Like a port, it belongs to one network namespace,
and it ends with the process that holds it.
"""

from __future__ import annotations

import random
import socket
from collections.abc import Iterator
from typing import NamedTuple

from remote.system.host import LOOPBACK


class Claim(NamedTuple):
    port: int
    lock: socket.socket


def bind_addresses(host: str) -> list[str]:
    """An empty `host` means every interface. Loopback is always included, for processes on this machine."""
    return [host or "0.0.0.0"] if host in ("", "0.0.0.0", LOOPBACK) else [host, LOOPBACK]


def candidates(ports: tuple[int, int]) -> Iterator[int]:
    """Yield the inclusive range of ports from a random point on. For (0, 0), yield several tries at any free port."""
    first, last = ports
    count = last - first + 1
    start = random.SystemRandom().randrange(count)
    return (first + (start + step) % count for step in range(count if first else 20))


def _lock(port: int) -> socket.socket | None:
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0xparl-port-{port}")
    except OSError:
        lock.close()
        return None
    return lock


def is_reserved(port: int) -> bool:
    if lock := _lock(port):
        lock.close()
    return lock is None


def claim(ports: tuple[int, int]) -> Claim | None:
    """Reserve a port that is neither bound nor reserved, if there is one."""
    for candidate in candidates(ports):
        with socket.socket() as probe:
            try:
                probe.bind(("", candidate))
            except OSError:
                continue
            port = probe.getsockname()[1]
            if lock := _lock(port):
                return Claim(port, lock)
    return None
