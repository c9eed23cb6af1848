"""What the master does differently when it has many workers. Small limits make a few workers count as many."""

import random

import pytest
from msgspec.structs import replace

from remote.master.scheduling import wait_reasons
from remote.master.scheduling.worker_capacity import WorkerCapacity
from remote.master.services import cluster_status, worker_service
from remote.master.state import accounts, long_tasks
from remote.protocol import messages as m
from remote.protocol.records import GpuLoad, MemoryLimit, Report
from remote.resources import GIB, UNIT
from tests.support.decisions import Rig, needs, worker_spec


@pytest.fixture
def rig():
    return Rig()


@pytest.fixture
def short_steps(monkeypatch):
    monkeypatch.setattr(long_tasks, "STEP", 2)
    monkeypatch.setattr(worker_service, "STEP", 2)


def fill(rig, workers=6, jobs=9):
    members = [rig.worker(f"w{n}", cpu=1, gpus=n % 3, custom={"licence": 1 + n}) for n in range(workers)]
    client = rig.owner.again().attach()
    for n in range(jobs):
        client.submit(f"j{n}")
    return members


@pytest.mark.parametrize(("count", "skips"), [(2, []), (3, [1]), (5, [2]), (12, [3])])
def test_workers_skip_more_heartbeats_as_they_grow_in_number_but_send_two_in_a_timeout(rig, monkeypatch, count, skips):
    monkeypatch.setattr(worker_service, "HEARTBEATS_PER_S", 2)
    first, *_ = fill(rig, count, jobs=0)
    first.ask(m.Heartbeat())
    first.ask(m.Heartbeat(skips=sum(skips)))
    assert [message.count for message in first.got(m.SkipHeartbeats)] == skips


def test_workers_that_die_together_are_all_given_up_on(rig, short_steps):
    survivor, *_ = fill(rig)
    rig.wait(7.9, survivor)
    assert len(rig.cluster.workers) == 6
    rig.wait(0.5, survivor)
    assert list(rig.cluster.workers) == ["w0"]


def test_a_status_in_parts_equals_a_whole_one(rig, request):
    fill(rig)[0].end("j0")
    for name in ("a", "b"):
        rig.owner.again().register(replace(worker_spec(name, cpu=0), memory_limits=(MemoryLimit("box", 70 * GIB),)))
    whole, steps = rig.owner.ask(m.FULL_STATUS), []
    request.getfixturevalue("short_steps")
    rig.between_steps = lambda: steps.append(1)
    assert rig.owner.ask(m.FULL_STATUS) == whole and len(steps) > 8
    assert whole.cluster.memory.total == (6 * 64 + 70) * GIB


@pytest.mark.parametrize("seed", range(20))
def test_a_status_agrees_with_itself_whatever_happens_between_its_parts(rig, short_steps, seed):
    members, cluster, chance = fill(rig), rig.cluster, random.Random(seed)
    before = {job.spec.id: job.state for job in cluster.jobs.live()}

    def change():
        job, worker = f"j{chance.randrange(9)}", chance.choice(members)
        gone = m.Reported(Report(job, 1, gone=True))
        cluster.handle(worker.peer, 0, chance.choice([m.Cancel(job), gone, gone, gone, m.Leave("left")]), rig.wall)
        cluster.jobs.schedule()

    rig.between_steps = change
    view = rig.owner.ask(m.FULL_STATUS).cluster
    assert [(job.id, job.state) for job in view.jobs] == list(before.items())
    assert view.job_counts == {"running": 6, "queued": 3}
    assert {job.worker for job in view.jobs if job.worker} == {worker.id for worker in view.workers}
    for name in ("cpu", "gpu", "memory"):
        for part in ("total", "free", "booked"):
            assert getattr(getattr(view, name), part) == sum(getattr(getattr(w, name), part) for w in view.workers)


def test_a_status_is_dropped_when_its_asker_goes(rig, short_steps):
    fill(rig)
    rig.between_steps = rig.owner.close
    assert rig.owner.ask(m.FULL_STATUS) is None


def test_an_error_in_a_later_part_fails_only_that_status(rig, short_steps, monkeypatch):
    fill(rig)
    monkeypatch.setattr(cluster_status.WorkerViewMaker, "sum_up_memory", None)
    assert rig.owner.ask(m.FULL_STATUS).code == "internal"


def test_every_worker_learns_of_a_new_token(rig, short_steps):
    members = fill(rig, jobs=0)
    rig.member("ann")
    assert all([each.user for each in worker.got(m.Principals)[-1].principals] == ["root", "ann"] for worker in members)


def test_workers_are_listed_by_id_or_by_machine(rig):
    for name, machine in ("a", "one"), ("b", "two"), ("c", "one"):
        rig.owner.again().register(replace(worker_spec(name), machine=machine))
    questions = m.GetWorkers(), m.GetWorkers(ids=["c", "gone"]), m.GetWorkers(ids=[]), m.GetWorkers(machine="one")
    assert ["".join(spec.id for spec in rig.owner.ask(each).workers) for each in questions] == ["abc", "c", "", "ac"]


def test_samples_of_the_workers_cover_them_all_in_time(rig):
    fill(rig, workers=7, jobs=0)
    samples = []
    for _ in range(3):
        rig.stall(1)
        samples.append([spec.id for spec in rig.owner.ask(m.GetWorkers(most=3)).workers])
    assert sorted(samples) == [["w0", "w3", "w6"], ["w1", "w4"], ["w2", "w5"]]
    assert len(rig.owner.ask(m.GetWorkers(most=7)).workers) == 7


def test_a_turn_names_the_jobs_of_a_user_who_has_used_less(rig):
    rig.worker(cpu=3)
    ann, bob = rig.member("ann").attach("a"), rig.member("bob").attach("b")
    ann.submit("a1", needs(cpu=2))
    ann.submit("a2", needs(cpu=2))
    rig.wait(1)
    assert (ann.ask(m.GetTurn()), bob.ask(m.GetTurn())) == (m.Turn(1.0, False), m.Turn(1.0, True))
    bob.submit("b1", needs(cpu=3))
    assert ann.ask(m.GetTurn()) == m.Turn(1.0, False, {"b1": needs(cpu=3)}, UNIT)
    assert bob.ask(m.GetTurn()) == m.Turn(1.0, True)


def test_a_reason_says_so_if_it_covers_only_some_workers(rig, monkeypatch):
    fill(rig)
    assert rig.owner.ask(m.Explain("j8")).job.reason.startswith("needs 1 CPU, and 0 CPUs of 6 free")
    monkeypatch.setattr(wait_reasons, "_WORKERS_EXAMINED", 4)
    expected = "needs 1 CPU, and, among the first 4 workers that could take it, 0 CPUs of 4 free"
    assert rig.owner.ask(m.Explain("j8")).job.reason.startswith(expected)


def test_keys_that_are_computed_in_advance_admit_their_jobs(rig, monkeypatch):
    monkeypatch.setattr(accounts, "_KEYS_AT_ONCE", 1)
    members = fill(rig)
    rig.wait(1)
    assert len(rig.cluster.accounts._unkeyed) == 2
    assert all(rig.connect(worker.got(m.Launch)[0].secret).ask(m.Hello()).user == "root" for worker in members)


def test_the_calculated_room_of_an_idle_worker_is_what_booking_jobs_finds():
    pick = random.Random(0).choice
    for _ in range(3000):
        spec = worker_spec("w", pick([0, 3, 8]), pick([0, 1, 4]), slots=pick([0, 3, 50]), custom=pick([{}, {"x": 3}]))
        gpus = [replace(gpu, exclusive=pick([False, False, True]), memory=pick([8, 16]) * GIB) for gpu in spec.gpus]
        spec = replace(spec, gpus=tuple(gpus))
        worker, trial, outsiders = WorkerCapacity(spec), WorkerCapacity(spec), pick([False, True])
        for uuid, gpu in worker.gpus.by_uuid.items():
            gpu.load = GpuLoad(uuid, pick([0, 0, GIB, 7 * GIB]), silent=pick([False, False, False, True]))
            if outsiders:
                trial.gpus.by_uuid[uuid].load = gpu.load
        amounts = pick([0, 0.5, 2]), pick([0, 0.3, 1, 2]), pick([0, 0, 5]), pick([0, 20]), pick([{}, {}, {"x": 1}])
        options = {"priority": pick(["low", "normal", "high"]), "has_peers": pick([False, True])}
        wanted = needs(*amounts, host=pick(["", "", "W", "v"]), container=pick([False] * 5 + [True]), **options)
        limit = pick([1, 2, 100])
        assert worker.room_for(wanted, limit, outsiders) == trial.fill(wanted, limit), (spec, wanted)
