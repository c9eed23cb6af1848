import pytest

from remote.client.cluster.phases import TRANSITIONS
from tests.simulation.network import Violation
from tests.simulation.planted import BUGS
from tests.simulation.world import FAULTS, World

_ONLY_FAULTS = {
    "unstored_grant_is_launched": [World.fill_disk],
    "client_does_not_wait_for_last_replies": [],
    "client_sends_a_call_again": [World.reset_connection],
}
"""For the bugs that show too rarely among all the kinds of fault."""


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.long) for first in (100, 200))])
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


def test_without_faults_a_call_fails_only_if_its_actor_ends_before_running_it():
    calls = [call for seed in range(40) for call in World(seed, kinds=[]).run().calls]
    assert sum(bool(call.ran_on) for call in calls) > 500


def test_clients_get_and_replace_named_actors():
    found = replaced = 0
    for seed in range(1000):
        world = World(seed, [World.reset_connection, World.repeat_messages]).run()
        found += sum(bool(wish.drivers and wish.drivers[0].creation.existing) for wish in world.jobs.values())
        replaced += sum("was replaced" in job.ending.text for job in world.master.cluster.jobs.ended.values())
        if min(found, replaced) >= 3:
            return
    pytest.fail(f"only {found} actors were found, and {replaced} replaced")


@pytest.mark.long
def test_clients_make_every_transition_in_their_table():
    missing = {(before, after) for before in TRANSITIONS for after in TRANSITIONS[before]}
    for seed in range(1000):
        missing -= World(seed, [World.partition, World.reset_connection, World.crash_worker]).run().transitions
        if not missing:
            return
    pytest.fail(f"no seed made these transitions: {missing}")


def test_a_seed_gives_the_same_run_each_time():
    first, again, other = ((world.clock.steps, world.starts) for world in (World(seed).run() for seed in (7, 7, 8)))
    assert first == again != other


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug):
    symptom, patch = BUGS[bug]
    with patch:
        for seed in range(300):
            try:
                World(seed, _ONLY_FAULTS.get(bug)).run()
            except Violation as violation:
                if str(violation).startswith(symptom):
                    return
    pytest.fail(f"no seed showed {symptom!r}")
