"""Needs an NVIDIA GPU and a CUDA build of torch. How fast each job goes is for `python -m benchmarks.sharing`."""

import time

import pytest

import remote
from remote.exceptions import ActorDiedError
from tests.support.competitors import is_stopped
from tests.support.torch_actor import torch
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU that torch can use")


@remote.remote_class(n_gpu=1, wait=False)
class Holder:
    def hold(self, gib):
        self.held = torch.ones(gib << 30, dtype=torch.uint8, device="cuda")
        return int(self.held[-1])

    def hold_most(self):
        return self.hold(torch.cuda.mem_get_info()[1] * 7 // 10 >> 30)


@pytest.fixture(autouse=True)
def _cluster():
    with remote.connect(cpu_num=1, gpu_num=1):
        yield


def test_a_low_job_that_is_stopped_and_continued_goes_on_training():
    from benchmarks.sharing import jobs

    low, high = (
        remote.remote_class(n_gpu=1, priority=priority)(jobs.Job)(jobs.transformer, None)
        for priority in ("low", "high")
    )
    pid, end = low.pid, time.monotonic() + 15
    calls = [remote.call(job.train, end) for job in (low, high)]
    for stopped in (True, False, True):
        until(lambda: is_stopped(pid) == stopped, "the low job's turn to change")  # noqa: B023
    assert all(remote.gather(calls))


def test_a_low_job_that_outgrows_its_booking_is_preempted():
    high = Holder.options(priority="high", gpu_memory="2GiB")()
    low = Holder.options(priority="low", gpu_memory="1GiB")()
    assert high.hold(1).get() == 1
    with pytest.raises(ActorDiedError, match="was preempted for a high job"):
        until(lambda: not low.hold(4).get(), "the low job to be ended")
    assert high.hold(1).get() == 1


def test_a_normal_job_finds_the_memory_of_the_low_job_free():
    low = Holder.options(priority="low")()
    assert low.hold_most().get() == 1
    assert Holder().hold_most().get() == 1
