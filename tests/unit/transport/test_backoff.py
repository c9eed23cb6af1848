import random

import pytest

from remote.transport.backoff import Backoff


def delays(backoff, count):
    return [backoff.next_delay_s() for _ in range(count)]


@pytest.mark.parametrize(
    ("longest_s", "limits_s"), [(1.6, [0.1 * n for n in range(1, 17)] + [1.6, 1.6]), (0.02, [0.02, 0.02])]
)
def test_delays_grow_up_to_the_longest_and_start_again_after_a_reset(longest_s, limits_s):
    backoff = Backoff(longest_s, random.Random(1))
    for _ in range(100):
        for limit_s in limits_s:
            assert limit_s / 2 <= backoff.next_delay_s() <= limit_s
        backoff.reset()


def test_a_seed_repeats_its_delays_and_other_seeds_spread_out():
    first, same, other = (delays(Backoff(1.0, random.Random(seed)), 8) for seed in (1, 1, 2))
    assert first == same and not set(first) & set(other)


def test_the_random_numbers_of_the_users_program_are_untouched():
    state = random.getstate()
    delays(Backoff(), 3)
    assert random.getstate() == state
