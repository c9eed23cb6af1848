"""High and low jobs: who shares a GPU, who is preempted, and who goes first."""

from contextlib import closing

import pytest
from msgspec.structs import replace

from remote.master.scheduling.queue import ResourceRequest
from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.master.state.store import Store
from remote.master.worker_manager import WorkerManager
from remote.protocol import messages as m
from remote.protocol.records import (
    PREEMPTED,
    Command,
    Ending,
    GpuLoad,
    Group,
    Interface,
    JobSpec,
    Place,
    Report,
    WorkerLoad,
)
from remote.resources import GIB
from tests.support.decisions import Rig, needs, worker_spec


def queue(who, job, priority="normal", cwd=b"", retries=0, **wanted):
    spec = JobSpec("template", job, needs(priority=priority, **wanted), cwd=cwd, command=Command(retries=retries))
    assert isinstance(who.ask(m.SubmitCommands(spec, [m.Task(job, (b"run",))])), m.Queued)


def running(rig):
    return sorted(rig.cluster.jobs.running)


def where(rig, job):
    return [share.uuid for share in rig.job(job).grant.gpus] or rig.job(job).grant.worker


def reason(rig, job):
    return rig.owner.ask(m.Explain(job)).job.reason


def preempted(worker):
    return [kill.job for kill in worker.got(m.Kill) if kill.preempted]


def preempt(worker, job, attempt=1, ending=PREEMPTED):
    worker.ask(m.Reported(Report(job, attempt, ending=ending, gone=True)))


def measure(worker, used_gib=None, **held_gib):
    held = tuple((job, gib * GIB) for job, gib in held_gib.items())
    load = GpuLoad(worker.spec.gpus[0].uuid, used=(used_gib or sum(held_gib.values())) * GIB, held=held)
    worker.ask(m.Heartbeat(WorkerLoad(gpus=(load,))))


def test_a_low_job_waits_for_an_idle_gpu_and_is_not_taken_from_what_is_free():
    rig = Rig()
    worker = rig.worker(gpus=1)
    queue(rig.owner, "normal", gpu=0.25)
    queue(rig.owner, "low", "low", gpu=0.25)
    assert running(rig) == ["normal"]
    assert "no GPU is idle" in reason(rig, "low") and "normal" in reason(rig, "low")
    worker.end("normal")
    cluster = rig.owner.ask(m.GetStatus()).cluster
    assert (running(rig), cluster.gpu.free, cluster.workers[0].gpus[0].low) == (["low"], 1, ["low"])
    assert cluster.workers[0].slots.free == worker.spec.slots - 1


@pytest.mark.parametrize(
    ("wanted", "load", "why"),
    [
        ({"gpu": 1, "cpu": 1}, {}, "too few CPUs"),
        ({"gpu": 2}, {}, "too few GPUs are idle"),
        ({"gpu": 1}, {"outside": 8 * GIB}, "a process outside the cluster holds 8 GiB of GPU 1"),
        ({"gpu": 1}, {"silent": True}, "GPU 1 on w does not answer"),
    ],
)
def test_a_waiting_low_job_is_told_what_it_really_lacks(wanted, load, why):
    rig = Rig()
    worker = rig.worker(cpu=1, gpus=2)
    queue(rig.owner, "normal", cpu=1, gpu=1)
    worker.ask(m.Heartbeat(WorkerLoad(gpus=(GpuLoad("w/1", **load),))))
    queue(rig.owner, "low", "low", **wanted)
    assert why in reason(rig, "low")


@pytest.mark.parametrize("order", [("high", "low"), ("low", "high")])
@pytest.mark.parametrize(
    ("high", "low", "together"),
    [
        ({"gpu": 1}, {"gpu": 1}, True),
        ({"gpu": 1}, {"gpu_gib": 8}, True),
        ({"gpu": 1}, {"gpu_gib": 9}, False),
        ({"gpu": 1, "gpu_gib": 4}, {"gpu": 1, "gpu_gib": 12}, True),
        ({"gpu": 1, "gpu_gib": 13}, {"gpu": 1}, False),
        ({"gpu_gib": 10}, {"gpu_gib": 6}, True),
        ({"gpu": 0.75}, {"gpu": 0.5}, False),
    ],
)
def test_high_and_low_share_a_gpu_only_where_its_memory_has_room(order, high, low, together):
    rig = Rig()
    worker = rig.worker(gpus=1, gpu_gib=16)
    for priority in order:
        queue(rig.owner, priority, priority, **{"high": high, "low": low}[priority])
    assert "high" in running(rig)
    assert ("low" in running(rig) and not preempted(worker)) == together


@pytest.mark.parametrize("measured", [{"high": 13}, {"used_gib": 13}])
def test_what_a_high_job_really_holds_counts_if_it_is_more(measured):
    rig = Rig()
    worker = rig.worker(gpus=1, gpu_gib=16)
    queue(rig.owner, "high", "high", gpu=1)
    measure(worker, **measured)
    queue(rig.owner, "low", "low", gpu_gib=4)
    assert running(rig) == ["high"]
    measure(worker, **dict.fromkeys(measured, 9))
    assert running(rig) == ["high", "low"]


def test_a_low_job_that_has_filled_its_gpu_is_preempted_for_a_high_one():
    rig = Rig()
    worker = rig.worker(gpus=1, gpu_gib=16)
    queue(rig.owner, "low", "low", gpu=1)
    measure(worker, low=12)
    queue(rig.owner, "high", "high", gpu=1)
    assert preempted(worker) == worker.got(m.Launch)[-1].preempts == ["low"]
    preempt(worker, "low")
    measure(worker)
    assert running(rig) == ["high"]
    assert "was preempted for lack of GPU memory, so it now needs 1 GPU, 13.2 GiB" in reason(rig, "low")


@pytest.mark.parametrize("other", [{"cpu": 1}, {"cpu": 1, "priority": "low"}, {"gpu": 1}])
def test_a_job_that_does_not_come_to_its_gpu_costs_a_low_job_nothing(other):
    rig = Rig()
    worker = rig.worker(gpus=2, gpu_gib=16)
    queue(rig.owner, "high", "high", gpu=1)
    queue(rig.owner, "brief", gpu=1)
    queue(rig.owner, "low", "low", gpu=1)
    worker.end("brief")
    measure(worker, high=12, low=1)
    queue(rig.owner, "other", **other)
    assert (running(rig), preempted(worker)) == (["high", "low", "other"], [])


def test_a_preempted_jobs_room_is_used_before_another_job_is_preempted():
    rig = Rig()
    workers = [rig.worker(name, cpu=4) for name in "vw"]
    for job in "ab":
        queue(rig.owner, job, "low", cpu=4)
    for job in "cd":
        queue(rig.owner, job, cpu=1)
    assert sum(len(preempted(worker)) for worker in workers) == 1


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_a_grant_does_not_try_every_worker_that_is_full_of_low_jobs(kind, monkeypatch):
    manager, offers, offer = WorkerManager(), [], WorkerCapacity.offer
    for number in range(50):
        manager.add_worker(worker_spec(f"w{number}", cpu=1, gpus=1))
    for number in range(60):
        manager.request_job(ResourceRequest((f"low{number}",), needs(**{kind: 1}, priority="low")))
    manager.schedule(0)
    monkeypatch.setattr(
        WorkerCapacity, "offer", lambda capacity, *args: offers.append(capacity) or offer(capacity, *args)
    )
    manager.update_job("low0")
    assert [job for job, _ in manager.schedule(0)] == ["low50"]
    manager.request_job(ResourceRequest(("normal",), needs(**{kind: 1})))
    assert [job for job, _ in manager.schedule(0)] == ["normal"]
    assert len(set(offers)) <= 2


@pytest.mark.parametrize(("first", "second"), [("low", "normal"), ("low", "high"), ("high", "low")])
@pytest.mark.parametrize("gpus", [(2,), (1, 1)])
def test_an_empty_gpu_is_taken_before_one_is_shared_or_cleared(first, second, gpus):
    rig = Rig()
    workers = [rig.worker(f"w{number}", gpus=count) for number, count in enumerate(gpus)]
    queue(rig.owner, "first", first, gpu=1)
    queue(rig.owner, "second", second, gpu=1)
    assert where(rig, "first") != where(rig, "second")
    assert not any(map(preempted, workers))


def test_a_command_that_was_preempted_uses_no_retry_and_goes_back_to_its_files():
    rig = Rig()
    worker = rig.worker(gpus=1)
    queue(rig.owner, "low", "low", gpu=1)
    queue(rig.owner, "normal", gpu=0.5)
    assert (preempted(worker), worker.got(m.Launch)[-1].preempts) == (["low"], ["low"])
    assert "waits for a low job to be preempted" in reason(rig, "normal")
    preempt(worker, "low")
    rig.worker("other", gpus=1)
    assert "on the worker that has its files" in reason(rig, "low")
    worker.end("normal")
    assert (worker.got(m.Launch)[-1].spec.id, worker.got(m.Launch)[-1].resumes) == ("low", True)
    worker.end("low", 2, "crashed")
    view = rig.owner.ask(m.Explain("low")).job
    assert (view.state, view.attempts, view.preemptions) == ("failed", 2, 1)


@pytest.mark.parametrize("how", ["in the submitter's folder", "drained", "lost"])
def test_it_goes_elsewhere_if_it_has_no_files_there_to_wait_for(how):
    rig = Rig()
    worker = rig.worker(gpus=1)
    queue(rig.owner, "low", "low", gpu=1, cwd=b"/home" if "folder" in how else b"")
    queue(rig.owner, "normal", gpu=1, cwd=b"/home")
    preempt(worker, "low")
    other = rig.owner.again().register(replace(worker_spec("x", gpus=1), storage="x"))
    if how != "in the submitter's folder":
        worker.ask(m.Leave("was stopped") if how == "lost" else m.Drain("w", True))
    assert [(launch.spec.id, launch.resumes) for launch in other.got(m.Launch)] == [("low", False)]


def test_it_does_not_wait_for_a_worker_whose_allocation_has_become_too_short_for_it():
    rig = Rig()
    worker = rig.owner.again().register(replace(worker_spec("w", gpus=1), ends_at=rig.wall + 100))
    spec = JobSpec("template", "low", needs(gpu=1, priority="low"), command=Command(time_limit_s=99))
    rig.owner.ask(m.SubmitCommands(spec, [m.Task("low", (b"run",))]))
    queue(rig.owner, "normal", gpu=1)
    preempt(worker, "low")
    other = rig.worker("other", gpus=1)
    measure(worker)
    assert not other.got(m.Launch)
    rig.wait(2)
    measure(worker)
    assert where(rig, "low") == ["other/0"]


@pytest.mark.parametrize(("max_restarts", "state"), [(0, "failed"), (1, "queued")])
def test_an_actor_that_was_preempted_is_subject_to_max_restarts(max_restarts, state):
    rig = Rig()
    worker = rig.worker(gpus=1)
    client = rig.owner.again().attach()
    client.submit("low", needs(gpu=1, priority="low"), interface=Interface(max_restarts=max_restarts))
    client.submit("normal", needs(gpu=1))
    preempt(worker, "low")
    assert rig.job("low").state == state


def test_a_job_that_outgrew_its_booking_books_more_and_is_not_put_straight_back():
    rig = Rig()
    worker = rig.worker(gpus=1, gpu_gib=16)
    queue(rig.owner, "high", "high", gpu_gib=8)
    queue(rig.owner, "low", "low", gpu_gib=2)
    preempt(worker, "low", ending=Ending("preempted", "was preempted", gpu_memory=9 * GIB))
    assert running(rig) == ["high"]
    worker.end("high")
    assert worker.got(m.Launch)[-1].grant.gpus[0].memory == 9 * GIB


def test_only_as_many_low_jobs_give_up_their_cpus_as_are_needed_the_latest_first():
    rig = Rig()
    worker = rig.worker(cpu=4)
    for job in "abcde":
        queue(rig.owner, job, "low", cpu=1)
    queue(rig.owner, "normal", cpu=2)
    assert (running(rig), preempted(worker)) == (["a", "b", "c", "d", "normal"], ["c", "d"])
    preempt(worker, "c")
    preempt(worker, "d")
    assert running(rig) == ["a", "b", "normal"]


def test_low_jobs_fill_room_that_is_reserved_and_do_not_delay_its_request():
    rig = Rig()
    worker = rig.worker(gpus=2)
    queue(rig.owner, "small", gpu=1)
    queue(rig.owner, "big", gpu=2)
    queue(rig.owner, "low", "low", gpu=1)
    assert running(rig) == ["low", "small"]
    worker.end("small")
    assert "big" in running(rig) and preempted(worker) == ["low"]


def test_high_jumps_only_its_own_users_queue():
    rig = Rig()
    ann, bob = rig.member("ann"), rig.member("bob")
    for who, job, priority in [(bob, "b1", "normal"), (ann, "a1", "normal"), (ann, "a2", "high"), (bob, "b2", "low")]:
        queue(who, job, priority, cpu=1)
    worker = rig.worker(cpu=1)
    for _ in range(4):
        worker.end(*running(rig))
    assert [launch.spec.id for launch in worker.got(m.Launch)] == ["b1", "a2", "a1", "b2"]


def test_a_job_in_a_container_shares_no_gpu_with_the_other_kind():
    for contained in ("high", "low"):
        rig = Rig()
        rig.owner.again().register(replace(worker_spec("w", gpus=1), engine="podman"))
        for priority in ("high", "low"):
            wanted = needs(gpu=1, priority=priority, container=priority == contained)
            rig.owner.again().attach(priority).submit(priority, wanted)
        assert running(rig) == ["high"]


@pytest.mark.parametrize("first", ["high", "low"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_low_job_with_several_gpus_or_ranks_shares_none_with_a_high_one(first, ranks):
    rig = Rig()
    worker, client = rig.worker(gpus=2), rig.owner.again().attach()
    for priority in sorted(("high", "low"), key=first.__ne__):
        for rank in range(ranks if priority == "low" else 0):
            group = Group("g", 2, rank) if ranks > 1 else None
            client.submit(f"low{rank}", needs(gpu=2 // ranks, priority="low"), group=group)
        if priority == "high":
            queue(rig.owner, "high", "high", gpu=1)
    assert running(rig) == ["high"] if first == "high" else preempted(worker) == ["low0"]


@pytest.mark.parametrize(("first", "second"), [("normal",) * 2, ("low",) * 2, ("high", "low"), ("low", "high")])
def test_a_gpu_in_exclusive_mode_has_one_job_at_a_time(first, second):
    rig, spec = Rig(), worker_spec("w", gpus=1)
    worker = rig.owner.again()
    worker.register(replace(spec, gpus=(replace(spec.gpus[0], exclusive=True),)))
    queue(rig.owner, "first", first, gpu=0.25)
    queue(rig.owner, "second", second, gpu_gib=1)
    assert preempted(worker) == ["first"] if second == "high" else running(rig) == ["first"]


def test_two_ranks_of_a_group_never_share_a_gpu():
    rig = Rig()
    rig.worker(gpus=2)
    client = rig.owner.again().attach()
    for name, size, per_worker in (("a", 2, 0), ("b", 2, 2), ("c", 3, 0)):
        for rank in range(size):
            client.submit(f"{name}{rank}", needs(gpu=0.1), group=Group(name, size, rank, per_worker))
    assert [where(rig, job) for job in ("a0", "a1", "b0", "b1")] == [["w/0"], ["w/1"]] * 2
    assert "no two on one GPU, but the whole cluster has room for fewer" in reason(rig, "c0")


def test_a_restarted_master_still_has_the_low_job_be_preempted(tmp_path):
    with closing(Store(tmp_path / "master.db")) as store:
        rig = Rig(store)
        rig.worker(gpus=1)
        queue(rig.owner, "low", "low", gpu=1)
        queue(rig.owner, "normal", gpu=1)
        worker = Rig(store).worker(gpus=1, reports=[Report("low", 1, Place(1))])
    assert preempted(worker) == worker.got(m.Launch)[0].preempts == ["low"]


def test_a_restarted_master_has_the_same_low_job_be_preempted_and_no_other(tmp_path):
    with closing(Store(tmp_path / "master.db")) as store:
        rig = Rig(store)
        worker = rig.worker(cpu=3)
        queue(rig.owner, "brief", cpu=2)
        queue(rig.owner, "late", "low", cpu=2)
        queue(rig.owner, "early", "low", cpu=1)
        rig.wait(0.1)
        worker.end("brief")
        queue(rig.owner, "normal", cpu=1)
        again = Rig(store).worker(cpu=3, reports=[Report(job, 1, Place(1)) for job in ("early", "late")])
    assert preempted(worker) == preempted(again) == ["late"]


@pytest.mark.parametrize("needed", [{"cpu": 1}, {"gpu": 1}])
def test_a_restarted_master_finds_the_low_job_to_preempt_whichever_seems_to_have_started_first(tmp_path, needed):
    with closing(Store(tmp_path / "master.db")) as store:
        rig = Rig(store)
        rig.worker(cpu=1, gpus=1)
        queue(rig.owner, "low", "low", **needed)
        queue(rig.owner, "normal", **needed)
        rig.job("low").started_at = rig.job("normal").started_at + 1  # as when the clock is set back
        store.commit({("jobs", "low"): rig.job("low")})
        worker = Rig(store).worker(cpu=1, gpus=1, reports=[Report("low", 1, Place(1))])
    assert preempted(worker) == ["low"]


def test_a_gpu_that_does_not_answer_is_given_to_nobody():
    rig = Rig()
    worker = rig.worker(gpus=1)
    worker.ask(m.Heartbeat(WorkerLoad(gpus=(GpuLoad("w/0", silent=True),))))
    queue(rig.owner, "job", gpu=1)
    assert "GPU 0 on w does not answer" in reason(rig, "job")
    measure(worker)
    assert running(rig) == ["job"]
