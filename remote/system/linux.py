"""Calls into Linux and the C library that Python's standard library does not offer."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import signal
import weakref
from typing import Any

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_MFD_CLOEXEC = 1
_MAP_NORESERVE = 0x4000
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


def trim_heap() -> None:
    """Give back the pages that imports and compiling have left free, if the C library is glibc."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def adopt_orphans() -> None:
    """Make this process the parent of any descendant whose own parent ends."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_group_at_exit(group: int) -> None:
    """Have the kernel kill a process group when this process ends, however it ends.

    This process keeps both ends of a pipe open. When it exits and one end closes, the other end signals the group.
    """
    for end in os.pipe():
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
