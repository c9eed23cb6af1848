import itertools

import pytest
from msgspec.structs import replace

from remote.master.scheduling.queue import ResourceRequest
from remote.master.worker_manager import WorkerManager
from remote.protocol import messages as m
from remote.protocol.records import GpuLoad
from remote.resources import GIB
from tests.support.decisions import Rig, needs, worker_spec


class Floor:
    def __init__(self, *specs):
        self.manager, self.running, self.now = WorkerManager(), {}, 0.0
        self.requests = {}
        for spec in specs:
            self.manager.add_worker(spec)

    def ask(self, name, program="", size=1, per_worker=0, **wanted):
        """Gives whether it started."""
        jobs = (name, *(f"{name}.{rank}" for rank in range(1, size)))
        self.requests[name] = ResourceRequest(jobs, needs(**wanted), "user", program or name, per_worker)
        self.manager.request_job(self.requests[name])
        self.wait(0)
        return name in self.running

    def end(self, *jobs):
        for job in jobs:
            self.manager.update_job(job)
            self.running.pop(job, None)
        self.wait(0)

    def wait(self, duration_s):
        self.now += duration_s
        self.running.update(self.manager.schedule(self.now))
        self.manager.validate()

    def outsider(self, worker, gib):
        self.manager.update_worker(worker, gpus=[GpuLoad(f"{worker}/0", int(gib * GIB))])
        self.wait(0)

    def reason(self, name):
        return self.manager.explain(self.requests[name])

    def workers(self):
        return [grant.worker for grant in self.running.values()]


def test_gpus_10_and_11_are_two_gpus():
    floor = Floor(worker_spec("w", gpus=2, first_index=10))
    assert floor.manager.gpu_num == 2
    assert [floor.ask(name, gpu=1) for name in "abc"] == [True, True, False]
    assert {grant.gpus[0].uuid for grant in floor.running.values()} == {"w/10", "w/11"}


def test_small_gpu_jobs_leave_a_whole_machine_for_a_big_one():
    floor = Floor(worker_spec("v", gpus=4), worker_spec("w", gpus=4))
    assert all(floor.ask(name, gpu=1) for name in "abcd")
    assert floor.ask("big", gpu=4)


def test_cpu_work_spreads():
    floor = Floor(worker_spec("v"), worker_spec("w"))
    assert all(floor.ask(name, cpu=1) for name in "abcd")
    assert sorted(floor.workers()) == ["v", "v", "w", "w"]


def test_a_fifth_fraction_waits_and_is_told_that_the_room_is_split():
    floor = Floor(worker_spec("w", gpus=2))
    assert [floor.ask(name, gpu=0.4) for name in "abcde"] == [True] * 4 + [False]
    assert floor.reason("e").kind == "busy" and "(0.4 GPU in all) is split" in floor.reason("e").text
    floor.end("a")
    assert "e" in floor.running


def test_a_cpu_job_passes_queued_gpu_jobs():
    floor = Floor(worker_spec("w", cpu=2, gpus=1))
    assert [floor.ask(name, gpu=1, cpu=1) for name in "abc"] == [True, False, False]
    assert floor.ask("plain", cpu=1)


def test_memory_is_booked_before_jobs_use_it():
    floor = Floor(worker_spec("w", gpus=1))
    assert sum(floor.ask(f"j{n}", gpu_gib=4) for n in range(10)) == 4


def test_a_job_goes_elsewhere_or_waits_while_an_outsider_holds_the_memory():
    floor = Floor(worker_spec("v", gpus=1, gpu_gib=48), worker_spec("w", gpus=1, gpu_gib=48))
    floor.outsider("v", 20)
    assert floor.ask("a", gpu_gib=40) and floor.workers() == ["w"]
    assert not floor.ask("b", gpu_gib=40)
    assert "outside the cluster holds 20 GiB of GPU 0 on v" in floor.reason("b").text
    floor.outsider("v", 0)
    assert floor.running["b"].worker == "v"


@pytest.mark.parametrize(("held_gib", "starts"), [(1.5, True), (1.7, False)])
def test_an_outsider_blocks_a_whole_gpu_only_above_a_tenth(held_gib, starts):
    floor = Floor(worker_spec("w", gpus=1))
    floor.outsider("w", held_gib)
    assert floor.ask("a", gpu=1) == starts


def test_model_and_host_are_matched_in_any_letter_case():
    floor = Floor(worker_spec("v", gpus=1, model="Tesla T4"), worker_spec("w", gpus=1, model="NVIDIA H100"))
    assert floor.ask("a", gpu=1, gpu_model="h100") and floor.ask("b", cpu=1, host="W")
    assert floor.workers() == ["w", "w"]


# Reservations


@pytest.mark.parametrize("life_s", [1, 7, 45, 300])
@pytest.mark.parametrize("keeps", [None, {"cpu": 1}, {"gpu": 1}], ids=["nothing", "a_cpu_actor", "a_gpu_actor"])
def test_a_stream_of_small_jobs_does_not_starve_a_big_one(life_s, keeps):
    floor = Floor(worker_spec("w", gpus=3 if keeps == {"gpu": 1} else 2))
    if keeps:
        assert floor.ask("learner", "stream", **keeps)
    names, ends = (f"s{n}" for n in itertools.count()), {}
    for offset_s in (life_s / 2, life_s):  # staggered, so that both GPUs are never free by chance
        name = next(names)
        assert floor.ask(name, "stream", gpu=1)
        ends[name] = offset_s
    assert not floor.ask("big", gpu=2)
    while "big" not in floor.running:
        assert floor.now < 20 * life_s
        floor.ask(next(names), "stream", gpu=1)
        for job in [job for job in floor.running if job.startswith("s")]:
            if ends.setdefault(job, floor.now + life_s) <= floor.now:
                floor.end(job)
        floor.wait(life_s / 10)


def test_room_is_kept_for_an_older_request_until_that_is_withdrawn():
    floor = Floor(worker_spec("w", gpus=2))
    assert floor.ask("old", gpu=1) and not floor.ask("big", gpu=2) and not floor.ask("small", gpu=1)
    assert floor.reason("small").kind == "reserved"
    floor.end("big")
    assert "small" in floor.running


def test_one_request_reserves_only_one_worker():
    floor = Floor(worker_spec("v", cpu=2), worker_spec("w", cpu=2))
    assert floor.ask("a", cpu=1) and floor.ask("b", cpu=1) and not floor.ask("big", cpu=2)
    assert [floor.ask(name, cpu=1) for name in "cd"] == [True, False]


def test_a_request_that_can_never_fit_reserves_nothing():
    floor = Floor(worker_spec("w", gpus=2))
    assert not floor.ask("huge", gpu=4)
    assert floor.ask("small", gpu=1)


def test_a_gpu_that_the_older_request_cannot_use_is_not_kept_for_it():
    spec = worker_spec("w", gpus=1, gpu_gib=80)
    spec = replace(spec, gpus=(*spec.gpus, *worker_spec("t", gpus=1, model="T4").gpus))
    floor = Floor(spec)
    assert floor.ask("a", gpu_gib=60) and not floor.ask("b", gpu_gib=60)
    assert floor.ask("small", gpu=1)


def test_a_program_that_is_waited_on_is_not_held_back():
    floor = Floor(worker_spec("w", gpus=2))
    assert floor.ask("first", "p", gpu=1) and not floor.ask("big", gpu=2)
    assert floor.ask("second", "p", gpu=1)


def test_a_program_that_is_waited_on_at_one_worker_is_not_held_back_at_another():
    floor = Floor(worker_spec("v", gpus=1), worker_spec("w", gpus=1))
    assert floor.ask("first", "p", gpu=1) and not floor.ask("group", size=2, gpu=1)
    assert floor.ask("second", "p", gpu=1)


def test_two_reservations_do_not_deadlock_the_programs_that_they_wait_on():
    floor = Floor(worker_spec("v", cpu=2), worker_spec("w", cpu=2))
    assert floor.ask("p1", "p", cpu=1, host="v") and floor.ask("q1", "q", cpu=1, host="w")
    assert not floor.ask("big-v", cpu=2, host="v") and not floor.ask("big-w", cpu=2, host="w")
    assert not floor.ask("p2", "p", cpu=1, host="w")
    floor.ask("q2", "q", cpu=1, host="v")
    assert {"p2", "q2"} & floor.running.keys()


def test_a_program_that_got_in_later_and_needs_one_more_job_is_let_through_in_time():
    floor = Floor(worker_spec("w", cpu=3))
    assert floor.ask("first", "p", cpu=1) and not floor.ask("big", cpu=3) and floor.ask("second", "p", cpu=1)
    floor.end("first")
    assert not floor.ask("third", "p", cpu=1)
    floor.wait(60)
    assert "third" in floor.running


# Groups


def test_a_group_starts_whole_or_holds_nothing():
    floor = Floor(worker_spec("v", gpus=2), worker_spec("w", gpus=2))
    assert floor.ask("a", gpu=1) and not floor.ask("g", size=4, gpu=1)
    assert floor.manager.gpu_num == 3 and "for each of 4 ranks" in floor.reason("g").text
    floor.end("a")
    assert list(floor.running) == ["g", "g.1", "g.2", "g.3"]


def test_withdrawing_one_rank_withdraws_the_group():
    floor = Floor()
    floor.ask("g", size=3, cpu=1)
    floor.end("g.1")
    assert floor.manager.waiting_num == 0


def test_neighbouring_ranks_share_a_worker():
    floor = Floor(*(worker_spec(name, cpu=cpu) for name, cpu in zip("uvw", (1, 8, 2), strict=True)))
    assert floor.ask("g", size=4, per_worker=2, cpu=1)
    assert floor.workers() == ["v", "v", "w", "w"]


@pytest.mark.parametrize("cpus", [(1, 2), (2, 1)])
def test_the_last_ranks_may_go_to_a_smaller_worker(cpus):
    floor = Floor(*(worker_spec(f"w{cpu}", cpu=cpu) for cpu in cpus))
    assert floor.ask("g", size=3, per_worker=2, cpu=1)
    assert floor.workers() == ["w2", "w2", "w1"] and floor.manager.could_ever_fit(floor.requests["g"])


# Reasons


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ({"gpu": 3}, "no worker has more than 2 GPUs"),
        ({"cpu": 9}, "no worker has more than 8 CPUs"),
        ({"gib": 65}, "no worker has more than 64 GiB of memory"),
        ({"gpu_gib": 17}, "no GPU has more than 16 GiB"),
        ({"gpu": 1, "gpu_model": "H100"}, "no worker has that model (there are: A100)"),
        ({"host": "x"}, "no worker is on that host (there are: u, v, w)"),
        ({"gpu": 1, "host": "u"}, "no worker there offers a GPU"),
        ({"gpu": 1, "cpu": 8}, "no single worker has all of that"),
        ({"gpu": 1, "size": 5}, "the whole cluster has room for fewer"),
        ({"gpu": 1, "size": 3, "per_worker": 1}, "1 to a worker, but the whole cluster has room for fewer"),
    ],
)
def test_what_can_never_fit_is_told_what_is_lacking(wanted, words):
    floor = Floor(worker_spec("u"), worker_spec("v", cpu=2, gpus=2), worker_spec("w", cpu=2, gpus=2))
    assert not floor.ask("a", **wanted) and not floor.manager.could_ever_fit(floor.requests["a"])
    assert floor.reason("a").kind == "never" and words in floor.reason("a").text


@pytest.mark.parametrize(
    ("slots", "wanted", "words"),
    [
        (9, {"cpu": 5}, "3 CPUs of 8 free"),
        (9, {"gpu": 1}, "0 GPUs of 1 free"),
        (9, {"gib": 40}, "no worker has more than 24 GiB of memory unbooked"),
        (1, {}, "every job slot is in use"),
    ],
)
def test_what_must_wait_is_told_what_is_short_and_who_holds_it(slots, wanted, words):
    floor = Floor(worker_spec("w", gpus=1, slots=slots))
    assert floor.ask("a", **wanted) and not floor.ask("b", **wanted)
    kind, text, holders = floor.reason("b")
    assert (kind, holders) == ("busy", ("a",)) and words in text


def test_a_request_waits_for_a_first_worker_and_for_it_to_open():
    floor = Floor()
    assert not floor.ask("a", cpu=1) and floor.reason("a").kind == "no_workers"
    floor.manager.add_worker(worker_spec("w"))
    floor.manager.update_worker("w", "has a full disk")
    floor.wait(1)
    assert floor.reason("a")[:2] == ("closed", "needs 1 CPU, and the worker on w has a full disk")
    floor.manager.update_worker("w")
    floor.wait(0)
    assert "a" in floor.running


def test_a_preferred_worker_gets_a_job_only_if_it_has_room_when_the_jobs_turn_comes():
    rig = Rig()
    small, big, client = rig.worker("small", cpu=1), rig.worker("big", cpu=3), rig.owner.again().attach()
    for job, preferred in zip("abcdef", ["small", "small", "gone", "", "small", "big"], strict=True):
        client.submit(job, prefers_worker=preferred)
    assert [rig.job(job).grant.worker for job in "abcd"] == ["small", "big", "big", "big"]
    assert len(rig.cluster.manager.buckets()) == 1
    big.end("b")
    small.end("a")
    assert [rig.job(job).grant.worker for job in "ef"] == ["big", "small"]


def test_a_preferred_worker_is_passed_over_if_it_drains_or_would_preempt_a_job():
    rig = Rig()
    client = rig.owner.again().attach()
    rig.worker("busy", cpu=1)
    client.submit("low", needs(cpu=1, priority="low"))
    rig.worker("draining"), rig.worker("free")
    rig.owner.ask(m.Drain("draining", True))
    client.submit("a", prefers_worker="busy")
    client.submit("b", prefers_worker="draining")
    assert [rig.job(job).grant.worker for job in "ab"] == ["free", "free"]
