"""Identifies the file behind mapped memory, so that another process can open that same file.

This module uses `posix` instead of `os`, because a far actor wraps the functions of `os` to show its client's files.
"""

from __future__ import annotations

import mmap
import os
import posix
import sys
from collections.abc import Iterator
from typing import NamedTuple

from remote.system import host

Stamp = tuple[int, int]
"""A file's size and the time of its last change."""

_FILE_PAGE = 1 << 61


class File(NamedTuple):
    boot_id: str
    device: int
    inode: int
    path: str
    pid: int
    """A process that has the file open. A deleted file can only be reached through such a process."""
    descriptor: int

    @classmethod
    def at(cls, path: str, descriptor: int = -1) -> File:
        status = posix.stat(path if descriptor < 0 else descriptor)
        return cls(host.boot_id(), status.st_dev, status.st_ino, path, os.getpid(), descriptor)

    @property
    def key(self) -> tuple[str, int, int]:
        return self.boot_id, self.device, self.inode

    def stamp(self) -> Stamp | None:
        """Return the file's stamp, or None if the path no longer leads to this file."""
        status = _status(self.path)
        return (status.st_size, status.st_mtime_ns) if status and self._matches(status, None) else None

    def open(self, flags: int, stamp: Stamp | None = None) -> int | None:
        """Return a descriptor, or None if unreachable. A stamp also identifies the file on another machine's mount."""
        for path in self._candidate_paths():
            status = _status(path)
            if status and self._matches(status, stamp):
                try:
                    descriptor = posix.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
                except OSError:
                    continue
                if self._matches(posix.fstat(descriptor), stamp):  # The file may have been replaced since the check.
                    return descriptor
                posix.close(descriptor)
        return None

    def _candidate_paths(self) -> Iterator[str]:
        yield self.path
        if self.boot_id == host.boot_id():
            yield f"/proc/{self.pid}/fd/{self.descriptor}"
            yield from _descriptors(self.pid)
            yield from _descriptors(os.getpid())

    def _matches(self, status: os.stat_result, stamp: Stamp | None) -> bool:
        if (host.boot_id(), status.st_dev, status.st_ino) == self.key:
            return True
        return status.st_ino == self.inode and (status.st_size, status.st_mtime_ns) == stamp


class Mapped(NamedTuple):
    """A shared mapping of a file, so that a change to either is a change to both."""

    file: File
    origin: int
    """The address at which the file's first byte would lie."""
    is_writable: bool


UNKNOWN = File("unknown", 0, 0, "", 0, -1)
"""Stands for a file that no other process can open."""


def mapped_at(address: int) -> Mapped | None:
    """Return the mapping at `address`, or None for private or anonymous memory. Raise `OSError` without /proc."""
    with open(posix.open("/proc/self/maps", os.O_RDONLY), "rb") as lines:
        for line in lines:
            # This quickly skips most private mappings.
            if b"s " not in line[:40]:
                continue
            span, rights, offset, _, inode, *name = line.rstrip(b"\n").split(None, 5)
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < end and rights.endswith(b"s"):
                path = os.fsdecode(name[0]) if name else ""
                if not path.startswith("/") or path == "/dev/zero (deleted)":
                    return None
                return Mapped(_file_named(path, int(inode)), start - int(offset, 16), b"w" in rights)
    return None


def may_be_mapped(address: int) -> bool:
    """Rule out ordinary memory at a hundredth of the cost of `mapped_at`. The address must be readable."""
    import ctypes

    ctypes.string_at(address, 1)  # This loads the page, since the kernel describes only pages that are present.
    try:
        descriptor = posix.open("/proc/self/pagemap", os.O_RDONLY)
        try:
            entry = posix.pread(descriptor, 8, address // mmap.PAGESIZE * 8)
        finally:
            posix.close(descriptor)
    except OSError:
        return False
    return bool(int.from_bytes(entry, sys.byteorder) & _FILE_PAGE)


def _file_named(path: str, inode: int) -> File:
    """The device in /proc/self/maps is not the one that `stat` gives on btrfs and overlayfs, so look the file up."""
    try:
        if not path.endswith(" (deleted)"):
            return File.at(path)
        for link in _descriptors(os.getpid()):
            status = _status(link)
            if status and status.st_ino == inode and posix.readlink(link) == path:
                return File.at(path, int(link.rpartition("/")[2]))
    except OSError:
        pass
    return UNKNOWN


def _descriptors(pid: int) -> list[str]:
    try:
        return [f"/proc/{pid}/fd/{number}" for number in posix.listdir(f"/proc/{pid}/fd")]
    except OSError:
        return []


def _status(path: str) -> os.stat_result | None:
    try:
        return posix.stat(path)
    except OSError:
        return None
