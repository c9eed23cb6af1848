"""Resources that users name themselves are booked, reserved, preempted and explained as CPUs are."""

from contextlib import closing

import pytest

from remote.master.state.store import Store
from remote.protocol import messages as m
from remote.protocol.records import Group, JobSpec, Place, Report
from remote.protocol.status import Total
from remote.resources import UNIT, Resources
from tests.support.decisions import Rig, needs, worker_spec

ONE, TWO = {"licence": 1}, {"licence": 2}


def started(rig=None, **offer):
    rig = rig or Rig()
    return rig, rig.worker(**offer), rig.owner.again().attach()


def running(rig):
    return sorted(rig.cluster.jobs.running)


def reason(rig, job):
    return rig.owner.ask(m.Explain(job)).job.reason


def test_jobs_go_where_the_resource_is_and_never_book_more_than_is_offered():
    rig, worker, client = started(cpu=4, custom=ONE)
    rig.worker("roomy", cpu=64)
    for job in "abcd":
        client.submit(job, needs(cpu=1, custom={"licence": 1 / 3}))
    assert {rig.job(job).grant.worker for job in running(rig)} == {"w"} and running(rig) == ["a", "b", "c"]
    worker.end("b")
    assert running(rig) == ["a", "c", "d"]


@pytest.mark.parametrize(
    ("wanted", "why"),
    [
        ({"license": 1}, "1 of 'license', but no worker offers 'license' (there are: fpga, licence)"),
        ({"licence": 3}, "3 of 'licence', but no worker has more than 2 of 'licence'"),
        ({"licence": 1, "fpga": 1}, "1 of 'fpga', 1 of 'licence', but no single worker has all of that"),
    ],
)
def test_what_can_never_start_says_which_resource_is_missing(wanted, why):
    rig, _, client = started(custom=TWO)
    rig.worker("other", custom={"fpga": 1})
    client.submit("a", needs(custom=wanted))
    assert reason(rig, "a") == f"can never start: it needs {why}"


def test_a_wait_names_the_resource_and_only_the_jobs_that_hold_it():
    rig, _, client = started(custom=ONE)
    client.submit("plain")
    for job in ("holder", "waiter"):
        client.submit(job, needs(cpu=1, custom=ONE))
    client.submit("low", needs(custom=ONE, priority="low"))
    in_use = "in use by this program's own actor Actor (holder)"
    assert reason(rig, "waiter") == f"needs 1 CPU, 1 of 'licence', and 'licence' has 0 of 1 free; {in_use}"
    assert reason(rig, "low") == f"needs 1 of 'licence' at low priority, and 'licence' has 0 of 1 idle; {in_use}"


def test_a_wait_for_two_resources_that_are_free_on_different_workers_is_explained():
    both = {"fpga": 1, "licence": 1}
    rig, _, client = started(custom=both)
    rig.worker("other", custom=both)
    client.submit("a", needs(custom=ONE, host="w"))
    client.submit("b", needs(custom={"fpga": 1}, host="other"))
    client.submit("c", needs(custom=both))
    assert "no single worker has all of that free" in reason(rig, "c")


def test_a_reservation_keeps_the_resource_but_leaves_cpus_in_use_until_it_is_free():
    rig, worker, client = started(cpu=2, custom=TWO)
    client.submit("first", needs(custom=ONE))
    rig.owner.again().attach("c2").submit("big", needs(cpu=2, custom=TWO))
    rig.owner.again().attach("c3").submit("small", needs(custom=ONE))
    rig.owner.again().attach("c4").submit("plain")
    assert running(rig) == ["first", "plain"]
    worker.end("first")
    rig.owner.again().attach("c5").submit("late")
    assert running(rig) == ["plain"]
    worker.end("plain")
    assert running(rig) == ["big"]


def test_a_group_gets_the_resource_for_all_its_ranks_or_for_none():
    rig, worker, client = started(custom=TWO)
    client.submit("a", needs(custom=ONE))
    for rank in range(2):
        client.submit(f"rank{rank}", needs(custom=ONE), group=Group("g", 2, rank))
    assert running(rig) == ["a"] and "'licence' has 1 of 2 free" in reason(rig, "rank0")
    worker.end("a")
    assert running(rig) == ["rank0", "rank1"]


def test_only_the_low_job_that_holds_the_resource_is_preempted_and_it_goes_first():
    _, worker, client = started(cpu=2, custom=ONE)
    client.submit("holder", needs(cpu=1, custom=ONE, priority="low"))
    client.submit("later", needs(cpu=1, priority="low"))
    client.submit("normal", needs(cpu=1, custom=ONE))
    assert [kill.job for kill in worker.got(m.Kill)] == ["holder"]
    assert worker.got(m.Launch)[-1].preempts == ["holder"]


def test_bookings_survive_a_restart_of_the_master(tmp_path):
    with closing(Store(tmp_path / "master.db")) as store:
        rig, worker, client = started(Rig(store), custom=ONE)
        for job in "ab":
            client.submit(job, needs(custom=ONE), detached=True)
        rig = Rig(store)
        worker = rig.worker(reports=[Report("a", 1, Place(1))], custom=ONE)
        assert running(rig) == ["a"]
        worker.end("a")
        assert running(rig) == ["b"]


def test_listings_show_what_is_offered_booked_and_free():
    rig, _, client = started(custom=TWO)
    rig.worker("drained", custom=ONE)
    rig.owner.ask(m.Drain("drained", True))
    client.submit("a", needs(custom={"licence": 0.5}))
    view = rig.owner.ask(m.GetStatus()).cluster
    assert view.resources == {"licence": Total(total=3, free=1.5, booked=0.5)}
    assert [worker.resources["licence"] for worker in view.workers] == [Total(2, 1.5, 0.5), Total(1, 0, 0)]
    assert view.jobs[0].resources == {"licence": 0.5}


def test_a_launcher_is_asked_for_as_many_workers_as_the_resource_needs():
    rig = Rig()
    client = rig.owner.again().attach()
    for job in "abc":
        client.submit(job, needs(cpu=1, custom=ONE))
    assert rig.owner.ask(m.Launchable(worker_spec("shape"), 5)) == m.Demand(0)
    assert rig.owner.ask(m.Launchable(worker_spec("shape", custom=TWO), 5)) == m.Demand(2)


def test_a_request_that_names_a_resource_twice_is_no_message():
    wanted = Resources(custom=(("aaaa", UNIT), ("bbbb", UNIT)))
    with pytest.raises(m.BadMessage, match="named twice"):
        m.decode(m.encode(m.Submit(JobSpec("a", "Actor", wanted))).replace(b"bbbb", b"aaaa"))
