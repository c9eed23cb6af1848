import os

import psutil
import pytest

from remote.resources import MIB, UNIT
from remote.worker.machine import hardware


class Kernel:
    """A /proc/self and the cgroup folders that it points to."""

    def __init__(self, folder):
        self.proc = folder
        self._append("mountinfo", "22 1 8:1 / /media/odd\x0cname rw - ext4 /dev/sda1 rw")

    def mount(self, controllers, group, files, root="/", name=None):
        """No controllers means version 2."""
        point = self.proc / (name or controllers or "unified")
        system = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw,nsdelegate"
        escaped = str(point).replace(" ", r"\040")
        self._append("mountinfo", f"30 22 0:26 {root} {escaped} rw,nosuid shared:4 - {system}")
        self._append("cgroup", f"{len(controllers)}:{controllers}:{group}")
        for path, text in files.items():
            (point / path).parent.mkdir(parents=True, exist_ok=True)
            (point / path).write_text(f"{text}\n")

    def _append(self, name, line):
        with (self.proc / name).open("a") as file:
            print(line, file=file)

    def cpus(self):
        return hardware.usable_cpu(self.proc) / UNIT


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    return Kernel(tmp_path)


def test_without_cgroups_affinity_and_the_machines_memory_count(kernel):
    assert kernel.cpus() == 16
    assert hardware.usable_memory(kernel.proc) == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("quota", "cpus"),
    [("max 100000", 16), ("400000 100000", 4), ("250000 100000", 2), ("5000 100000", 1), ("6400000 100000", 16)],
)
def test_a_version_2_quota_gives_whole_cpus_within_affinity(kernel, quota, cpus):
    kernel.mount("", "/job", {"job/cpu.max": quota})
    assert kernel.cpus() == cpus


@pytest.mark.parametrize(("quota", "cpus"), [(-1, 16), (150000, 3)])
def test_a_version_1_quota(kernel, quota, cpus):
    kernel.mount("cpuset", "/other", {"other/cpu.cfs_quota_us": 1, "other/cpu.cfs_period_us": 1})
    kernel.mount("cpu,cpuacct", "/job", {"job/cpu.cfs_quota_us": quota, "job/cpu.cfs_period_us": 50000})
    assert kernel.cpus() == cpus


def test_a_parents_limit_counts_and_a_siblings_does_not(kernel):
    files = {"a/b/cpu.max": "800000 100000", "a/cpu.max": "300000 100000", "a/c/cpu.max": "100000 100000"}
    kernel.mount("", "/a/b", files | {"a/b/memory.max": "max", "a/memory.max": 64 * MIB, "a/c/memory.max": MIB})
    assert kernel.cpus() == 3
    assert hardware.usable_memory(kernel.proc) == 64 * MIB


def test_a_container_sees_its_own_cgroup_at_the_top_of_the_mount(kernel):
    kernel.mount("memory", "/docker/1f", {"memory.limit_in_bytes": 32 * MIB}, root="/docker/1f")
    assert hardware.usable_memory(kernel.proc) == 32 * MIB


def test_both_versions_side_by_side(kernel):
    kernel.mount("memory", "/job", {"job/memory.limit_in_bytes": 9223372036854771712})
    kernel.mount("", "/a:b", {"a:b/cpu.max": "200000 100000"}, name="with blanks")
    assert kernel.cpus() == 2
    assert hardware.usable_memory(kernel.proc) == psutil.virtual_memory().total


def test_memory_limits_name_the_machine_and_each_cgroup_that_lowers_them(kernel):
    kernel.mount("", "/a/b/c", {"a/memory.max": 8 * MIB, "a/b/memory.max": 9 * MIB, "a/b/c/memory.max": MIB})
    limits = hardware.memory_limits(kernel.proc)
    assert [limit.size for limit in limits] == [psutil.virtual_memory().total, 8 * MIB, MIB]
    assert len({limit.id for limit in limits}) == 3
