from collections import Counter

import pytest

from tests.simulation.network import Violation
from tests.simulation.values import ValueWorld
from tests.simulation.values_planted import VALUE_BUGS

_ONLY_FAULTS = {
    "a_read_value_is_computed_again": [ValueWorld.crash_worker],
    "worker_leaves_with_its_values": [ValueWorld.dismiss_worker],
    "emptied_worker_takes_values_as_it_leaves": [ValueWorld.dismiss_worker],
    "unclaimed_value_is_kept": [],
    "ready_call_overtakes": [],
    "returning_worker_keeps_lost_values": [ValueWorld.partition],
    "call_is_not_told_of_a_recomputation": [ValueWorld.crash_worker],
}
"""For the bugs that show too rarely among all the kinds of fault."""


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 400), marks=pytest.mark.long)])
def test_readers_agree_and_values_last_just_as_long_as_they_are_needed(seeds):
    counts = Counter()
    for seed in seeds:
        try:
            counts += ValueWorld(seed).run().counts
        except Exception as error:
            raise AssertionError(f"to repeat: python -m tests.simulation --values --seeds 1 --first {seed}") from error
    assert all(counts[event] > 10 for event in ("reads", "held calls", "moves", "recomputations", "losses")), counts


def test_a_seed_gives_the_same_run_with_values_each_time():
    first, again, other = ((run.clock.steps, run.counts) for run in (ValueWorld(seed).run() for seed in (7, 7, 8)))
    assert first == again != other


@pytest.mark.parametrize("bug", VALUE_BUGS)
def test_a_bug_that_is_planted_in_values_is_caught(bug):
    symptom, patch = VALUE_BUGS[bug]
    with patch:
        for seed in range(100):
            try:
                ValueWorld(seed, _ONLY_FAULTS.get(bug)).run()
            except Violation as violation:
                if str(violation).startswith(symptom):
                    return
    pytest.fail(f"no seed showed {symptom!r}")
