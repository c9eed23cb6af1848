"""Keepers that serve one command after another."""

import signal

import psutil
import pytest

from remote.protocol.records import PREEMPTED
from remote.worker.disk.job_log import JobLog
from tests.support.waiting import until_gone


@pytest.fixture
def lasting(monkeypatch):
    monkeypatch.setattr("remote.worker.jobs.keepers.IDLE_S", 600)


def run(rig, job, script="", **fields):
    """Return the pid of the command's keeper, and what the script printed."""
    rig.start(job, b"sh", b"-c", f"echo $PPID; {script}".encode(), **fields)
    assert rig.ending(job).cause == "finished"
    pieces, _ = JobLog(rig.runner.folders.root / job).read(0)
    keeper, *words = b"".join(data for _, data in pieces).decode().split()
    return int(keeper), words


def test_a_keeper_serves_its_user_again_and_keeps_nothing_of_the_last_job(rig, lasting):
    keeper, (orphan,) = run(rig, "a", "setsid sleep 600 & echo $!", env=((b"SECRET", b"1"),))
    assert not psutil.pid_exists(int(orphan))
    look = "echo ${SECRET-none} $XPARL_JOB_ID; ls /proc/self/fd"
    assert run(rig, "b", look) == (keeper, ["none", "b", "0", "1", "2", "3"])
    assert psutil.Process(keeper).cwd() == "/"
    assert run(rig, "c", user="bob")[0] != keeper


def test_a_keeper_leaks_no_descriptor(rig, lasting):
    count = "sleep 0.01; ls /proc/$PPID/fd"
    counts = [len(run(rig, f"job{number}", count)[1]) for number in range(12)]
    assert counts[-1] < counts[0] + 10


def test_an_idle_keeper_leaves(rig):
    keeper, _ = run(rig, "a")
    rig.until(lambda: not psutil.pid_exists(keeper))


def test_a_signal_to_an_idle_keeper_harms_no_job(rig, lasting):
    keeper = psutil.Process(run(rig, "a")[0])
    keeper.send_signal(signal.SIGTERM)
    assert run(rig, "b", "sleep 0.05")[0] == keeper.pid
    keeper.kill()
    until_gone([keeper])
    rig.loop.step(0)
    assert run(rig, "c")[0] != keeper.pid


def test_a_request_to_end_a_job_never_reaches_the_next(rig, lasting):
    rig.start("a", b"sleep", b"600")
    rig.until(lambda: rig.report("a").place)
    keeper = rig.runner.processes["a"].keeper_pid
    rig.runner.stop(("a", 1), PREEMPTED)
    assert rig.ending("a").cause == "preempted"
    assert run(rig, "b")[0] != keeper
    rig.until(lambda: not psutil.pid_exists(keeper))


def test_closing_the_template_lets_its_idle_keepers_go(rig, lasting):
    keeper = psutil.Process(run(rig, "a")[0])
    rig.runner.templates.close()
    until_gone([keeper])


@pytest.mark.parametrize(("script", "at_once"), [("true", True), ("false", False), ("sleep 600 &", False)])
def test_only_a_clean_exit_with_nothing_to_clear_is_reported_together_with_the_departure(rig, script, at_once):
    rig.start("a", b"sh", b"-c", script.encode())
    assert rig.ending("a").exit_code == (script == "false")
    ends = [action.report.gone for action in rig.state.take() if action.report.ending]
    assert ends == ([True] if at_once else [False, True])


def test_a_command_that_runs_in_a_folder_of_the_user_gets_no_private_one(rig, tmp_path):
    assert run(rig, "a", "pwd", cwd=bytes(tmp_path))[1] == [str(tmp_path)]
    assert not (rig.runner.folders.root / "a/files").exists() and not list(rig.runner.folders.files("a"))
