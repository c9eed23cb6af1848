import pytest

from tests.simulation.lending import LendingWorld
from tests.simulation.network import Violation
from tests.simulation.planted import LENDING_BUGS


def test_nested_programs_end_and_never_use_more_cpus_than_there_are():
    borrowers = deadlocks = 0
    for seed in range(25):
        try:
            world = LendingWorld(seed).run()
        except Exception as error:
            raise AssertionError(f"to repeat: python -m tests.simulation --lending --seeds 1 --first {seed}") from error
        borrowers, deadlocks = borrowers + len(world.borrowers), deadlocks + world.deadlocks
    assert borrowers > 50 and deadlocks > 5


@pytest.mark.long
@pytest.mark.parametrize("bug", LENDING_BUGS)
def test_a_planted_bug_of_lending_is_caught(bug):
    symptom, patch = LENDING_BUGS[bug]
    with patch:
        for seed in range(100):
            try:
                LendingWorld(seed).run()
            except Violation as violation:
                if str(violation).startswith(symptom):
                    return
    pytest.fail(f"no seed showed {symptom!r}")
