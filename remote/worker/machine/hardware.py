"""Finds how many CPUs and how much memory this process may use, given its affinity and its cgroups."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from remote.protocol.records import MemoryLimit
from remote.resources import UNIT
from remote.system import host


def usable_cpu(proc: Path = Path("/proc/self")) -> int:
    """Return the CPUs in parts of `UNIT`. A quota is rounded down to whole CPUs, but never below one."""
    counts = [len(os.sched_getaffinity(0))]
    for folder in _cgroups("cpu", proc):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            counts.append(max(int(quota[0]) // int(quota[1]), 1))
    return min(counts) * UNIT


def usable_memory(proc: Path = Path("/proc/self")) -> int:
    return min(limit.size for limit in memory_limits(proc))


def memory_limits(proc: Path = Path("/proc/self")) -> tuple[MemoryLimit, ...]:
    """Return the machine's memory, and then each cgroup of this process that has a lower limit than its parents.

    A cgroup is identified by its inode, since its path differs between a container and the host.
    """
    limits = [MemoryLimit(host.boot_id(), psutil.virtual_memory().total)]
    for folder in reversed(list(_cgroups("memory", proc))):
        for word in _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes"):
            if word.isdigit() and int(word) < limits[-1].size:
                limits.append(MemoryLimit(f"{host.boot_id()}/{folder.stat().st_ino}", int(word)))
    return tuple(limits)


def _cgroups(controller: str, proc: Path) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its parents, for cgroups of version 1 and version 2."""
    own = {}
    for line in _lines(proc / "cgroup"):
        _, controllers, path = line.split(":", 2)
        own.update(dict.fromkeys(controllers.split(","), Path(path)))
    for line in _lines(proc / "mountinfo"):
        mount, _, system = line.partition(" - ")
        root, mount_point = map(_unescape, mount.split(" ")[3:5])
        kind, options = system.split()[0], system.split()[-1].split(",")
        group = own.get("" if kind == "cgroup2" else controller)
        if group and (kind == "cgroup2" or (kind == "cgroup" and controller in options)):
            inside = group.relative_to(root) if group.is_relative_to(root) else Path()
            yield from (mount_point / level for level in (inside, *inside.parents))


def _unescape(field: str) -> str:
    """The kernel writes a blank or a backslash in a path as three octal digits."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _lines(path: Path) -> list[str]:
    """Split only at newlines, since `splitlines` would also split at characters that a path may hold."""
    try:
        return [line for line in os.fsdecode(path.read_bytes()).split("\n") if line]
    except OSError:
        return []


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()
