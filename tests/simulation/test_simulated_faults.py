import pytest

from tests.simulation.network import Violation
from tests.simulation.planted import BUGS
from tests.simulation.world import FAULTS, World


@pytest.mark.parametrize("first", [0, 100, 200])
def test_nothing_is_granted_twice_and_everything_returns(first):
    faults, starts = set(), 0
    for seed in range(first, first + 100):
        try:
            world = World(seed).run()
        except Exception as error:
            raise AssertionError(f"to repeat: python -m tests.simulation --seeds 1 --first {seed}") from error
        faults.update(world.faults)
        starts += len(world.starts)
    assert faults == {fault.__name__ for fault in FAULTS}
    assert starts > 500


def test_a_seed_gives_the_same_run_each_time():
    first, again, other = ((world.clock.steps, world.starts) for world in (World(seed).run() for seed in (7, 7, 8)))
    assert first == again != other


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug):
    symptom, patch = BUGS[bug]
    kinds = [World.fill_disk] if bug == "unstored_grant_is_launched" else None  # too rare among all the others
    with patch:
        for seed in range(300):
            try:
                World(seed, kinds).run()
            except Violation as violation:
                if str(violation).startswith(symptom):
                    return
    pytest.fail(f"no seed showed {symptom!r}")
