"""A faster path for frames between a caller and an actor on one machine.

ZeroMQ hands each frame to an I/O thread on either side, and those four wake-ups cost more than all the rest of a call.
So once ZeroMQ has checked the caller's token, the two sides use a Unix socket for frames, and a ring buffer in shared
memory for each direction's large buffers. A frame that the Unix socket cannot take at once goes through ZeroMQ instead,
so a send never blocks. Such a frame is called a detour.

Two rules keep the frames in order. A receiver empties the Unix socket before it takes a detour, and then counts the
detour in shared memory. A sender does not use the Unix socket again until the receiver has counted all its detours.
"""

from __future__ import annotations

import mmap
import os
import socket
import struct

from remote.resources import MIB
from remote.system.shared_memory import Segment, map_offered

RING_BYTES = 8 * MIB
_COUNTS_BYTES = 4096  # The segment's first page holds the number of detours that each side has taken.
_SEGMENT_BYTES = _COUNTS_BYTES + 2 * RING_BYTES
_FRAME_BYTES = 160 * 1024
_MOST_UNCLAIMED = 256
_NO_SIGPIPE = int(getattr(socket, "MSG_NOSIGNAL", 0))


def _address(greeting: str) -> str:
    return f"\0xparl-{greeting}"


class LocalSocket:
    def __init__(self, sock: socket.socket, mapping: mmap.mmap, side: int) -> None:
        self._socket, self.fd = sock, sock.fileno()
        memory = memoryview(mapping)
        counts = memory[:16].cast("Q")
        self._taken_here, self._taken_by_peer = counts[side : side + 1], counts[1 - side : 2 - side]
        rings = memory[_COUNTS_BYTES : _COUNTS_BYTES + RING_BYTES], memory[_COUNTS_BYTES + RING_BYTES :]
        self.ring_out, self.ring_in = rings[side], rings[1 - side]
        self._buffer = memoryview(mmap.mmap(-1, _FRAME_BYTES, mmap.MAP_PRIVATE))
        self._detours_sent = 0
        self.ended = False  # The peer has closed its end, so the descriptor stays readable for ever.

    def send(self, frame: bytes | memoryview) -> bool:
        """Return False if the frame was not sent and must go through ZeroMQ."""
        if self._detours_sent == self._taken_by_peer[0] and len(frame) <= _FRAME_BYTES:
            try:
                self._socket.send(frame, _NO_SIGPIPE)
                return True
            except OSError as error:
                if error.errno is None:  # A signal handler raised this, so the frame may have been sent.
                    raise
        self.note_own_detour()
        return False

    def note_own_detour(self) -> None:
        self._detours_sent += 1

    def receive(self) -> memoryview | None:
        """Return the next frame, or None. The frame is valid only until the next call."""
        try:
            size = self._socket.recv_into(self._buffer)
        except BlockingIOError:
            return None
        except ConnectionResetError:  # The peer closed with frames unread. What it sent can still be read.
            return self.receive()
        self.ended = not size
        return self._buffer[:size] if size else None

    def count_detour(self) -> None:
        self._taken_here[0] += 1

    def close(self) -> None:
        self._socket.close()


def make_offer(greeting: str) -> tuple[LocalSocket, Segment] | None:
    """Make the caller's end. Use it only once the actor has confirmed, over ZeroMQ, that it holds the other end."""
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
    """Makes the actor's ends. Anyone can connect, so a socket is used only if a HELLO repeats the offer sent on it."""

    def __init__(self, greeting: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._unclaimed: list[socket.socket] = []
        try:
            self._socket.bind(_address(greeting))
            self._socket.listen(_MOST_UNCLAIMED)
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
        while len(self._unclaimed) > _MOST_UNCLAIMED:
            self._unclaimed.pop(0).close()
        for _ in range(_MOST_UNCLAIMED):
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
