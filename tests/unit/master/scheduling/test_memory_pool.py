"""Several workers on one machine."""

import random

import pytest
from msgspec.structs import replace

from remote.master.scheduling import memory_pool
from remote.master.scheduling.queue import ResourceRequest
from remote.master.worker_manager import WorkerManager
from remote.protocol import messages as m
from remote.protocol.records import MemoryLimit
from remote.resources import GIB
from tests.support.decisions import Rig, needs, worker_spec

HOST, CGROUP = MemoryLimit("boot", 64 * GIB), MemoryLimit("boot/7", 16 * GIB)


def manager_of(**limits):
    manager = WorkerManager()
    for name, chain in limits.items():
        manager.add_worker(replace(worker_spec(name), memory=chain[-1].size, memory_limits=chain))
    return manager


def ask(manager, job, gib, program="", **more):
    manager.request_job(ResourceRequest((job,), needs(cpu=1, gib=gib, **more), "user", program or job))
    return granted(manager)


def granted(manager):
    jobs = [job for job, _ in manager.schedule(0)]
    manager.validate()
    return jobs


@pytest.mark.parametrize("leaves", [False, True])
def test_memory_that_one_worker_gives_back_is_granted_on_the_other(leaves):
    manager = manager_of(a=(HOST,), b=(HOST,))
    assert (ask(manager, "first", 40, host="a"), ask(manager, "second", 40, host="b")) == (["first"], [])
    manager.remove_worker("a") if leaves else manager.update_job("first")
    assert granted(manager) == ["second"]


def test_small_jobs_on_one_worker_neither_starve_nor_deadlock_a_big_one_on_the_other():
    manager = manager_of(a=(HOST,), b=(HOST,))
    ask(manager, "old", 20, host="b")
    assert ask(manager, "big", 60, host="a") + ask(manager, "small", 20, host="b") == []
    assert ask(manager, "helper", 1, "old", host="b") == ["helper"]
    manager.update_job("old")
    assert granted(manager) == ["big"]


@pytest.mark.parametrize("seed", range(5))
def test_no_limit_is_ever_overbooked(seed):
    rng, limits = random.Random(seed), {"a": (HOST,), "b": (HOST,), "c": (HOST, CGROUP), "d": (HOST, CGROUP)}
    manager, running, most = manager_of(**limits), [], 0
    for step in range(200):
        if running and rng.random() < 0.5:
            manager.update_job(running.pop(rng.randrange(len(running))))
        else:
            priority = rng.choice(["normal", "low"])
            manager.request_job(ResourceRequest((f"j{step}",), needs(gib=rng.choice([4, 12, 30]), priority=priority)))
        running += granted(manager)
        for job in manager.preempt():
            running.remove(job)
            manager.update_job(job)
        booked = {name: manager.capacity(name).memory_booked for name in limits}
        assert sum(booked.values()) <= HOST.size and booked["c"] + booked["d"] <= CGROUP.size
        most = max(most, sum(booked.values()))
    assert most > HOST.size - 8 * GIB


def test_totals_count_what_is_shared_once():
    manager = manager_of(a=(HOST, CGROUP), b=(HOST, CGROUP), c=(MemoryLimit("other", GIB),), d=(HOST,))
    ask(manager, "job", 10, host="a")
    workers = [(capacity.spec, capacity.cpus.memory) for capacity in map(manager.capacity, "abcd")]
    assert memory_pool.totals(workers[:3]) == (17 * GIB, 7 * GIB)
    assert memory_pool.totals(workers) == (65 * GIB, 55 * GIB)


def test_two_containers_of_one_machine_cannot_both_offer_a_gpu():
    rig, spec = Rig(), replace(worker_spec("w", gpus=1), machine="boot/1")
    rig.owner.again().register(spec)
    twin = replace(spec, id="twin", hostname="container", machine="boot/2")
    assert "already offered by worker w" in rig.owner.again().ask(m.Register(twin, 1)).text


def test_a_copy_of_a_workers_capacity_is_independent_of_the_manager():
    manager = WorkerManager()
    manager.add_worker(worker_spec("w", gpus=1))
    ask(manager, "job", 1, gpu=1)
    capacity = manager.capacity("w")
    manager.update_job("job")
    capacity.validate(settled=True)
    assert (list(capacity.holdings), capacity.gpus.free) == (["job"], 0)
    capacity.give_back("job")
    manager.validate()
