"""The master decides in one step whether a named actor is made, found or replaced."""

from contextlib import closing

import pytest

from remote.master.state.store import Store
from remote.protocol import messages as m
from remote.protocol.records import Ending, Group, Interface, Place, Report
from tests.support.decisions import Rig, needs

COUNTER = Interface(lineage=("__main__.Counter", "lib.Base"))


def started(store=None, cpu=1):
    rig = Rig(store)
    rig.w, rig.client = rig.worker(cpu=cpu), rig.owner.again().attach()
    return rig


def ask(rig, job, if_exists, resources=None, interface=COUNTER, **options):
    return rig.client.submit(job, resources, name="n", if_exists=if_exists, interface=interface, **options)


def holder(rig):
    return rig.owner.ask(m.FindActor("n")).job


def states(rig, *jobs):
    return [rig.job(job).state for job in jobs]


def test_get_makes_one_actor_and_each_repeat_has_the_same_answer():
    rig = started()
    for _ in range(2):
        assert ask(rig, "first", "get") == m.Done()
        assert ask(rig, "second", "get") == m.Existing("second", m.Actor("first", "Actor", COUNTER))
        rig.client = rig.client.again().attach(epoch=2)
    assert [job.spec.id for job in rig.cluster.jobs.live()] == ["first"]


def test_another_users_actor_is_neither_found_nor_replaced():
    rig = started(cpu=3)
    ask(rig, "roots", "error")
    for user, if_exists in (("ann", "get"), ("bob", "replace")):
        assert rig.member(user).attach(user).submit(user, name="n", if_exists=if_exists) == m.Done()
    assert states(rig, "roots", "ann", "bob") == ["running"] * 3 and not rig.w.got(m.Kill)


@pytest.mark.parametrize(
    ("wanted", "objection"),
    [
        (Interface(lineage=("lib.Base",)), ""),
        (Interface(lineage=("__mp_main__.Counter",)), ""),
        (Interface(lineage=("lib.Other", "lib.Base")), "whose class is __main__.Counter and not lib.Other"),
        (Interface(lineage=COUNTER.lineage, wait=False), "which was made with wait=True, so its methods return values"),
    ],
)
def test_get_gives_only_a_handle_that_behaves_as_the_caller_expects(wanted, objection):
    rig = started()
    ask(rig, "first", "get")
    answer = ask(rig, "second", "get", interface=wanted)
    if objection:
        assert answer == m.Declined("second", "name_taken", f"the name 'n' is taken by actor first, {objection}")
    else:
        assert answer.actor.job == "first"


@pytest.mark.parametrize(
    ("max_restarts", "news", "found"),
    [
        (0, m.Cancel("old"), "new"),
        (0, m.Reported(Report("old", 1, ending=Ending("crashed", "crashed"))), "new"),
        (1, m.Reported(Report("old", 1, ending=Ending("crashed", "crashed"))), "old"),
    ],
)
def test_get_passes_over_an_actor_that_is_ending_for_good(max_restarts, news, found):
    rig = started()
    ask(rig, "old", "error", interface=Interface(max_restarts=max_restarts))
    rig.w.ask(news)
    ask(rig, "new", "get", interface=Interface())
    rig.w.end("old", cause="crashed")
    assert (holder(rig), list(rig.cluster.jobs.running)) == (found, [found])


def test_a_replacement_has_the_name_at_once_and_starts_only_when_the_old_actor_is_gone():
    rig = started(cpu=8)
    ask(rig, "old", "replace", interface=Interface(max_restarts=5))
    for job in ("skipped", "new", "skipped", "new"):  # The repeats change nothing.
        ask(rig, job, "replace")
    assert (holder(rig), states(rig, "old", "skipped", "new")) == ("new", ["running", "cancelled", "queued"])
    assert rig.owner.ask(m.Explain("n")).job.reason == "waits for actor old, which it replaces, to end"
    rig.w.end("old", cause="crashed")
    assert (holder(rig), states(rig, "old", "new")) == ("new", ["cancelled", "running"])


@pytest.mark.parametrize(("cpu", "winner"), [(0.5, "new"), (1, "new"), (2, "earlier")])
def test_a_replacement_goes_first_only_if_it_needs_no_more_than_the_old_actor_held(cpu, winner):
    rig = started(cpu=2)
    ask(rig, "old", "error")
    rig.member("ann").attach("ann").submit("earlier", needs(cpu=2))
    ask(rig, "new", "replace", needs(cpu=cpu))
    rig.w.end("old", cause="cancelled")
    assert list(rig.cluster.jobs.running) == [winner]


def test_a_waiting_actor_is_replaced_at_once():
    rig = started()
    rig.client.submit("busy")
    ask(rig, "old", "error")
    ask(rig, "new", "replace")
    rig.w.end("busy")
    assert states(rig, "old", "new") == ["cancelled", "running"]


def test_a_replacement_that_is_refused_leaves_the_old_actor_alone():
    rig = started()
    ask(rig, "old", "error")
    ask(rig, "unfit", "replace", needs(cpu=2))
    assert ask(rig, "rank", "replace", group=Group("g", 2, 0)).code == "invalid"
    assert isinstance(ask(rig, "unshipped", "replace", code="0" * 64), m.NeedBlobs)
    assert (holder(rig), states(rig, "unfit"), rig.w.got(m.Kill)) == ("old", ["failed"], [])


def test_the_name_stays_taken_if_the_replacement_ends_before_the_old_actor():
    rig = started(cpu=2)
    ask(rig, "old", "error")
    ask(rig, "new", "replace", start_timeout_s=1)
    rig.wait(1.1)
    assert "waits for actor old" in rig.job("new").ending.text
    assert ask(rig, "third", "error").code == "name_taken"


def test_a_replacement_goes_on_after_a_restart_of_the_master(tmp_path):
    with closing(Store(tmp_path / "master.db")) as store:
        rig = started(store, cpu=2)
        ask(rig, "old", "error", detached=True)
        ask(rig, "new", "replace", detached=True)
        rig = Rig(store)
        worker = rig.worker(cpu=2, reports=[Report("old", 1, Place(1))])
        assert (holder(rig), [kill.job for kill in worker.got(m.Kill)], worker.got(m.Launch)) == ("new", ["old"], [])
        worker.end("old", cause="cancelled")
        assert states(rig, "new") == ["running"]
