"""A daemon ends when its own state is broken, and not when a request merely fails."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from remote.exceptions import ClusterError
from remote.master.server import Master
from remote.master.services import cluster_status
from remote.master.state.job_lifecycle import JobLifecycle
from remote.master.state.store import Store
from remote.protocol import messages as m
from remote.protocol.records import Command, JobSpec, Settings
from remote.resources import UNIT, Resources
from remote.transport.session import Session
from tests.support.batch import submit
from tests.support.machine import CHECKOUT
from tests.support.waiting import until


def fail(*_):
    raise KeyError("planted")


def command(job):
    return m.SubmitCommands(JobSpec(job, "job", Resources(UNIT), command=Command()), [m.Task(job, (b"true",))])


@pytest.fixture
def served(tmp_path):
    master = Master(tmp_path, 0, Settings(host="127.0.0.1"))
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(master.run)
        try:
            with Session.with_master(master.address, master.token) as session:
                session.ask(command("before"), m.Queued)
                yield session, running
        finally:
            master.stop()


def test_a_request_that_fails_and_leaves_the_ledger_whole_is_only_refused(served, monkeypatch):
    session, _ = served
    monkeypatch.setattr(cluster_status, "_outline", fail)
    with pytest.raises(ClusterError, match="the request failed"):
        session.ask(m.GetStatus(), m.Status)
    assert session.ask(m.ListJobs(), m.JobIds).ids == ["before"]


@pytest.mark.parametrize("step", ["_enqueue", "schedule"])
def test_a_broken_master_ends_with_a_report_and_stores_nothing_more(served, monkeypatch, tmp_path, caplog, step):
    session, running = served
    monkeypatch.setattr(JobLifecycle, step, fail)
    with pytest.raises(ClusterError):
        session.ask(command("after"), m.Queued)
    assert "its own state was broken" in str(running.exception(30)) and "KeyError: 'planted'" in caplog.text
    with closing(Store(tmp_path / "master.db")) as store:
        assert [(job.spec.id, job.state) for job in store.load().jobs] == [("before", "queued")]


@pytest.mark.parametrize(("script", "state"), [("sleep 600 &", "succeeded"), ("true", "failed")])
def test_a_worker_that_has_lost_track_of_a_job_ends_and_the_job_is_not_left_running(machine, script, state):
    """An exit that leaves nothing to clear is reported only by the broken step, so that job is lost with its worker."""
    machine.write("planted/sitecustomize.py", "from remote.worker.runner import Runner; Runner.on_gone = None")
    machine.start("--cpu_num", 1, env={"PYTHONPATH": f"{CHECKOUT}:planted"})
    (job,) = submit(machine, "--", "sh", "-c", script)
    until(
        lambda: [each.state for each in machine.ask(m.FULL_STATUS, m.Status).cluster.jobs] == [state], f"{job} to end"
    )
    until(lambda: not machine.daemons("worker"), "the worker to end")
    (log,) = machine.home.glob("hosts/*/*/logs/worker-*.log")
    assert "the worker's own state is broken" in log.read_text()
