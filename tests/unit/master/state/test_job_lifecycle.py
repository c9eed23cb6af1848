import pytest
from msgspec.structs import replace

from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.records import Group, Interface, Report
from tests.support.decisions import Rig, needs, worker_spec


@pytest.fixture
def rig():
    rig = Rig()
    rig.w, rig.client = rig.worker(cpu=2, gpus=2), rig.owner.again().attach()
    return rig


def test_what_can_never_fit_fails_at_once_unless_it_waits_if_unfit(rig):
    rig.client.submit("a", needs(gpu=3))
    rig.client.submit("b", needs(gpu=3), waits_if_unfit=True)
    assert rig.client.inbox[0].ending.text == "can never start: it needs 3 GPUs, but no worker has more than 2 GPUs"
    rig.worker("big", gpus=4)
    assert (rig.job("a").state, rig.job("b").state) == ("failed", "running")


def test_a_timeout_names_the_programs_own_actor(rig):
    rig.client.submit("a", needs(cpu=2))
    rig.client.submit("b", start_timeout_s=1)
    rig.wait(1.1)
    assert rig.client.inbox[-1].ending.text == (
        "found no room in 1 s: it needs 1 CPU, and 0 CPUs of 2 free; in use by this program's own actor Actor (a)"
    )


def test_a_full_queue_declines_until_there_is_space(rig, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_JOBS", 2)
    answers = [rig.client.submit(job, needs(cpu=2)) for job in "abcd"]
    assert answers == [m.Done()] * 3 + [m.Declined("d", "unavailable", "the queue is at its limit of 2 waiting jobs")]
    rig.w.end("a")
    assert rig.client.submit("d") == m.Done()


def test_only_so_many_ended_jobs_are_remembered(rig, monkeypatch):
    monkeypatch.setattr(limits, "ENDED_JOBS", 2)
    for job in "abc":
        rig.client.submit(job)
        rig.w.end(job)
    assert list(rig.cluster.jobs.ended) == ["b", "c"]


def test_a_group_waits_for_all_its_ranks_and_says_so(rig):
    rig.client.submit("a", group=Group("g", 2, 1))
    assert rig.client.ask(m.Explain("a")).job.reason == "waits for the rest of its group: 1 of 2 ranks have asked"
    for odd in ({"group": Group("g", 2, 1)}, {"group": Group("g", 3, 0)}, {"group": Group("g", 2, 2)}):
        assert isinstance(rig.client.submit("x", **odd), m.Declined)
    assert rig.w.got(m.Launch) == []
    rig.client.submit("b", group=Group("g", 2, 0))
    assert [launch.spec.id for launch in rig.w.got(m.Launch)] == ["b", "a"]


def test_cancelling_a_waiting_rank_ends_its_group(rig):
    rig.client.submit("x")
    for rank, job in enumerate("ab"):
        rig.client.submit(job, group=Group("g", 2, rank))
    rig.client.ask(m.Cancel("b"))
    assert rig.job("a").state == rig.job("b").state == "cancelled"


def test_a_crashed_actor_restarts_as_often_as_allowed_and_late_reports_change_nothing(rig):
    rig.client.submit("a", interface=Interface(max_restarts=1))
    for _ in range(2):
        rig.w.end("a", 1, "crashed")
        assert (rig.job("a").state, rig.job("a").attempt) == ("running", 2)
    rig.w.end("a", 2, "crashed")
    assert rig.job("a").state == "failed" and rig.cluster.manager.cpu_num == 2


def test_a_dead_clients_actors_are_killed_but_hold_their_room_until_gone(rig):
    rig.client.submit("a")
    rig.client.submit("kept", detached=True)
    rig.client.close()
    rig.wait(0.6)
    assert [kill.job for kill in rig.w.got(m.Kill)] == ["a"] and rig.cluster.manager.cpu_num == 0
    rig.w.end("a", cause="cancelled")
    assert rig.cluster.manager.cpu_num == 1


def test_a_silent_worker_is_lost_and_rejoins_only_without_its_old_jobs(rig):
    rig.client.submit("a")
    rig.wait(8.1)
    assert rig.job("a").ending.text == "was lost: its worker on w was silent for 8 s"
    assert rig.w.ask(m.Heartbeat()) == m.Rejoin()
    assert rig.w.ask(m.Register(rig.w.spec, 2, [Report("a", 1)])) == m.Purge([("a", 1)])
    assert rig.cluster.workers == {}
    rig.w.register(rig.w.spec, [Report("a", 1, gone=True)], epoch=3)
    assert rig.cluster.manager.cpu_num == 2


@pytest.mark.parametrize("noticed", [True, False], ids=["stopped", "machine_suspended"])
def test_after_a_long_stall_peers_get_time_to_make_new_connections(rig, noticed):
    rig.client.submit("a")
    rig.client.close()
    rig.stall(600, noticed)
    rig.w.close()
    rig.wait(5)
    rig.client.again().attach(epoch=2)
    worker = rig.w.again().register(rig.w.spec, [Report("a", 1)], epoch=2)
    assert rig.job("a").state == "running" and worker.got(m.Kill) == []


def test_a_gpu_is_offered_by_one_worker_at_a_time(rig):
    twin = replace(worker_spec("w", gpus=1), id="twin")
    assert "already offered by worker w" in rig.owner.ask(m.Register(twin, 1)).text
    rig.w.close()
    rig.owner.register(twin)
    assert list(rig.cluster.workers) == ["twin"]
