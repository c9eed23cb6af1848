"""The short cut between a caller and an actor on one machine.

ZeroMQ hands each frame to an I/O thread on either side, and those four wake-ups cost more than all the rest of a call.
So once ZeroMQ has checked the caller's token, the two share a Unix socket for frames and a ring for each direction's
large buffers. A frame that the Unix socket will not take at once makes a detour through ZeroMQ, so a send never blocks.

Order holds by two rules. A receiver empties the lane before it takes a frame from ZeroMQ, and counts that frame in
shared memory. A sender stays off the lane until that count has caught up with its own.
"""

from __future__ import annotations

import mmap
import os
import socket
import struct

from remote.resources import MIB
from remote.system.shared_memory import Segment, map_offered

RING_BYTES = 8 * MIB
_COUNTS_BYTES = 4096
_SEGMENT_BYTES = _COUNTS_BYTES + 2 * RING_BYTES
_FRAME_BYTES = 160 * 1024
_UNCLAIMED = 256
_NO_SIGPIPE = int(getattr(socket, "MSG_NOSIGNAL", 0))


def _address(greeting: str) -> str:
    return f"\0xparl-{greeting}"


class LocalSocket:
    def __init__(self, sock: socket.socket, mapping: mmap.mmap, side: int) -> None:
        self._socket, self.fd = sock, sock.fileno()
        memory = memoryview(mapping)
        counts = memory[:16].cast("Q")
        self._ours, self._theirs = counts[side : side + 1], counts[1 - side : 2 - side]
        rings = memory[_COUNTS_BYTES : _COUNTS_BYTES + RING_BYTES], memory[_COUNTS_BYTES + RING_BYTES :]
        self.ring_out, self.ring_in = rings[side], rings[1 - side]
        self._buffer = memoryview(mmap.mmap(-1, _FRAME_BYTES, mmap.MAP_PRIVATE))
        self._detours = 0
        self.ended = False
        """The peer has closed its end, which now reads as ready for ever."""

    def send(self, frame: bytes | memoryview) -> bool:
        """Returns False if the frame must make the detour."""
        if self._detours == self._theirs[0] and len(frame) <= _FRAME_BYTES:
            try:
                self._socket.send(frame, _NO_SIGPIPE)
                return True
            except OSError as error:
                if error.errno is None:  # from a signal's handler, so the frame may have gone
                    raise
        self.note_own_detour()
        return False

    def note_own_detour(self) -> None:
        self._detours += 1

    def receive(self) -> memoryview | None:
        """A frame, which is valid until the next call."""
        try:
            size = self._socket.recv_into(self._buffer)
        except BlockingIOError:
            return None
        except ConnectionResetError:  # the peer left frames of ours unread; its own are still to be had
            return self.receive()
        self.ended = not size
        return self._buffer[:size] if size else None

    def count_detour(self) -> None:
        self._ours[0] += 1

    def close(self) -> None:
        self._socket.close()


def offer(greeting: str) -> tuple[LocalSocket, Segment] | None:
    """The caller's half. It may be used once the actor has said, over ZeroMQ, that the other end is its own."""
    sock = segment = None
    try:
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        segment = Segment(_SEGMENT_BYTES)
        sock.connect(_address(greeting))
        if struct.unpack("3I", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1] != os.geteuid():
            raise PermissionError("another Unix user listens there")
        sock.send(segment.offer.encode(), _NO_SIGPIPE)
        return LocalSocket(sock, segment.map(), side=0), segment
    except OSError:
        for made in (sock, segment):
            if made:
                made.close()
        return None


class LocalSocketListener:
    """The actor's half. It reads nothing from a connection but an offer, and uses none that ZeroMQ does not repeat."""

    def __init__(self, greeting: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._unclaimed: list[socket.socket] = []
        try:
            self._socket.bind(_address(greeting))
            self._socket.listen(_UNCLAIMED)
        except OSError:
            self._socket.close()

    def claim(self, offered: str) -> LocalSocket | None:
        sock = self._find(offered.encode()) if offered else None
        if sock and (mapping := map_offered(offered, _SEGMENT_BYTES)):
            return LocalSocket(sock, mapping, side=1)
        if sock:
            sock.close()
        return None

    def _find(self, offered: bytes) -> socket.socket | None:
        while len(self._unclaimed) > _UNCLAIMED:
            self._unclaimed.pop(0).close()
        for _ in range(_UNCLAIMED):
            try:
                self._unclaimed.append(self._socket.accept()[0])
            except OSError:
                break
        for sock in self._unclaimed:
            sock.setblocking(False)
            try:
                if sock.recv(200, socket.MSG_PEEK) == offered:
                    sock.recv(200)
                    self._unclaimed.remove(sock)
                    return sock
            except OSError:
                continue
        return None
