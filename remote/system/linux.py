"""Calls into Linux and the C library that Python's standard library does not offer."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import posix
import signal
import sys
import weakref
from collections.abc import Iterator
from typing import Any

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_MFD_CLOEXEC = 1
_SYS_PIDFD_OPEN = 434
_MAP_NORESERVE = 0x4000
_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20
_UNWRITTEN_FLAGS = bytes(flags for flags in range(256) if flags & _OF_FILE or not flags & (_PRESENT | _SWAPPED))
"""The top bytes of the entries in /proc/self/pagemap for a page that is still the file's own, or is not mapped yet."""
libc = ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, value: int) -> None:
    if libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def memory_file(name: str) -> int:
    """Do the same as `os.memfd_create`, which conda's builds of Python lack."""
    fd: int = libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def process_descriptor(pid: int) -> int:
    """Do the same as `os.pidfd_open`, which portable builds of Python lack. It is readable once the process exits."""
    fd: int = libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def map_privately(fd: int, size: int) -> Any:
    """Map a file copy-on-write, until nothing refers to the returned buffer. `mmap.mmap` would hold a descriptor."""
    libc.mmap.restype = ctypes.c_ssize_t
    length, access = ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE
    address = libc.mmap(None, length, access, mmap.MAP_PRIVATE | _MAP_NORESERVE, fd, ctypes.c_long(0))
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return memory


def is_unwritten(memory: Any) -> bool:
    """Whether no page of a mapping from `map_privately` has been written to. Without /proc, the answer is no."""
    first, count = ctypes.addressof(memory) // mmap.PAGESIZE, -(-len(memory) // mmap.PAGESIZE)
    try:
        fd = posix.open("/proc/self/pagemap", os.O_RDONLY)
        try:
            entries = posix.pread(fd, 8 * count, 8 * first)
        finally:
            posix.close(fd)
    except OSError:
        return False
    flags = entries[7 if sys.byteorder == "little" else 0 :: 8]
    return len(flags) == count and not flags.translate(None, _UNWRITTEN_FLAGS)


def reopen(fd: int, flags: int) -> int:
    """Return a descriptor of the same file that, unlike a duplicate, `only_user_of` counts as another user."""
    return posix.open(f"/proc/self/fd/{fd}", flags)


@contextlib.contextmanager
def only_user_of(fd: int) -> Iterator[bool]:
    """Say whether nobody else has the file open or mapped, and if so keep it that way. `fd` must be from `reopen`."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # The kernel signals when another wants in. This one is ignored.
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError:
        yield False
        return
    try:
        yield True
    finally:
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def trim_heap() -> None:
    """Give back the pages that imports and compiling have left free, if the C library is glibc."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def adopt_orphans() -> None:
    """Make this process the parent of any descendant whose own parent ends."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_group_at_exit(group: int) -> tuple[int, int]:
    """Have the kernel kill a process group when this process ends, however it ends.

    This process keeps both ends of a pipe open. When it exits and one end closes, the other end signals the group.
    The ends are returned, to be closed once the group is gone.
    """
    ends = os.pipe()
    for end in ends:
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return ends
