"""What the suite relies on to run side by side, and to leave nothing out."""

import re
import socket

from remote.protocol import messages as m
from tests.support import ports
from tests.support.fake_members import Crowd
from tests.support.waiting import until

SKIPPERS = {
    "file": "pytest.importorskip('absent')",
    "mark": "@pytest.mark.skip\ndef test(): pass",
    "fixture": "@pytest.fixture\ndef host(): raise unittest.SkipTest('needs root')\ndef test(host): pass",
    "expected": "@pytest.mark.xfail\ndef test(): assert 0",
}


def test_in_ci_every_kind_of_skip_fails_except_among_the_gpu_tests(machine):
    for name, source in SKIPPERS.items():
        for path in (f"tests/gpu/test_gpu_{name}.py", f"tests/test_{name}.py"):
            machine.write(path, f"import pytest, unittest\n{source}")
    flags = "-p", "tests.support.no_skips", "--continue-on-collection-errors"
    result = machine.python("-m", "pytest", *flags, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, check=False)
    assert result.returncode == 1
    assert set(re.findall(r"^(?:FAILED|ERROR) tests/test_(\w+)\.py", result.stdout, re.MULTILINE)) == set(SKIPPERS)
    assert "1 failed, 3 skipped, 1 xfailed, 3 errors" in result.stdout


def test_ports_are_neither_given_twice_nor_in_use(machine):
    mine = ports.free_port()
    source = f"from tests.support import ports; ports._FIRSTS = [{mine}]; ports.free_port()"
    assert "every port for tests is taken" in machine.python("-c", source, check=False).stderr
    assert ports.is_free(mine)
    with socket.create_server(("127.0.0.1", mine)):
        assert not ports.is_free(mine)


def test_stand_in_workers_end_a_job_that_is_cancelled(machine):
    machine.start("--cpu_num", 0)
    with Crowd(machine.address, machine.token()) as crowd:
        crowd.add_worker("node")
        (job,) = crowd.submit("Actor", cpu=1)
        until(lambda: [each for each in machine.status()["jobs"] if each["pid"]], "the job to start")
        machine.ask(m.CancelJobs([job]), m.Done)
        machine.until_all_free()
