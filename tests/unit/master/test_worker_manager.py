"""`WorkerManager` under random operations, beside a model that shares none of its arithmetic."""

import random
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from remote.master.scheduling.queue import ResourceRequest
from remote.master.worker_manager import WorkerManager
from remote.resources import UNIT
from tests.support.decisions import needs, worker_spec

SHAPES = [
    needs(),
    needs(cpu=0.5),
    needs(cpu=1),
    needs(cpu=3),
    needs(cpu=1, gib=40),
    needs(cpu=1, host="w1"),
    needs(gpu=0.25),
    needs(gpu=0.5, cpu=1),
    needs(gpu=1),
    needs(gpu=1, gpu_model="t4"),
    needs(gpu=2, cpu=2),
    needs(gpu_gib=4),
    needs(gpu_gib=12),
]


def random_worker(rng, name):
    model, slots = rng.choice(["A100", "T4"]), rng.choice([2, 6])
    return worker_spec(name, cpu=rng.randint(1, 4), gpus=rng.choice([0, 1, 2, 4]), model=model, slots=slots)


def random_request(rng, name, program):
    jobs = tuple(f"{name}.{rank}" for rank in range(rng.choice([1, 1, 1, 1, 2, 3])))
    wanted = replace(rng.choice(SHAPES), has_peers=len(jobs) > 1)
    return ResourceRequest(jobs, wanted, "user", program, rng.choice([0, 1, 2]) if len(jobs) > 1 else 0)


def gpu_part(wanted, gpu):
    """How much of each of its GPUs a job takes."""
    return min(wanted.gpu, UNIT) or wanted.gpu_memory * UNIT // gpu.memory


class Model:
    def __init__(self):
        self.workers, self.closed = {}, set()
        self.waiting = []
        self.running = {}
        """The resources, worker and GPUs of each job."""

    def vacant(self, worker):
        spec = self.workers[worker]
        here = [(wanted, gpus) for wanted, place, gpus in self.running.values() if place == worker]
        gpus = {c: UNIT - sum(gpu_part(wanted, c) for wanted, held in here if c.uuid in held) for c in spec.gpus}
        cpu, memory = spec.cpu - sum(w.cpu for w, _ in here), spec.memory - sum(w.memory for w, _ in here)
        return spec.slots - len(here), cpu, memory, gpus

    def room(self, worker, wanted):
        """How many more such jobs the worker could take."""
        if worker in self.closed or wanted.host not in ("", worker):
            return 0
        slots, cpu, memory, gpus = self.vacant(worker)
        bounds = [slots, *(free // each for free, each in ((cpu, wanted.cpu), (memory, wanted.memory)) if each)]
        if wanted.gpu or wanted.gpu_memory:
            each = [free // gpu_part(wanted, c) for c, free in gpus.items() if wanted.gpu_model in c.model.lower()]
            parts = sum(map(bool, each) if wanted.has_peers else each)
            bounds.append(parts // max(wanted.gpu // UNIT, 1))
        return min(bounds)

    def fits(self, request, workers):
        rooms = sorted((self.room(worker, request.resources) for worker in workers), reverse=True)
        size, step = len(request.jobs), request.per_worker
        if not step:
            return sum(rooms) >= size
        shares = [min(step, size - start) for start in range(0, size, step)]
        return len(rooms) >= len(shares) and all(room >= share for room, share in zip(rooms, shares, strict=False))

    def start(self, grants):
        granted = dict(grants)
        assert len(granted) == len(grants)
        for request in [request for request in self.waiting if request.jobs[0] in granted]:
            self.waiting.remove(request)
            wanted, places = request.resources, [granted[job].worker for job in request.jobs]
            held = [share.uuid for job in request.jobs for share in granted[job].gpus]
            assert len(set(held)) == len(held) and places == sorted(places, key=places.index)
            if step := request.per_worker:
                assert places == [places[rank - rank % step] for rank in range(len(places))]
                assert max(Counter(places).values()) <= step
            for job in request.jobs:
                grant = granted.pop(job)
                assert self.room(grant.worker, wanted) > 0 and (grant.cpu, grant.memory) == (wanted.cpu, wanted.memory)
                gpus = {share.uuid for share in grant.gpus}
                assert len(gpus) == (max(wanted.gpu // UNIT, 1) if wanted.gpu or wanted.gpu_memory else 0)
                self.running[job] = wanted, grant.worker, gpus
                assert all(free >= 0 for free in self.vacant(grant.worker)[3].values())
        assert not granted, "granted, but not waiting"

    def compare(self, manager):
        vacant = [self.vacant(worker) for worker in self.workers]
        assert manager.worker_num == len(self.workers)
        assert manager.job_num == sum(slots for slots, *_ in vacant)
        assert manager.cpu_num == sum(cpu for _, cpu, *_ in vacant) / UNIT
        assert manager.gpu_num == sum(sum(gpus.values()) for *_, gpus in vacant) / UNIT
        assert manager.waiting_num == sum(len(request.jobs) for request in self.waiting)
        reserved, kinds = set(), set()
        for request in self.waiting:
            bucket, _ = manager._queue.find(request.jobs[0])
            if (
                kind := (*request[1:], len(request.jobs))
            ) not in kinds:  # otherwise it rightly waits behind an equal one
                assert not self.fits(request, self.workers.keys() - reserved), f"{request} fits, and was left waiting"
                kinds.add(kind)
                reserved.update(bucket.reservation.workers if bucket.reservation else ())


def assert_no_wakeup_was_missed(manager, now):
    for bucket in manager._queue.buckets.values():
        bucket.blocked = False
    manager._pass_due = True
    assert manager.schedule(now) == []


@pytest.mark.parametrize("seed", range(40))
def test_nothing_is_granted_twice_lost_or_left_waiting_without_cause(seed):
    rng, manager, model, now = random.Random(seed), WorkerManager(), Model(), 0.0
    started = 0
    for step in range(400):
        roll, worker = rng.random(), f"w{rng.randrange(4)}"
        if roll < 0.4 and len(model.waiting) < 12:
            model.waiting.append(request := random_request(rng, f"j{step}", f"p{rng.randrange(4)}"))
            manager.request_job(request)
        elif roll < 0.75 and model.running:
            del model.running[job := rng.choice(list(model.running))]
            for _ in range(rng.randint(1, 2)):
                manager.update_job(job)
        elif roll < 0.85 and model.waiting:
            manager.update_job(rng.choice(model.waiting.pop(rng.randrange(len(model.waiting))).jobs))
        elif worker not in model.workers:
            model.workers[worker] = random_worker(rng, worker)
            manager.add_worker(model.workers[worker])
        elif roll > 0.97:
            lost = {job for job, (_, place, _) in model.running.items() if place == worker}
            assert set(manager.remove_worker(worker)) == lost
            model.running = {job: entry for job, entry in model.running.items() if job not in lost}
            del model.workers[worker]
            model.closed.discard(worker)
        elif roll > 0.93 or worker in model.closed:
            model.closed ^= {worker}
            manager.update_worker(worker, "is away" if worker in model.closed else "")
        if rng.random() < 0.7:
            now += rng.choice([0, 0, 0.1, 8])
            model.start(grants := manager.schedule(now))
            started += len(grants)
            model.compare(manager)
            assert_no_wakeup_was_missed(manager, now)
            assert all(manager.explain(request).text for request in model.waiting[:2])
        manager.validate()
    assert started > 10


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("seed", range(3))
def test_many_threads_get_each_job_once_and_give_everything_back(seed, eager_switching):
    manager, specs = WorkerManager(), [worker_spec(f"w{n}", cpu=4, gpus=2, model="T4") for n in range(3)]
    for spec in specs:
        manager.add_worker(spec)
    tally, in_use, lock = Counter(), Counter(), threading.Lock()

    def count(grants, sign):
        with lock:
            for _, grant in grants:
                in_use[grant.worker] += sign * grant.cpu
                in_use.update({share.uuid: sign * share.gpu for share in grant.gpus})
            assert all(used <= (UNIT if "/" in key else 4 * UNIT) for key, used in in_use.items())
            tally.update(job for job, _ in grants if sign > 0)

    def run_some():
        count(grants := manager.schedule(0), +1)
        manager.validate()
        count(grants, -1)
        for job, _ in grants:
            manager.update_job(job)
        return grants

    def work(thread):
        rng, asked = random.Random(f"{seed}/{thread}"), []
        for step in range(150):
            request = random_request(rng, f"j{thread}-{step}", f"p{thread}")
            if manager.could_ever_fit(request):
                manager.request_job(request)
                asked += request.jobs
            manager.update_worker(f"w{thread % 3}", "is away" if step % 10 == 0 else "")
            run_some()
        return asked

    with ThreadPoolExecutor(8) as pool:
        asked = [job for jobs in pool.map(work, range(8)) for job in jobs]
    while run_some():
        pass
    assert tally == Counter(asked) and len(asked) > 1000
    assert (manager.waiting_num, manager.cpu_num, manager.gpu_num, manager.job_num) == (0, 12, 6, 3 * 256)
