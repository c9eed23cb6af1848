"""Starts that do not get on, with a real runner and real templates, and ticks that the test gives."""

import errno
import os
import sys

import psutil
import pytest

from remote.job_protocol import messages as job_messages
from remote.protocol.records import PREEMPTED
from remote.worker.disk.job_log import JobLog
from remote.worker.jobs.start_deadlines import BUILD_S, PREEMPTION_S, STEP_S
from tests.support import wheels
from tests.support.faults import frozen
from tests.support.waiting import until_gone


def test_a_download_has_a_deadline_only_while_it_stands_still_and_the_master_is_there(rig):
    rig.start("job", bundle="0" * 64)
    rig.runner.bundles.received += 1
    rig.runner.tick(STEP_S)
    rig.state.phase = "offline"
    rig.runner.tick(STEP_S)
    rig.state.phase = "registered"
    rig.runner.tick(STEP_S - 1)
    assert not rig.report("job").ending
    rig.runner.tick(1)
    ending = rig.ending("job")
    assert ending.cause == "not_started" and "on w for its shipped files" in ending.text


@pytest.mark.parametrize("what", ["its interpreter", "its process"])
def test_a_template_that_hangs_fails_its_job_and_is_replaced(rig, what):
    if what == "its process":
        rig.template().suspend()
    rig.start("job")
    hung = rig.runner.templates.pids()
    rig.runner.tick(STEP_S)
    assert f"for {what}" in rig.ending("job").text and not any(map(psutil.pid_exists, hung))
    rig.start("next")
    assert rig.ending("next").cause == "finished"


def test_a_build_has_a_long_deadline_that_its_output_renews(rig, tmp_path, monkeypatch):
    for name, value in wheels.no_index(tmp_path).items():
        monkeypatch.setenv(name, value)
    build = wheels.HeldBuild(tmp_path, "slow", tmp_path / "jobs")
    rig.start("job", os.fsencode(sys.executable), packages=("slow",))
    backend = psutil.Process(rig.until(build.pids)[0])
    for elapsed_s in (BUILD_S, BUILD_S - 1):
        rig.runner.tick(elapsed_s)
    assert not rig.report("job").ending
    rig.runner.tick(1)
    assert "for its packages to be installed" in rig.ending("job").text
    until_gone([backend])


def test_a_keeper_that_hangs_is_reported_at_once_and_then_killed(rig, monkeypatch):
    monkeypatch.setattr("remote.worker.jobs.process._KEEPER_GRACE_S", 0)
    os.mkfifo(rig.runner.bundles.blobs.folder / ("0" * 64))  # opening it blocks
    rig.start("job", bundle="0" * 64)
    rig.until(lambda: rig.runner.processes["job"].keeper_pid)
    rig.runner._remove_shipped_files = lambda _: None
    rig.runner.tick(STEP_S)
    assert "for its process to start" in rig.report("job").ending.text
    assert rig.ending("job").cause == "not_started"


@pytest.mark.parametrize(("kind", "count"), [(job_messages.Spawn, 2), (job_messages.Fork, 1), (job_messages.Fork, 2)])
def test_a_send_that_fails_ends_one_job_and_holds_up_no_other(rig, monkeypatch, kind, count):
    def send(sock, note, fds=(), real=job_messages.send):
        sent.append(type(note))
        if type(note) is kind and sent.count(kind) == count:
            raise OSError(errno.ENOBUFS, "No buffer space")
        real(sock, note, fds)

    sent = []
    monkeypatch.setattr(job_messages, "send", send)
    for job in "abc":
        rig.start(job)
    assert ["No buffer space" in rig.ending(job).text for job in "abc"] == [count == 1, count == 2, False]
    assert rig.ending("c").cause == "finished"


@pytest.mark.parametrize("dies_in_time", [True, False])
def test_a_low_job_that_does_not_die_is_named_and_closes_the_worker_until_it_is_gone(rig, dies_in_time):
    rig.start("low", b"sleep", b"1000")
    rig.until(lambda: rig.report("low").place)
    rig.runner.tick(STEP_S)
    assert not rig.report("low").ending
    with frozen(psutil.Process(rig.runner.processes["low"].keeper_pid)):
        rig.runner.stop(("low", 1), PREEMPTED)
        rig.start("high", preempts=["low"])
        rig.runner.tick(PREEMPTION_S - 1)
        assert not rig.runner.starts.trouble
        rig.runner.tick(1)
        assert b"for the end of low job low" in JobLog(rig.runner.folders.root / "high").read(0)[0][0][1]
        if not dies_in_time:
            rig.runner.tick(STEP_S)
            assert "for the end of low job low" in rig.ending("high").text
        assert rig.runner.starts.trouble == "cannot end low job low"
    assert rig.ending("low").cause == "preempted" and not rig.runner.starts.trouble
    assert rig.ending("high").cause == ("finished" if dies_in_time else "lost")


def test_a_template_is_told_nothing_about_the_jobs_that_it_forks(rig, monkeypatch):
    def send(sock, note, fds=(), real=job_messages.send):
        sent.append((sock, note))
        real(sock, note, fds)

    sent = []
    monkeypatch.setattr(job_messages, "send", send)
    rig.template()
    (template,) = rig.runner.templates._templates.values()
    assert [note for sock, note in sent if sock is template._sock] == [job_messages.Fork()]
