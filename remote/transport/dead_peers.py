"""Breaks a TCP connection whose peer's machine no longer answers, and no other connection.

Keepalive covers an idle connection, but not one with data in flight, for which Linux waits a quarter of an hour.
`TCP_USER_TIMEOUT` would shorten that, but also ends a connection whose peer is only stopped or slow to read. So this
module asks the local kernel whether the peer's kernel still acknowledges what is sent to it.
"""

from __future__ import annotations

import contextlib
import math
import os
import socket
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

from remote.transport.event_loop import EventLoop

_CHECKS = 8  # A connection is checked this many times within its silence timeout.
_LONGEST_S = 86_400
_TCP_INFO = struct.Struct("=B2xB20xI16xI8xI")  # The fields of `Traffic`, in Linux's `struct tcp_info`.
_SYN_SENT = 2  # In this TCP state the connection is not made yet, so the times mean nothing.
_RESET_AT_CLOSE = struct.pack("ii", 1, 0)


class Traffic(NamedTuple):
    state: int
    unanswered_probes: int
    unacknowledged_packets: int
    since_sent_ms: int
    since_acknowledged_ms: int

    @property
    def awaits_answer(self) -> bool:
        """One lost probe does not count, since probes of a peer with a full buffer come up to two minutes apart."""
        sent_since = self.unacknowledged_packets > 0 and self.since_sent_ms <= self.since_acknowledged_ms
        return self.state != _SYN_SENT and (sent_since or self.unanswered_probes > 1)


def keepalive(silence_s: float) -> tuple[int, int]:
    """Return the seconds before and between keepalive probes, and how many probes may go unanswered."""
    silence_s = min(silence_s, _LONGEST_S)
    probe_s = max(math.ceil(silence_s / _CHECKS), 1)
    return probe_s, max(math.ceil(silence_s / probe_s) - 1, 1)


@contextlib.contextmanager
def borrowed(fd: int) -> Iterator[socket.socket]:
    """Use a descriptor that other code owns as a socket. With this type, Python leaves the blocking mode alone."""
    sock = socket.socket(type=socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0), fileno=fd)
    try:
        yield sock
    finally:
        sock.detach()


def check_period_s(silence_s: float) -> float:
    return min(silence_s, _LONGEST_S) / _CHECKS


class DeadPeerCheck:
    """The check of one connection, which its owner runs once in each `check_period_s`. It acts on TCP, on Linux."""

    def __init__(self, fd: int, silence_s: float) -> None:
        self._fd, self._silence_s = fd, silence_s
        self._awaited = False
        self._inode = 0  # A different inode shows that the descriptor has been closed and used again.
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._inode = os.fstat(fd).st_ino

    def run(self) -> bool:
        """Break the connection if its peer is dead. Return whether there is still a connection to check."""
        with contextlib.suppress(OSError), self._borrow() as sock:
            if not self._is_dead(sock):
                return True
            # Unsent data must not arrive once the peer is back, since its sender is told that the send failed.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_AT_CLOSE)
            sock.shutdown(socket.SHUT_RDWR)
        return False

    def set_limit(self, silence_s: float) -> None:
        """Change the silence timeout, and set the connection's keepalive to match."""
        self._silence_s = silence_s
        probe_s, count = keepalive(silence_s)
        with contextlib.suppress(OSError), self._borrow() as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe_s)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe_s)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, count)

    def _borrow(self) -> contextlib.AbstractContextManager[socket.socket]:
        if not self._inode or os.fstat(self._fd).st_ino != self._inode:
            raise OSError("the connection has been closed")
        return borrowed(self._fd)

    def _is_dead(self, sock: socket.socket) -> bool:
        """A peer is dead only if two checks in a row find it silent, so that an answer has had time to come."""
        traffic = Traffic(*_TCP_INFO.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)))
        awaited, self._awaited = self._awaited, traffic.awaits_answer
        return awaited and self._awaited and traffic.since_acknowledged_ms >= self._silence_s * 1000


class DeadPeerWatch(DeadPeerCheck):
    """Runs the check on a timer until the connection is closed. It may be made on any thread."""

    def __init__(self, loop: EventLoop, fd: int, silence_s: float) -> None:
        super().__init__(fd, silence_s)
        self._loop = loop
        if self._inode:
            loop.post(self._repeat)

    def _repeat(self) -> None:
        if self.run():
            self._loop.later(check_period_s(self._silence_s), self._repeat)
