"""What a process asks of Linux and the C library directly, such as to keep descendants from escaping."""

from __future__ import annotations

import ctypes
import fcntl
import os
import signal

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_MFD_CLOEXEC = 1
libc = ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, value: int) -> None:
    if libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def memory_file(name: str) -> int:
    """As `os.memfd_create`, which the builds of Python from conda lack."""
    fd: int = libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def trim_heap() -> None:
    """Give back the pages that imports and compiling have left free, if the C library is glibc."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def adopt_orphans() -> None:
    """Make this process the parent of any descendant whose own parent ends."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def take_group_along(group: int) -> None:
    """Have the kernel kill that process group when we end, however we end.

    We keep both ends of a pipe. Whichever is closed first, the other signals its owner.
    """
    for end in os.pipe():
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
