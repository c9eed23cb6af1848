"""Ports for tests that run side by side.

A port that the kernel picks may be picked again, for anyone's connection, before the test's daemon has bound it or
while that daemon is being restarted. So these lie below the kernel's range, and each is reserved on the whole machine.
"""

import random
import socket

SPAN = 25
_MONITOR_OFFSET = 100
_FIRSTS = [
    block + step for block in range(10_000, 32_000, 2 * _MONITOR_OFFSET) for step in range(0, _MONITOR_OFFSET, SPAN)
]
_reservations = []


def is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
        return True


def free_port():
    """The first of `SPAN` free ports. They, and those of a monitor 100 above, are the caller's until `release`."""
    for first in random.SystemRandom().sample(_FIRSTS, len(_FIRSTS)):
        reservation = socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0xparl-test-ports-{first}")  # an abstract name has a port's scope, and ends with us
        except OSError:
            reservation.close()
            continue
        _reservations.append(reservation)
        if all(is_free(first + offset + step) for offset in (0, _MONITOR_OFFSET) for step in range(SPAN)):
            return first
    raise AssertionError("every port for tests is taken")


def release():
    while _reservations:
        _reservations.pop().close()
