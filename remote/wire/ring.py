"""Shared memory between a caller and an actor on one machine: one ring for each direction."""

from __future__ import annotations

import mmap
import os
import re

from remote.resources import MIB

RING_BYTES = 8 * MIB
_OFFER = re.compile(rb"(\d{1,10}):(\d{1,10}):(xparl-[0-9a-f]{32})")


class Segment:
    """A memfd, which no crash can leak. Its pages cost nothing until they are first used."""

    def __init__(self, fd: int, offer: bytes = b"") -> None:
        self._fd = fd
        self.offer = offer
        memory = memoryview(mmap.mmap(fd, 2 * RING_BYTES))
        self.to_actor, self.to_caller = memory[:RING_BYTES], memory[RING_BYTES:]

    @classmethod
    def create(cls) -> Segment | None:
        name = f"xparl-{os.urandom(16).hex()}"
        try:
            fd = os.memfd_create(name)
        except OSError:
            return None
        try:
            os.ftruncate(fd, 2 * RING_BYTES)
            return cls(fd, f"{os.getpid()}:{fd}:{name}".encode())
        except OSError:
            os.close(fd)
            return None

    @classmethod
    def open(cls, offer: bytes) -> Segment | None:
        """Open the caller's segment, unless it is out of reach, as for another Unix user or in a container."""
        if not (match := _OFFER.fullmatch(offer)):
            return None
        pid, number, name = (part.decode() for part in match.groups())
        path, expected = f"/proc/{pid}/fd/{number}", f"/memfd:{name} (deleted)"
        try:
            if os.readlink(path) != expected:
                return None
            fd = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError:
            return None
        try:
            # The number could have been reused between the look and the opening.
            return cls(fd) if os.readlink(f"/proc/self/fd/{fd}") == expected else None
        except (OSError, ValueError):
            return None
        finally:
            os.close(fd)

    def withdraw(self) -> None:
        """Close the creator's descriptor, once the other side has had its chance to open it. The mapping stays."""
        if self.offer:
            self.offer = b""
            os.close(self._fd)
