"""The master's side of lending, with processes that say exactly what each test needs."""

import itertools
from contextlib import closing

import pytest

from remote.master.state.store import Store
from remote.protocol import messages as m
from remote.protocol.records import Command, Group, JobSpec
from remote.resources import UNIT
from tests.support.decisions import Rig, needs, worker_spec

_numbers = itertools.count(1)


class Program:
    """A process's client: inside `job`, or outside any job."""

    def __init__(self, worker, job=None, connection=None, name=None):
        self.is_actor = False
        if job:
            launch = next(launch for launch in worker.got(m.Launch) if launch.spec.id == job)
            connection, self.is_actor = worker._rig.connect(launch.secret), not launch.spec.command
            worker.listen(job)
        self.connection = connection.attach(name or f"in-{job}")
        self.submit = connection.submit

    def say(self, state, *awaits, is_stuck=False):
        self.number = next(_numbers)
        self.connection.ask(m.ProcessActivity(self.number, state, list(awaits), is_stuck, self.is_actor))

    def make(self, job, resources=None, is_stuck=False, **options):
        self.submit(job, resources, **options)
        self.say("paused", job, is_stuck=is_stuck)

    @property
    def has_turn(self):
        return m.Resume(self.number) in self.connection.inbox


def command(user, job, resources=None):
    spec = JobSpec("template", job, resources or needs(cpu=1), command=Command())
    assert isinstance(user.ask(m.SubmitCommands(spec, [m.Task(job, (b"true",))])), m.Queued)


def driver(rig, worker, job="driver", resources=None, user=None):
    command(user or rig.owner, job, resources)
    return Program(worker, job)


def booked(rig):
    return {job_id: job.grant.cpu / UNIT for job_id, job in rig.cluster.jobs.running.items()}


def reason(rig, job):
    return rig.owner.ask(m.Explain(job)).job.reason


def test_a_lender_and_its_borrower_take_turns_and_another_user_gets_the_cpu_next():
    rig = Rig()
    worker = rig.worker(cpu=1)
    lender = driver(rig, worker)
    command(rig.member("bob"), "bobs")
    lender.submit("growth")
    lender.make("actor")
    assert booked(rig) == {"driver": 1, "actor": 0}
    borrower = Program(worker, "actor")
    assert worker.got(m.AttachActor) == [m.AttachActor("actor", 1)]
    assert reason(rig, "driver") == "is blocked, and lends its CPUs to Actor (actor)"
    assert reason(rig, "actor") == "runs on CPUs that it shares with driver (driver)"
    lender.say("claiming")
    assert not lender.has_turn and "which Actor (actor) must give back" in reason(rig, "driver")
    borrower.say("paused")
    borrower.say("claiming")
    assert lender.has_turn and not borrower.has_turn
    lender.say("paused", "actor")
    assert borrower.has_turn
    lender.say("claiming")
    worker.end("actor", cause="crashed")
    assert lender.has_turn and lender.connection.got(m.ReportActivity)[-1].level != "shared"
    worker.end("driver")
    assert booked(rig) == {"bobs": 1}


def test_nothing_is_lent_while_a_worker_could_be_launched():
    rig = Rig()
    lender = driver(rig, rig.worker(cpu=1))
    rig.owner.ask(m.Launchable(worker_spec("new"), 1))
    lender.make("actor")
    assert booked(rig) == {"driver": 1}
    rig.owner.ask(m.Launchable(worker_spec("new"), 0))
    rig.wait(0.2)
    assert booked(rig) == {"driver": 1, "actor": 0}


def test_a_borrower_books_what_its_lender_lacks_and_takes_over_cpus_that_become_free():
    rig = Rig()
    worker = rig.worker(cpu=2)
    command(rig.owner, "other", needs(cpu=1))
    lender = driver(rig, worker, resources=needs(cpu=0.75))
    lender.make("actor", needs(cpu=1))
    assert booked(rig) == {"other": 1, "driver": 0.75, "actor": 0.25}
    lender.say("claiming")
    worker.end("other")
    assert booked(rig) == {"driver": 0.75, "actor": 1} and lender.has_turn and not rig.cluster.jobs.sharing.by_id


def test_a_job_that_books_no_cpu_passes_on_those_of_the_job_that_waits_for_it():
    rig = Rig()
    worker = rig.worker(cpu=1)
    top = driver(rig, worker)
    top.submit("middle", needs())
    Program(worker, "middle").make("leaf")
    assert "leaf" not in booked(rig) and top.connection.got(m.ReportActivity) == [m.ReportActivity("asked")]
    top.say("paused", "middle")
    assert booked(rig)["leaf"] == 0


def test_drivers_that_each_hold_too_little_pool_their_cpus():
    rig = Rig()
    worker = rig.worker(cpu=2)
    for each, actor in [(driver(rig, worker, "one"), "a"), (driver(rig, worker, "two"), "b")]:
        each.make(actor, needs(cpu=2))
    assert booked(rig) == {"one": 1, "two": 1, "a": 0}


def test_a_group_borrows_only_if_all_its_ranks_can_run_at_once():
    rig = Rig()
    lender = driver(rig, rig.worker(cpu=3), resources=needs(cpu=2))
    for name, size in (("big", 4), ("small", 3)):
        for rank in range(size):
            lender.submit(f"{name}{rank}", group=Group(name, size, rank), waits_if_unfit=True)
        lender.say("paused", f"{name}0")
        if name == "big":
            assert booked(rig) == {"driver": 2}
            command(rig.owner, "other", needs(cpu=0))
    assert booked(rig) == {"driver": 2, "other": 0, "small0": 0, "small1": 0, "small2": 1}


@pytest.mark.parametrize("bob_waits", [False, True])
def test_new_actors_keep_the_cpus_of_the_old_ones_unless_another_user_is_first(bob_waits):
    rig = Rig()
    worker, notebook = rig.worker(cpu=2), Program(None, connection=rig.owner.again(), name="notebook")
    notebook.submit("old0"), notebook.submit("old1")
    worker.listen("old0"), worker.listen("old1")
    if bob_waits:
        command(rig.member("bob"), "bobs")
    notebook.make("new0")
    rig.wait(1)
    assert len(worker.got(m.AttachActor)) == 2
    Program(worker, "old0").say("paused"), Program(worker, "old1").say("paused")
    Program(worker, "new0").say("paused")
    notebook.make("new1")
    Program(worker, "new1").say("paused")
    worker.end("old0"), worker.end("old1")
    assert sum(booked(rig).values()) == 2 and ("bobs" in booked(rig)) == bob_waits


def test_a_detached_actor_does_not_borrow_cpus_that_another_user_waits_for():
    rig = Rig()
    lender = driver(rig, rig.worker(cpu=1))
    command(rig.member("bob"), "bobs")
    lender.make("actor", detached=True)
    assert booked(rig) == {"driver": 1}


def test_a_low_borrower_is_preempted_with_its_lender():
    rig = Rig()
    worker, low = rig.worker(cpu=1), needs(cpu=1, priority="low")
    driver(rig, worker, resources=low).make("actor", low)
    command(rig.owner, "urgent")
    assert {kill.job for kill in worker.got(m.Kill)} == set(worker.got(m.Launch)[-1].preempts) == {"driver", "actor"}


def test_a_low_job_lends_to_its_actor_and_is_not_preempted_by_it():
    rig = Rig()
    worker = rig.worker(cpu=2)
    lender = driver(rig, worker, resources=needs(cpu=1, priority="low"))
    lender.make("first"), lender.make("second")
    assert booked(rig) == {"driver": 1, "first": 1, "second": 0} and not worker.got(m.Kill)
    assert [rig.job(job).grant.priority for job in ("first", "second")] == ["normal", "low"]


def test_a_restarted_master_gives_no_turn_until_it_has_heard_from_the_borrower(tmp_path):
    with closing(Store(tmp_path / "master.db")) as store:
        rig = Rig(store)
        worker = rig.worker(cpu=1)
        driver(rig, worker).make("actor")
        worker._rig = rig = Rig(store)
        worker.listen = lambda job: None
        lender = Program(worker, "driver")
        lender.say("claiming")
        assert not lender.has_turn
        Program(worker, "actor").say("paused")
        assert lender.has_turn


@pytest.mark.parametrize("held", [{"gpu": 1}, {"gib": 40}, {"custom": {"licence": 1}}])
def test_a_circle_of_two_users_fails_its_newest_request_and_no_other(held):
    rig = Rig()
    workers = [rig.worker(name, cpu=2, gpus=1, custom={"licence": 1}) for name in "vw"]
    wanted = needs(cpu=1, **held)
    one = driver(rig, workers[0], "one", needs(cpu=1, host="v", **held))
    two = driver(rig, workers[1], "two", needs(cpu=1, host="w", **held), user=rig.member("bob"))
    one.make("a", wanted, is_stuck=True)
    two.make("b", wanted, is_stuck=False)
    Program(None, connection=rig.owner.again(), name="bystander").make("c", wanted, is_stuck=True)
    rig.wait(6, *workers)
    assert list(rig.cluster.jobs.queued) == ["a", "b", "c"]
    two.say("paused", "b", is_stuck=True)
    rig.wait(4.5, *workers)
    assert list(rig.cluster.jobs.queued) == ["a", "c"]
    assert "is held by command two (two); command two (two) waits for actor Actor (b)" in rig.job("b").ending.text


def test_a_request_that_only_waits_behind_a_reservation_does_not_hold_back_the_program_that_it_waits_for():
    rig = Rig()
    holder = driver(rig, rig.worker(cpu=1, gpus=1))
    command(rig.owner, "big", needs(cpu=1, gpu=1))
    Program(None, connection=rig.owner.again(), name="bystander").submit("small", needs(gpu=1))
    holder.make("actor", needs(gpu=1))
    assert list(booked(rig)) == ["driver", "actor"]
