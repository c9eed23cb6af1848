"""A master that is stopped, not dead, keeps its connections open. No wait depends on it for ever."""

import select
import subprocess

import psutil
import pytest

from tests.support.console import Console
from tests.support.faults import QUICK, frozen, kill, until_workers
from tests.support.waiting import until


def test_no_wait_outlasts_its_limit_and_the_master_is_told_everything_when_it_wakes(machine):
    machine.start("--cpu_num", 3, *QUICK)
    client = Console(machine)
    pid = client("""
        survivor, running, restartable = start(), start(), start(max_restarts=1)
        remote.gather([survivor.add(1), running.add(1), restartable.add(1)])
        queued = start(name="queued", start_timeout=float("inf"))
        late = start(name="late", start_timeout=3)
        restartable.pid().get()
    """)
    with frozen(*machine.daemons("master")):
        kill(*(process for process in machine.processes() if process.pid == pid))
        client("unheard, doomed = start(start_timeout=1), start(start_timeout=float('inf'))")
        for error in client("outcomes([late.add(1), unheard.add(1)])"):
            assert error.startswith("ResourceError") and "is absent" in error
        client("[remote.destroy(each) for each in (queued, doomed, late, unheard, running, restartable)]")
        assert client("survivor.add(1).get()") == 2
    until_workers(machine, 1)
    assert client("others = start(), start(); outcomes([each.add(1) for each in (survivor, *others)])") == [3, 1, 1]
    client.exit()
    machine.until_all_free()


@pytest.mark.long
def test_a_command_that_waits_for_a_job_says_that_the_master_is_away_and_then_goes_on(machine):
    machine.start("--cpu_num", 1)
    job = machine.xparl("submit", "--", "sh", "-c", "until test -e go; do sleep 0.1; done").stdout.strip()
    waiting = machine.spawn("-m", "remote", "wait", job, stderr=subprocess.PIPE)
    # One connection carries the questions. The second, on which the job is followed, is made last.
    until(lambda: len(psutil.Process(waiting.pid).net_connections()) == 2, "the command to follow the job")
    with frozen(*machine.daemons("master")):
        assert select.select([waiting.stderr], [], [], 60)[0] and "is away" in waiting.stderr.readline()
    machine.write("go", "")
    assert waiting.wait(60) == 0
