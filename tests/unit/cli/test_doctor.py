import time

import pytest
from msgspec.structs import replace

from remote._version import VERSION
from remote.cli.commands.doctor import _check_agreement, _check_health
from remote.protocol.messages import Health
from remote.protocol.records import WorkerSpec
from remote.resources import GIB, MIB, UNIT
from remote.system import host

WORKER = WorkerSpec(id="w1", hostname="node", cpu=8 * UNIT, memory=GIB, slots=256)
HEALTHY = Health(0, VERSION, host.PYTHON_VERSION, 65536, 50 * GIB, [], (8000, 8008), [])


def test_a_healthy_worker_gives_no_finding():
    now = time.time()
    assert [*_check_health("node", WORKER, HEALTHY), *_check_agreement("node", VERSION, now + 1, now - 3600)] == []


@pytest.mark.parametrize(
    ("change", "result", "text", "fix"),
    [
        ({"python": "3.4"}, "failed", f"Python 3.4, and this machine {host.PYTHON_VERSION}", "XPARL_PYTHON"),
        ({"open_files": 1024}, "warning", "1024 files", "ulimit"),
        ({"disk_free": 5 * MIB}, "warning", "5 MiB", "--state_dir"),
        ({"port_range": (8000, 8007)}, "warning", "ports for 7 jobs", "--port_range"),
    ],
)
def test_each_trouble_names_its_fix(change, result, text, fix):
    (finding,) = _check_health("node", WORKER, replace(HEALTHY, **change))
    assert finding.result == result and text in finding.text and fix in finding.fix


@pytest.mark.parametrize("skew_s", [-3600, 3600])
def test_another_release_and_another_time_are_warned_of(skew_s):
    now = time.time()
    release, clock = _check_agreement("node", "0.0.1", now + skew_s, now)
    assert "0.0.1" in release.text and VERSION in release.text and "same release" in release.fix
    assert "clock" in clock.text and "time service" in clock.fix
