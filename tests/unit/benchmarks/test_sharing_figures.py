"""The arithmetic of the GPU benchmark, which must be right the first time that it meets a GPU."""

import itertools
import math

import pytest

from benchmarks.sharing import figures


def steps(*spans):
    """Back to back, from pairs of a count and the seconds that each takes."""
    ends = [0.0]
    for count, seconds in spans:
        ends += [ends[-1] + seconds * (number + 1) for number in range(count)]
    return list(itertools.pairwise(ends))


def test_pace_counts_cut_steps_by_their_part_and_leaves_out_the_time_between_requests():
    assert figures.pace(steps((1, 4), (4, 0.5)), 2, 5) == pytest.approx(2.5 / 3)
    assert figures.pace([(0, 0.1), (5, 5.3)]) == pytest.approx(5)


@pytest.mark.parametrize(
    ("points", "best"),
    [([(0.9, 0.1), (0.5, 0.5)], 0.05), ([(1, 0.2), (0.96, 0.5), (0.92, 0.9)], 0.6), ([(1, 0.5), (0.99, 0.8)], 0.8)],
)
def test_the_best_fixed_duty_is_where_the_high_job_falls_to_the_promise(points, best):
    assert figures.best_fixed(points) == pytest.approx(best)


def test_settling_waits_for_both_jobs():
    steady, late, slowed = steps((300, 0.1)), steps((1, 7), (230, 0.1)), steps((25, 0.2), (250, 0.1))
    assert figures.settling_s(steady, 10, steady, 0, 30) == 0
    assert figures.settling_s(steady, 10, late, 0, 30) == 5
    assert figures.settling_s(slowed, 9.9, steady, 0, 30) == 4
    assert figures.settling_s(steady, 11, steady, 0, 30) == math.inf
