"""When a launch submits, cancels and asks Slurm, over simulated hours; and how it reads an allocation."""

import itertools
import time

import pytest

from remote.launch.slurm import allocation
from remote.launch.slurm import commands as slurm
from remote.launch.slurm.autoscaler import ANY_SHAPE, START_TIMEOUT_S, TRIES, Autoscaler
from remote.launch.slurm.commands import SlurmJobState
from remote.protocol.records import WorkerSpec
from remote.resources import MIB, UNIT
from remote.worker.options import WorkerOptions

HOUR = 3600


class Site:
    """Slurm and a master, as the launcher's loop meets them each second. `becomes` is a new job's state."""

    def __init__(self, max_workers, becomes="JOINED", first=0):
        self.autoscaler, self.becomes, self.states = Autoscaler(max_workers, idle_s=300), becomes, {}
        self.now = self.polls = 0
        self._ids = map(str, itertools.count(1))
        for _ in range(first):
            self._submit(added=False)

    def _submit(self, added):
        self.states[job := next(self._ids)] = self.becomes
        self.autoscaler.submitted(job, added, self.now)

    def run(self, seconds, wanted):
        """`wanted` is how many workers the requests could use in all."""
        autoscaler = self.autoscaler
        for self.now in range(self.now + 1, self.now + 1 + seconds):  # noqa: B020
            workers = [
                WorkerSpec("w", "node", UNIT, MIB, 1, origin=f"slurm:{job}", ends_at=self.now + HOUR)
                for job in self.jobs("JOINED")
            ]
            autoscaler.saw_workers(workers, self.now, self.now)
            if autoscaler.should_poll(self.now):
                self.polls += 1
                states = {job: SlurmJobState(state.replace("JOINED", "RUNNING")) for job, state in self.states.items()}
                for tracked in autoscaler.saw_queue(states, self.now):
                    if not (tracked.joined or tracked.dismissed):
                        autoscaler.failed_to_start(self.now)
            plan = autoscaler.plan(min(max(wanted - len(workers), 0), autoscaler.launchable(self.now)[1]), self.now)
            self.states |= dict.fromkeys(plan.unwanted + plan.stuck, "CANCELLED")
            for _ in range(plan.submit):
                self._submit(added=True)

    def jobs(self, state):
        return [job for job in self.states if self.states[job] == state]


def test_it_grows_to_the_demand_and_never_past_its_limit():
    site = Site(max_workers=25)
    site.run(10, wanted=0)
    assert not site.states
    site.run(10, wanted=3)
    assert len(site.states) == 3
    site.run(10, wanted=100)
    assert len(site.states) == 25


def test_one_worker_shows_the_shape_before_more_are_submitted():
    site = Site(max_workers=5, becomes="PENDING")
    site.run(100, wanted=5)
    assert list(site.states) == ["1"] and site.autoscaler.launchable(0) == (ANY_SHAPE, 1)
    site.states["1"] = "JOINED"
    site.run(100, wanted=5)
    shape, count = site.autoscaler.launchable(10_000)
    assert (len(site.states), count, shape.cpu, shape.hostname) == (5, 4, UNIT, "")
    assert shape.ends_at == 10_000 + HOUR - 60


def test_custom_resources_count_before_any_worker_has_joined():
    custom = (("licence", UNIT),)
    shape, count = Autoscaler(max_workers=5, idle_s=300, custom=custom).launchable(0)
    assert (shape.custom, count) == (custom, 1)


def test_slurm_is_asked_once_a_minute_while_jobs_pend_and_never_once_they_have_joined():
    site = Site(max_workers=0, becomes="PENDING", first=50)
    site.run(HOUR, wanted=0)
    assert 55 < site.polls < 75
    site.states, site.polls = dict.fromkeys(site.states, "JOINED"), 0
    site.run(HOUR, wanted=0)
    assert site.polls == 0
    site.states["7"] = "TIMEOUT"
    site.run(2, wanted=100)
    assert len(site.autoscaler.allocations) == 49 and len(site.states) == 50


def test_added_jobs_that_pend_unwanted_are_cancelled_but_not_the_first_ones():
    site = Site(max_workers=4, first=1)
    site.becomes = "PENDING"
    site._submit(added=False)
    site.run(10, wanted=4)
    site.run(290, wanted=0)
    assert site.jobs("PENDING") == ["2", "3", "4"]
    site.run(20, wanted=0)
    assert site.jobs("PENDING") == ["2"] and site.autoscaler.grows


@pytest.mark.parametrize("becomes", ["FAILED", "RUNNING"])
def test_workers_that_fail_or_hang_at_their_start_are_not_submitted_for_ever(becomes):
    site = Site(max_workers=8, first=1)
    site.becomes = becomes
    site.run(int((TRIES + 2) * START_TIMEOUT_S), wanted=8)
    assert len(site.states) == 8 + TRIES - 1 and not site.autoscaler.grows
    assert list(site.autoscaler.allocations) == ["1"] and site.autoscaler.launchable(0)[1] == 0


def test_a_worker_that_joins_makes_up_for_earlier_errors():
    site = Site(max_workers=4, becomes="FAILED")
    site.run(20, wanted=4)
    assert len(site.jobs("FAILED")) == TRIES - 1
    site.becomes = "JOINED"
    site.run(60, wanted=4)
    assert len(site.jobs("JOINED")) == 4


def test_a_rejection_delays_the_next_try_ever_longer():
    autoscaler, tries = Autoscaler(max_workers=1, idle_s=300), []
    for now in range(HOUR):
        if autoscaler.plan(1, now).submit:
            autoscaler.rejected(now)
            tries.append(now)
    assert tries[:4] == [0, 10, 30, 70] and tries[-1] - tries[-2] == 600


NODE = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1", "SLURM_CPUS_ON_NODE": "8"}


@pytest.mark.parametrize(
    ("env", "found"),
    [
        ({"SLURM_JOB_ID": "7", "SLURM_MEM_PER_NODE": "100"}, None),
        (NODE | {"SLURM_MEM_PER_NODE": "0"}, ("7", 8, None, 0, None)),
        (NODE | {"SLURM_MEM_PER_GPU": "100", "SLURM_JOB_GPUS": "2,3"}, ("7", 8, 200 * MIB, 2, None)),
        (NODE | {"SLURM_MEM_PER_CPU": "100", "SLURM_GTIDS": "2,3"}, ("7", 4, 400 * MIB, 0, None)),
        (NODE | {"SLURM_JOB_END_TIME": "1800000000"}, ("7", 8, None, 0, 1_800_000_000)),
    ],
)
def test_an_allocation_is_read_from_its_variables(env, found):
    assert allocation.find(env) == found


@pytest.mark.parametrize(
    ("shown", "left_s"),
    [("UNLIMITED", None), ("364-23:59:58", None), ("363-00:00:00", 363 * 24 * HOUR), ("5:00", 300)],
)
def test_a_year_left_counts_as_no_time_limit(shown, left_s, monkeypatch):
    monkeypatch.setattr(slurm, "_run", lambda _: f"{shown}\n")
    options, remarks = allocation.fit_options(WorkerOptions(), allocation.find(NODE), with_gpus=True)
    assert options.ends_at == (left_s and pytest.approx(time.time() + left_s, abs=60)) and not remarks


@pytest.mark.parametrize(
    "words", ["-J mine", "--job-name=x", "-o log", "-N 2", "--nodes=1-4", "-a0-3", "-W", "-c1 : -c2"]
)
def test_sbatch_arguments_that_would_lose_track_of_a_job_are_refused(words):
    with pytest.raises(ValueError, match="sbatch cannot be given"):
        slurm.check_arguments(words.split())


@pytest.mark.parametrize("words", ["-N 1 -p gpu", "-N1 --exclusive", "--nodes=1 --wait-all-nodes=1 --nodelist n1", ""])
def test_other_sbatch_arguments_pass(words):
    assert slurm.check_arguments(words.split()) is None


@pytest.mark.parametrize(
    ("arguments", "added"),
    [
        ("", "--gres=gpu:2"),
        ("--gres-flags=enforce-binding --gpu-bind closest", "--gres=gpu:2"),
        ("--gres=tmpfs:10G", "--gres=tmpfs:10G,gpu:2"),
        ("--gres=gpu:1 --gres gpumem:4,nic", "--gres=gpumem:4,nic,gpu:2"),
        ("--gres=none", "--gres=gpu:2"),
        *((named, "") for named in ("--gres nic,gpu:a100:1", "--gres=gpu", "-G1", "--tres-per-task=gres/gpu=1")),
    ],
)
def test_gpu_num_yields_only_to_arguments_that_name_gpus(arguments, added):
    assert slurm.with_gpus(arguments.split(), 2) == f"{arguments} {added}".split()
