"""Draining, idle timeouts, allocations that end, and workers that could be launched."""

import pytest
from msgspec.structs import replace

from remote.protocol import messages as m
from remote.protocol.records import Command, JobSpec, Settings
from remote.worker.state import Exit, WorkerState
from tests.support.decisions import Rig, needs, worker_spec


def queue(rig, *jobs, resources=None, time_limit_s=0.0):
    spec = JobSpec("template", "sweep", resources or needs(cpu=1), command=Command(time_limit_s=time_limit_s))
    return rig.owner.ask(m.SubmitCommands(spec, [m.Task(job, (b"run",)) for job in jobs]))


def job(rig, name):
    return rig.owner.ask(m.Explain(name)).job


def worker_states(rig):
    return [worker.state for worker in rig.owner.ask(m.GetStatus()).cluster.workers]


def join(rig, name="w", **fields):
    return rig.owner.again().register(replace(worker_spec(name, cpu=2), **fields))


def test_a_draining_worker_keeps_its_jobs_and_takes_no_more_until_resumed():
    rig = Rig()
    worker = join(rig)
    queue(rig, "first")
    rig.owner.ask(m.Drain("w", True))
    rig.owner.again().attach().submit("actor")
    rig.wait(1, worker)
    assert (job(rig, "first").state, job(rig, "actor").state, worker_states(rig)) == ("running", "queued", ["draining"])
    assert "the worker on w is draining" in job(rig, "actor").reason
    rig.owner.ask(m.Drain("w", False))
    assert job(rig, "actor").state == "running"


def test_a_request_is_told_of_a_draining_worker_that_has_room_while_the_others_are_busy():
    rig = Rig()
    join(rig, "busy"), join(rig, "idle")
    rig.owner.ask(m.Drain("idle", True))
    queue(rig, "a", "b", "c")
    assert "the worker on idle is draining" in job(rig, "c").reason


def test_draining_outlasts_a_broken_connection_and_a_new_master():
    rig = Rig()
    worker = join(rig)
    worker.close()
    rig.owner.ask(m.Drain("w", True))
    back = worker.again().register(worker.spec, epoch=2)
    state = WorkerState(worker.spec, Settings())
    state.handle(*back.got(m.Drain))
    state.connected()
    later = Rig()
    later.owner.again().ask(*state.take())
    assert worker_states(rig) == worker_states(later) == ["draining"]


def test_a_worker_is_named_by_id_or_host_and_drained_only_by_its_own_user_or_the_owner():
    rig = Rig()
    ann, bob = rig.member("ann"), rig.member("bob")
    for name, host in (("w11", "node.lab"), ("w12", "node.lab"), ("w2", "other")):
        ann.again().register(replace(worker_spec(name), hostname=host))
    assert "several workers" in ann.ask(m.Drain("w1", True)).text
    assert all("neither" in ann.ask(m.Drain(text, True)).text for text in ("nobody", ""))
    assert "only the cluster's owner" in bob.ask(m.Drain("w2", True)).text
    assert [spec.id for spec in ann.ask(m.Drain("NODE", True)).workers] == ["w11", "w12"]
    assert worker_states(rig) == ["draining", "draining", "ready"]


def test_a_worker_is_sent_away_once_it_has_had_no_job_for_its_idle_timeout():
    rig = Rig()
    worker = join(rig, idle_timeout_s=3)
    queue(rig, "long")
    rig.wait(4, worker)
    worker.end("long")
    rig.wait(2, worker)
    queue(rig, "brief")
    worker.end("brief")
    rig.wait(2.8, worker)
    assert worker_states(rig) == ["ready"]
    rig.wait(0.4)
    assert (worker_states(rig), worker.got(m.Dismiss)) == ([], [m.Dismiss("left after 3 s without a job")])


@pytest.mark.parametrize(("idle_timeout_s", "leaves"), [(0, False), (60, True)])
def test_an_idle_worker_whose_master_is_gone_leaves_by_itself(idle_timeout_s, leaves):
    state = WorkerState(replace(worker_spec("w"), idle_timeout_s=idle_timeout_s), Settings())
    state.tick(60)
    assert not state.take()
    state.tick(60)
    assert any(isinstance(action, Exit) and not action.failed for action in state.take()) == leaves


def test_a_worker_takes_no_job_whose_time_limit_outlasts_its_allocation():
    rig = Rig()
    worker = join(rig, cpu=80_000, ends_at=rig.wall + 100)
    assert "will end before its time limit" in queue(rig, "long", time_limit_s=101).unfit
    queue(rig, "short", time_limit_s=99)
    queue(rig, "unlimited")
    rig.wait(2, worker)
    worker.ask(m.Heartbeat(m.WorkerLoad()))
    queue(rig, "late", time_limit_s=99)
    assert list(rig.cluster.jobs.running) == ["short", "unlimited"]


def demand(rig, count, **fields):
    return rig.owner.ask(m.Launchable(replace(worker_spec("shape", cpu=4), **fields), count)).workers


def test_demand_is_the_workers_that_the_waiting_requests_would_fill():
    rig = Rig()
    join(rig)
    assert demand(rig, 9) == 0
    queue(rig, *"abcdefg")
    queue(rig, "gpu", resources=needs(gpu=1))
    queue(rig, "long", resources=needs(cpu=4), time_limit_s=500)
    assert [demand(rig, 9), demand(rig, 9, ends_at=rig.wall + 100), demand(rig, 1), demand(rig, 0)] == [3, 2, 1, 0]


def test_a_request_that_only_a_launchable_worker_fits_waits_for_it():
    rig = Rig()
    worker = join(rig)
    client = rig.owner.again().attach()
    demand(rig, 1)
    client.submit("fits", needs(cpu=4))
    client.submit("huge", needs(cpu=5))
    assert "waits for a worker to be launched" in job(rig, "fits").reason
    rig.wait(31, worker)
    client.submit("later", needs(cpu=4))
    assert [job(rig, name).state for name in ("fits", "huge", "later")] == ["queued", "failed", "failed"]


def test_a_request_that_would_outlast_any_launchable_worker_is_told_so():
    rig = Rig()
    join(rig)
    demand(rig, 1, ends_at=rig.wall + 100)
    assert "will end before its time limit" in queue(rig, "long", resources=needs(cpu=4), time_limit_s=500).unfit


def test_a_token_that_was_made_to_last_until_the_stop_is_revoked_then():
    rig = Rig()
    rig.owner.ask(m.AddToken("launched", "worker", until_stop=True))
    rig.member("ann")
    rig.cluster.close()
    assert list(rig.cluster.accounts.principals) == ["root", "ann"]
