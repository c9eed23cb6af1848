"""Ports that are promised to commands, which may bind them late or never.

A promise is an abstract Unix socket named after the port. It has a port's scope, and ends with its holder.
"""

from __future__ import annotations

import random
import socket
from collections.abc import Iterator
from typing import NamedTuple


class Claim(NamedTuple):
    port: int
    lock: socket.socket


def candidates(ports: tuple[int, int]) -> Iterator[int]:
    """The inclusive range from a random point on; for (0, 0), several tries at any port."""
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


def is_promised(port: int) -> bool:
    if lock := _lock(port):
        lock.close()
    return lock is None


def claim(ports: tuple[int, int]) -> Claim | None:
    """A port that is neither bound nor promised, if there is one."""
    for candidate in candidates(ports):
        with socket.socket() as probe:
            try:
                probe.bind(("", candidate))
            except OSError:
                continue
            if lock := _lock(port := probe.getsockname()[1]):
                return Claim(port, lock)
    return None
