"""The controller on simulated jobs. Time is simulated too, so the figures are exact for each seed."""

import pytest

from remote.job_protocol.steps import Progress
from remote.worker.gpu_sharing.pacer import Pacer
from tests.support.simulated_gpu import Job, best_fixed_duty, simulate

FILLS_THE_GPU = Job(gpu_s=0.05)
UNHARMED = Job(gpu_s=0.05, slowdown=1)
SERVES_REQUESTS = Job(gpu_s=0.02, idle_s=0.05)


@pytest.mark.parametrize(
    ("job", "queued_s"),
    [
        pytest.param(FILLS_THE_GPU, 0, id="fills the GPU"),
        pytest.param(FILLS_THE_GPU, 0.06, id="the low job has kernels queued"),
        pytest.param(Job(gpu_s=0.01), 0.01, id="short steps"),
        pytest.param(Job(gpu_s=0.05, drift=0.05), 0.02, id="drifts"),
        pytest.param(Job(gpu_s=0.02, slowdown=8), 0.02, id="is hit hard"),
        pytest.param(Job(gpu_s=0.03, host_s=0.03), 0.02, id="waits on data half the time"),
        pytest.param(Job(gpu_s=0.01, host_s=0.06), 0.02, id="mostly waits on data"),
        pytest.param(UNHARMED, 0, id="is not slowed"),
        pytest.param(Job(gpu_s=0.05, slowdown=1, pause=(200, 1.0)), 0, id="pauses between epochs"),
        pytest.param(Job(gpu_s=0.02, idle_s=0.02, slowdown=1), 0, id="an actor that is not slowed"),
    ],
)
def test_the_high_job_keeps_its_speed_and_the_low_one_gets_most_of_what_any_fixed_duty_gives(job, queued_s):
    best = best_fixed_duty(job, queued_s)
    for seed in range(2):
        outcome = simulate([(60, job)], seed, queued_s)
        assert outcome.high() >= 0.95
        assert outcome.low(10) >= 0.8 * best


@pytest.mark.parametrize("job", [FILLS_THE_GPU, Job(gpu_s=0.01, host_s=0.06), UNHARMED, SERVES_REQUESTS])
def test_it_has_settled_within_ten_seconds(job):
    outcome = simulate([(60, job)])
    assert outcome.high(0, 20) >= 0.95
    assert outcome.low(10, 20) >= 0.8 * outcome.low(20)


@pytest.mark.parametrize(
    "job",
    [
        Job(gpu_s=2),
        Job(gpu_s=0.05, noise=0.3),
        Job(gpu_s=0.03, host_s=0.06, jolt=0.3),
        Job(gpu_s=0.05, pause=(200, 1.0)),
    ],
)
def test_very_long_or_uneven_steps_cost_precision_but_not_protection(job):
    outcome = simulate([(200, job)], queued_s=0.02)
    assert outcome.high() >= 0.95
    assert outcome.low() >= 0.03


@pytest.mark.parametrize("costly", [FILLS_THE_GPU, Job(gpu_s=0.2), Job(gpu_s=0.02)], ids=["same", "slower", "faster"])
def test_it_backs_off_when_a_phase_makes_sharing_costly_and_comes_back_after(costly):
    outcome = simulate([(25, UNHARMED), (30, costly), (40, UNHARMED)])
    assert outcome.low(15, 25) > 0.85
    assert outcome.high(29, 55) >= 0.95
    assert outcome.high() >= 0.95
    assert outcome.low(70) > 0.85


def test_an_actors_idle_spans_go_to_the_low_job():
    outcome = simulate([(60, SERVES_REQUESTS)])
    idle = 1 - sum(busy for _, busy, _ in outcome.ticks) / len(outcome.ticks)
    assert outcome.high() >= 0.99
    assert outcome.low() >= 0.9 * idle


def test_idle_spans_are_withheld_if_the_kernels_queued_in_them_slow_the_calls():
    assert simulate([(90, SERVES_REQUESTS)], queued_s=0.02).high() >= 0.95


@pytest.mark.parametrize("unit", [2**-10, 1, 512])
def test_the_unit_in_which_progress_is_reported_makes_no_difference(unit):
    """A step takes 0.6 s, or twice that while the low job runs."""
    pacer, done, stepped_at, may_run, ran = None, 0.0, 0.0, False, 0
    for tick in range(10_000):
        now, before = tick / 50, int(done)
        done += 1 / (60 if may_run else 30)
        stepped_at = now if int(done) > before else stepped_at
        progress = Progress((1, False), now, now, int(done) * unit, stepped_at, None, unit)
        pacer = pacer or Pacer(progress)
        may_run = pacer.decide(progress).may_run
        ran += may_run
    assert done * 0.6 / now >= 0.95 and ran / 10_000 >= 0.07


def test_with_no_signal_the_low_job_is_held_back_and_the_reason_is_given():
    moments = [Progress((0, False), now / 10, now / 10, 0, 0, None) for now in range(1000, 1100)]
    pacer = Pacer(moments[0])
    assert not any(pacer.decide(moment).may_run for moment in moments)
    assert pacer.describe(0).state == "no_signal" and "report_progress" in pacer.describe(0).note


def test_an_actor_that_is_never_called_leaves_the_gpu_to_the_low_job():
    idle = Progress((0, True), 100, 0.5, 1, 0.5, idle_s=2)
    pacer = Pacer(idle)
    assert pacer.decide(idle).may_run and pacer.describe(1).state == "idle"
    assert not pacer.decide(idle._replace(now=100.1, idle_s=None)).may_run
