import pytest

from remote.protocol.records import GpuShare
from remote.resources import GIB, UNIT
from remote.worker.gpu_sharing.preemption import GpuJob, GpuMemoryUsage, job_to_preempt


def gpu_job(job, gib, stated=True):
    return GpuJob(job, GpuShare("gpu", UNIT // 4 if stated else UNIT, gib * GIB, gib * GIB), stated)


STATED = [gpu_job("high", 8)], [gpu_job("low", 4)]
WHOLE_GPUS = [gpu_job("high", 10, stated=False)], [gpu_job("low", 5, stated=False)]


@pytest.mark.parametrize(
    ("jobs", "held", "used", "next_booking"),
    [
        (STATED, {"high": 8, "low": 4}, 12, None),
        (STATED, {"high": 1, "low": 5}, 6, 5.5),
        (STATED, {"high": 15, "low": 4}, 19, None),
        (STATED, {"high": 17, "low": 3.5}, 20, 4),
        (STATED, {}, 12, None),
        (STATED, {}, 13, 6),
        (WHOLE_GPUS, {"high": 2, "low": 10}, 12, None),
        (WHOLE_GPUS, {"high": 2, "low": 11}, 13, 12.1),
        (WHOLE_GPUS, {"high": 16.5, "low": 3}, 19.5, 5),
        (WHOLE_GPUS, {"low": 17}, 17, 18),
        (WHOLE_GPUS, {"low": 19}, 19, 19),
        (WHOLE_GPUS, {}, 18.5, None),
        (WHOLE_GPUS, {}, 19.5, 7.5),
        (([gpu_job("high", 1)], [gpu_job("low", 18)]), {}, 19.5, 19.5),
        (([], STATED[1]), {"low": 19}, 19, None),
    ],
)
def test_a_low_job_is_preempted_before_the_high_one_lacks_memory(jobs, held, used, next_booking):
    usage = GpuMemoryUsage(20 * GIB, int(used * GIB), 0, {job: int(gib * GIB) for job, gib in held.items()})
    verdict = job_to_preempt(usage, *jobs)
    assert (verdict and round(verdict[1].gpu_memory / GIB, 1)) == next_booking


def test_the_one_that_outgrew_its_booking_goes_and_not_the_latest():
    usage = GpuMemoryUsage(20 * GIB, 9 * GIB, 0, {"greedy": 5 * GIB, "modest": 4 * GIB})
    job, ending = job_to_preempt(usage, STATED[0], [gpu_job("greedy", 2), gpu_job("modest", 4)])
    assert (job, ending.text) == (
        "greedy",
        "was preempted for a high job, since it held 5 GiB of GPU memory and had booked 2 GiB",
    )


@pytest.mark.parametrize(("outside", "is_preempted"), [(8, False), (9, True)])
def test_a_low_job_is_preempted_when_an_outsider_has_taken_what_the_high_one_booked(outside, is_preempted):
    usage = GpuMemoryUsage(20 * GIB, (outside + 5) * GIB, outside * GIB, {"high": GIB, "low": 4 * GIB})
    assert bool(job_to_preempt(usage, *STATED)) == is_preempted
