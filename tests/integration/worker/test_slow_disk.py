"""A worker whose state folder blocks is not dead, unless it is frozen or the folder blocks for good."""

import pytest

from remote.protocol import messages as m
from remote.protocol.records import Command, JobSpec
from remote.resources import UNIT, Resources
from tests.support.faults import TIMEOUT_S, frozen, job_of, until_workers
from tests.support.machine import CHECKOUT
from tests.support.waiting import until

_SLOW_DISK = """
    import os, sys, time
    from remote.worker import backup_heartbeat

    def block(event, args):
        if event in ("open", "os.mkdir") and "remote.worker.server" in sys.modules and "/jobs/job" in str(args[0]):
            while os.path.exists({flag!r}):
                time.sleep(0.02)

    sys.addaudithook(block)
    backup_heartbeat.TIMEOUTS = {timeouts}
"""


def hold_up(machine, timeouts=40):
    """Gives the file whose removal lets the disk answer again."""
    flag = machine.write("blocked", "")
    machine.write("slow/sitecustomize.py", _SLOW_DISK.format(flag=str(flag), timeouts=timeouts))
    machine.start("--cpu_num", 1, "--worker_timeout", TIMEOUT_S, env={"PYTHONPATH": f"{CHECKOUT}:slow"})
    spec = JobSpec("job", "job", Resources(UNIT), command=Command())
    machine.ask(m.SubmitCommands(spec, [m.Task("job", (b"true",))]), m.Queued)
    until(lambda: held_s(machine), "the worker to say that it is held up")
    return flag


def held_s(machine):
    (worker,) = machine.status()["workers"]
    return int(worker["reason"].partition("held up for ")[2].partition(" s")[0] or 0)


def test_a_disk_that_blocks_past_the_timeout_loses_no_worker_and_no_job(machine):
    flag = hold_up(machine)
    until(lambda: held_s(machine) > TIMEOUT_S + 1, "the timeout to pass")
    flag.unlink()
    until(lambda: job_of(machine, "job")["state"] == "succeeded" and not held_s(machine), "the job to end")
    assert [event["kind"] for event in machine.status()["events"]] == ["joined"]


def test_a_loop_that_stays_stuck_is_given_up_on_and_rejoins_when_it_goes_on(machine):
    flag = hold_up(machine, timeouts=0.5)
    until(lambda: not machine.status()["workers"], "the worker to be given up on")
    flag.unlink()
    until_workers(machine, 1)


@pytest.mark.long
def test_a_worker_that_freezes_while_it_is_held_up_is_given_up_on(machine):
    flag = hold_up(machine)
    with frozen(*machine.daemons("worker")):
        until(lambda: not machine.status()["workers"], "the worker to be given up on")
        flag.unlink()
