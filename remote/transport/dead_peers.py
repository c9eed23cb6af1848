"""Breaking a TCP connection whose peer's machine no longer answers, and no other.

Keepalive covers an idle connection, but not one with data on its way, for which Linux waits a quarter of an hour.
`TCP_USER_TIMEOUT` would shorten that, but it also ends a connection whose peer is only stopped, or behind with reading,
though its kernel answers every probe. So the kernel is asked whether what it has sent is being answered.
"""

from __future__ import annotations

import contextlib
import math
import os
import socket
import struct
import sys
from typing import NamedTuple

from remote.transport.event_loop import EventLoop

_CHECKS = 8
"""Within one period of silence."""
_LONGEST_S = 86_400
_TCP_INFO = struct.Struct("=B2xB20xI16xI8xI")
"""The fields of `Traffic`, in Linux's `struct tcp_info`."""
_SYN_SENT = 2
"""Until the connection is made, the times mean nothing."""
_RESET_AT_CLOSE = struct.pack("ii", 1, 0)


class Traffic(NamedTuple):
    state: int
    unanswered_probes: int
    unacknowledged_packets: int
    since_sent_ms: int
    since_acknowledged_ms: int

    @property
    def awaits_answer(self) -> bool:
        """Probes of a full peer come up to two minutes apart, so one that is lost must not count."""
        sent_since = self.unacknowledged_packets > 0 and self.since_sent_ms <= self.since_acknowledged_ms
        return self.state != _SYN_SENT and (sent_since or self.unanswered_probes > 1)


def keepalive(silence_s: float) -> tuple[int, int]:
    """The seconds before and between probes, and how many may go unanswered."""
    silence_s = min(silence_s, _LONGEST_S)
    probe_s = max(math.ceil(silence_s / _CHECKS), 1)
    return probe_s, max(math.ceil(silence_s / probe_s) - 1, 1)


def borrowed(fd: int) -> socket.socket:
    """A socket that is somebody else's to close: `detach` it. With this type, Python leaves its blocking mode alone."""
    return socket.socket(type=socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0), fileno=fd)


class DeadPeerWatch:
    """Watches one connection until it is closed. It may be made on any thread, and acts only on TCP, on Linux."""

    def __init__(self, loop: EventLoop, fd: int, silence_s: float) -> None:
        self._loop, self._fd, self._silence_s = loop, fd, silence_s
        self._awaited = False
        self._inode = 0
        """By which we know that the descriptor has not been closed and used again."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._inode = os.fstat(fd).st_ino
                loop.post(self._check)

    def set_limit(self, silence_s: float) -> None:
        """Also sets the connection's keepalive to match."""
        self._silence_s = silence_s
        probe_s, count = keepalive(silence_s)
        with contextlib.suppress(OSError):
            sock = self._borrow()
            try:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe_s)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe_s)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, count)
            finally:
                sock.detach()

    def _borrow(self) -> socket.socket:
        if os.fstat(self._fd).st_ino != self._inode:
            raise OSError("the connection has been closed")
        return borrowed(self._fd)

    def _check(self) -> None:
        with contextlib.suppress(OSError):  # it is closed, or is not TCP
            sock = self._borrow()
            try:
                if self._is_dead(sock):
                    # What is unsent must not arrive once the peer is back, since its sender is told that it failed.
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_AT_CLOSE)
                    sock.shutdown(socket.SHUT_RDWR)
                else:
                    self._loop.later(min(self._silence_s, _LONGEST_S) / _CHECKS, self._check)
            finally:
                sock.detach()

    def _is_dead(self, sock: socket.socket) -> bool:
        """It takes two checks in a row, so that an answer has had time to come."""
        traffic = Traffic(*_TCP_INFO.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)))
        awaited, self._awaited = self._awaited, traffic.awaits_answer
        return awaited and self._awaited and traffic.since_acknowledged_ms >= self._silence_s * 1000
