"""Signals the descendants of this process. It reads /proc itself, since importing psutil would slow each template."""

from __future__ import annotations

import contextlib
import os


def signal_all(*numbers: int) -> None:
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        children.setdefault(_parent_of(pid), []).append(pid)
    family = [os.getpid()]
    for pid in family:
        family += children.pop(pid, ())
    parents = set(family)
    for pid in family[1:]:
        if _parent_of(pid) in parents:  # Otherwise the process has ended, and its pid may be another's by now.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                for number in numbers:
                    os.kill(pid, number)


def _parent_of(pid: int) -> int:
    """Return 0 for a process that is gone or hidden."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return int(file.read().rpartition(b")")[2].split()[1])
    except (FileNotFoundError, ProcessLookupError, PermissionError, IndexError):
        return 0
