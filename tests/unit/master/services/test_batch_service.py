from contextlib import closing

import pytest
from msgspec.structs import replace

from remote.exceptions import ClusterError
from remote.master.state.fair_share import HALF_LIFE_S
from remote.master.state.store import Store
from remote.protocol import limits
from remote.protocol import messages as m
from remote.protocol.records import Command, JobSpec, Report, WorkerLoad
from tests.support.decisions import Rig, needs, worker_spec


def submit(who, *jobs, resources=None, name="sweep", cwd=b"", user="", bundle=None, **command):
    spec = JobSpec("template", name, resources or needs(cpu=1), cwd=cwd, bundle=bundle, command=Command(**command))
    return who.ask(m.SubmitCommands(spec, [m.Task(job, (b"run", job.encode()), b"item") for job in jobs], user))


def states(rig, *jobs):
    return [rig.job(job).state for job in jobs]


def running(rig):
    return list(rig.cluster.jobs.running)


def shares(rig):
    return {share.user: share for share in rig.owner.ask(m.GetStatus()).cluster.shares}


def pass_time(rig, seconds):
    rig.stall(seconds, noticed=False)


def test_a_command_waits_without_limit_and_its_submitter_is_warned_if_nothing_fits():
    rig = Rig()
    worker = rig.worker(cpu=2)
    assert "no worker has more than 2 CPUs" in submit(rig.owner, "a", resources=needs(cpu=3)).unfit
    rig.wait(1, worker)
    assert states(rig, "a") == ["queued"]
    rig.worker("bigger", cpu=4)
    assert states(rig, "a") == ["running"]


def test_repeating_a_submission_queues_nothing_twice():
    rig = Rig()
    for jobs in (("a", "b"), ("a", "b"), ("b", "c", "d")):
        assert isinstance(submit(rig.owner, *jobs), m.Queued)
    assert rig.owner.ask(m.ListJobs()).ids == ["a", "b", "c", "d"]


def test_a_piece_that_overfills_the_queue_is_refused_whole(monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_JOBS", 2)
    rig = Rig()
    assert "limit of 2" in submit(rig.owner, "a", "b", "c").text
    assert rig.owner.ask(m.ListJobs(ended=True)).ids == []


def test_only_workers_with_an_engine_get_containers():
    rig = Rig()
    rig.worker("bare")
    assert "Podman or Docker" in submit(rig.owner, "a", resources=needs(cpu=1, container=True), image="x").unfit
    rig.owner.again().register(replace(worker_spec("able"), engine="podman"))
    assert rig.job("a").grant.worker == "able"


def test_two_users_with_1000_and_10_equal_jobs_take_turns():
    rig = Rig()
    ann, bob = rig.member("ann"), rig.member("bob")
    submit(ann, *(f"ann{n}" for n in range(1000)))
    submit(bob, *(f"bob{n}" for n in range(10)))
    worker, order = rig.worker(cpu=1), []
    for _ in range(22):
        (job,) = running(rig)
        order.append(job[:3])
        pass_time(rig, 60)
        worker.end(job)
    assert order == ["ann", "bob"] * 10 + ["ann", "ann"]


def test_room_that_opens_at_once_is_shared_among_level_users():
    rig = Rig()
    submit(rig.member("ann"), *(f"ann{n}" for n in range(20)))
    submit(rig.member("bob"), *(f"bob{n}" for n in range(20)))
    rig.worker(cpu=8)
    assert sorted(job[:3] for job in running(rig)) == ["ann"] * 4 + ["bob"] * 4


def test_use_counts_actors_and_gpus_while_they_run_and_halves_in_a_day():
    rig = Rig()
    worker = rig.worker(gpus=1)
    rig.member("ann").attach().submit("actor", needs(cpu=2, gpu=0.5))
    pass_time(rig, 100)
    assert shares(rig)["ann"].usage == pytest.approx(700, rel=1e-3)
    worker.end("actor")
    pass_time(rig, HALF_LIFE_S)
    assert shares(rig)["ann"].usage == pytest.approx(350, rel=1e-3)


def test_the_user_with_least_use_is_next_and_explain_gives_the_place():
    rig = Rig()
    worker, ann, bob = rig.worker(cpu=1), rig.member("ann"), rig.member("bob")
    submit(ann, "a1", "a2", "a3")
    pass_time(rig, 10)
    submit(bob, "b1")
    assert [(share.user, share.running, share.queued, share.next) for share in shares(rig).values()] == [
        ("bob", 0, 1, True),
        ("ann", 1, 2, False),
    ]
    told = bob.ask(m.Explain("a3"))
    assert told.place == "is number 2 of ann's 2 waiting job(s), and bob, with less recent use, will go before ann"
    assert "in use by ann's command sweep (a1)" in told.job.reason
    assert (told.command, ann.ask(m.Explain("a3")).command) == ([], [b"run", b"a3"])
    worker.end("a1")
    assert running(rig) == ["b1"]


@pytest.mark.parametrize(
    ("blocked_s", "small_s", "fills"),
    [(3600, 3000, True), (3600, 4000, False), (3600, 0, False), (0, 300, True), (0, 900, False)],
)
def test_a_small_job_fills_a_gap_only_if_it_will_be_gone_in_time(blocked_s, small_s, fills):
    rig = Rig()
    rig.worker(cpu=2)
    submit(rig.owner, "old", time_limit_s=blocked_s)
    submit(rig.owner, "big", resources=needs(cpu=2))
    submit(rig.owner, "small", time_limit_s=small_s)
    assert ("small" in running(rig)) == fills


def test_a_stream_of_gap_fillers_does_not_starve_a_big_job():
    rig = Rig()
    worker = rig.worker(cpu=2)
    submit(rig.owner, "old")
    submit(rig.owner, "big", resources=needs(cpu=2))
    submit(rig.owner, *(f"small{n}" for n in range(10)), time_limit_s=60)
    worker.end("small0")
    rig.wait(1, worker)
    worker.end("old")
    assert running(rig) == ["small1"]
    worker.end("small1")
    assert running(rig) == ["big"]


def test_after_waits_for_all_to_succeed():
    rig = Rig()
    worker = rig.worker()
    submit(rig.owner, "a", "b")
    submit(rig.owner, "c", after=("a", "b"))
    worker.end("a")
    assert rig.owner.ask(m.Explain("c")).job.reason == "waits for job b to succeed"
    worker.end("b")
    assert states(rig, "c") == ["running"]
    assert "no job 'x'" in submit(rig.owner, "d", after=("x",)).text


def test_a_failed_job_cancels_a_long_chain_and_later_dependants():
    rig = Rig()
    worker = rig.worker()
    rig.cluster.validate = lambda: None  # it would make building the chain quadratic
    submit(rig.owner, "j0")
    for n in range(1, 1500):
        submit(rig.owner, f"j{n}", after=(f"j{n - 1}",))
    del rig.cluster.validate
    worker.end("j0", cause="crashed")
    submit(rig.owner, "late", after=("j0",))
    assert states(rig, "j0", "j1", "j1499", "late") == ["failed", "cancelled", "cancelled", "cancelled"]
    assert "since job j0, which it waits for, failed" in rig.job("late").ending.text


def test_retries_follow_failed_attempts():
    rig = Rig()
    worker = rig.worker()
    submit(rig.owner, "a", retries=2)
    for attempt in (1, 2, 3):
        assert states(rig, "a") == ["running"]
        worker.end("a", attempt, "crashed")
    assert (rig.job("a").state, rig.job("a").attempt) == ("failed", 3)


@pytest.mark.parametrize(("cwd", "retries", "attempts"), [(b"", 0, 4), (b"", 1, 5), (b"/home", 0, 1), (b"/home", 2, 3)])
def test_a_lost_job_is_requeued_a_bounded_number_of_times_and_only_where_that_is_safe(cwd, retries, attempts):
    rig = Rig()
    submit(rig.owner, "a", cwd=cwd, retries=retries)
    for number in range(8):
        rig.worker(f"w{number}").ask(m.Leave("was killed"))
    assert (rig.job("a").state, rig.job("a").attempt, rig.job("a").ending.cause) == ("failed", attempts, "lost")


def test_a_rerun_is_a_new_job_that_takes_over_the_name_and_the_order():
    rig = Rig()
    worker, bob = rig.worker(), rig.member("bob")
    submit(rig.owner, "a")
    submit(rig.owner, "b", after=("a",))
    assert "still running" in rig.owner.ask(m.Rerun([("a", "x")])).text
    worker.end("a", cause="crashed")
    assert "belongs to root" in bob.ask(m.Rerun([("a", "x")])).text
    assert rig.owner.ask(m.Rerun([("b", "b2"), ("a", "a2")])) == m.Queued()
    assert states(rig, "a", "a2", "b2") == ["failed", "running", "queued"]
    assert rig.job("b2").spec.command == Command((b"run", b"b"), b"item", after=("a2",))
    assert rig.owner.ask(m.FindJobs(["sweep"])).ids == ["a2", "b2"]
    assert "no job 'sweep'" in bob.ask(m.FindJobs(["sweep"])).text


def test_only_the_owner_charges_jobs_to_others_who_need_no_token():
    rig = Rig()
    worker, bob = rig.worker(), rig.member("bob")
    assert "only the cluster's owner" in submit(bob, "a", user="Ann Lee").text
    submit(rig.owner, "a", user="Ann Lee")
    assert (worker.got(m.Launch)[0].user, list(shares(rig))) == ("Ann Lee", ["Ann Lee"])
    assert "belongs to Ann Lee" in bob.ask(m.CancelJobs(["a"])).text


def test_commands_their_order_and_use_outlive_a_stop(tmp_path):
    with closing(Store(tmp_path / "master.db")) as store:
        rig = Rig(store)
        rig.worker(cpu=2)
        submit(rig.owner, "private")
        submit(rig.owner, "shared", cwd=b"/home")
        submit(rig.owner, "z", "y")
        submit(rig.owner, "held", after=("z",))
        pass_time(rig, 50)
        rig.cluster.close()
        rig.settle()
        rig = Rig(store)
        rig.wall += 50
        assert states(rig, "private", "shared", "z", "y", "held") == ["queued", "failed", "queued", "queued", "queued"]
        assert shares(rig)["root"].usage == pytest.approx(100, rel=1e-2)
        rig.worker(cpu=8)
        assert running(rig) == ["private", "z", "y"]


def test_nothing_is_reserved_that_was_not_stored_and_what_was_promised_waits_for_the_disk():
    rig = Rig()
    worker = rig.worker(cpu=1)
    submit(rig.owner, "first", "promised")
    working = rig.commit

    def full(writes):
        raise ClusterError("the disk is full")

    rig.commit = full
    assert submit(rig.owner, "refused") == m.Refused("unavailable", "the disk is full")
    worker.end("first")
    assert states(rig, "promised", "refused") == ["queued", "cancelled"]
    rig.commit = working
    rig.wait(0.3, worker)
    assert [(launch.spec.id, launch.attempt) for launch in worker.got(m.Launch)] == [("first", 1), ("promised", 1)]


def test_a_forgotten_command_lets_go_of_its_environment(monkeypatch):
    monkeypatch.setattr(limits, "ENDED_COMMANDS", 1)
    rig = Rig(blobs={"a" * 64, "b" * 64})
    worker = rig.worker()
    assert submit(rig.owner, "x", environment="c" * 64) == m.NeedBlobs("template", ["c" * 64])
    submit(rig.owner, "a", environment="a" * 64, bundle="b" * 64)
    worker.end("a")
    assert list(rig.cluster.jobs.blobs_in_use) == ["a" * 64]
    submit(rig.owner, "b")
    worker.end("b")
    assert (rig.job("a"), list(rig.cluster.jobs.blobs_in_use)) == (None, [])


def test_a_short_listing_still_shows_a_user_who_waits_behind_many():
    rig = Rig()
    submit(rig.member("ann"), *(f"ann{n}" for n in range(50)))
    submit(rig.member("bob"), "bob0", "bob1", "bob2")
    listed = rig.owner.ask(m.GetStatus(queued=2)).cluster.jobs
    assert [job.id for job in listed] == ["ann0", "ann1", "bob0", "bob1"]


def test_after_holds_across_a_restart(tmp_path):
    with closing(Store(tmp_path / "master.db")) as store:
        rig = Rig(store)
        rig.worker()
        submit(rig.owner, "a")
        submit(rig.owner, "b", after=("a",))
        rig = Rig(store)
        worker = rig.worker(reports=[Report("a", 1)])
        assert states(rig, "a", "b") == ["running", "queued"]
        worker.end("a")
        assert states(rig, "b") == ["running"]


def test_a_rerun_waits_for_the_second_rerun_of_its_prerequisite():
    rig = Rig()
    worker = rig.worker()
    submit(rig.owner, "a")
    submit(rig.owner, "b", after=("a",))
    worker.end("a", cause="crashed")
    rig.owner.ask(m.Rerun([("a", "a2")]))
    worker.end("a2", cause="crashed")
    rig.owner.ask(m.Rerun([("b", "b2"), ("a2", "a3")]))
    assert states(rig, "a3", "b2") == ["running", "queued"]


def with_storage(rig, name, cpu=1):
    return rig.owner.again().register(replace(worker_spec(name, cpu=cpu), storage=name))


def test_a_retry_goes_back_to_its_files_before_later_jobs_and_past_a_roomier_worker():
    rig = Rig()
    first = with_storage(rig, "first")
    submit(rig.owner, "a", "later", retries=2)
    first.end("a", 1, "crashed")
    with_storage(rig, "roomy", cpu=8)
    first.end("a", 2, "crashed")
    assert [(each.spec.id, each.resumes) for each in first.got(m.Launch)] == [("a", False), ("a", True), ("a", True)]


def test_a_retry_waits_for_its_worker_only_as_long_as_it_has_run():
    rig = Rig()
    first = with_storage(rig, "first")
    submit(rig.owner, "a", retries=1)
    other = with_storage(rig, "other")
    pass_time(rig, 70)
    first.ask(m.Heartbeat(WorkerLoad(trouble="has a full disk")))
    first.end("a", 1, "crashed")
    rig.wait(69, first, other)
    assert states(rig, "a") == ["queued"]
    rig.wait(2, first, other)
    assert [(each.attempt, each.resumes) for each in other.got(m.Launch)] == [(2, False)]


@pytest.mark.parametrize("retries", [0, 1])
def test_after_a_loss_only_a_job_with_retries_finds_its_files(retries):
    rig = Rig()
    submit(rig.owner, "a", retries=retries)
    rig.worker("old").ask(m.Leave("was killed"))
    assert [each.resumes for each in rig.worker("new").got(m.Launch)] == [bool(retries)]
