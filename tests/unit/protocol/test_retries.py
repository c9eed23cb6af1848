import pytest

from remote.protocol.retries import Policy, for_command, for_item


@pytest.mark.parametrize(
    ("policy", "cause", "history", "decision"),
    [
        # Actors and the rounds of iterate pay for every interruption.
        (Policy(0), "crashed", {}, "stop"),
        (Policy(0), "preempted", {}, "stop"),
        (Policy(0), "lost", {}, "stop"),
        (Policy(2), "crashed", {"retries_used": 1}, "retry"),
        (Policy(2), "crashed", {"retries_used": 2}, "stop"),
        (Policy(2), "preempted", {}, "retry"),
        (Policy(2), "lost", {}, "retry"),
        # A command never pays for preemption, nor for the first losses if its folder is private.
        (for_command(0, private_folder=True), "crashed", {}, "stop"),
        (for_command(1, private_folder=True), "crashed", {}, "retry"),
        (for_command(0, private_folder=False), "preempted", {}, "free_retry"),
        (for_command(0, private_folder=True), "lost", {"losses": 2}, "free_retry"),
        (for_command(0, private_folder=True), "lost", {"losses": 3}, "stop"),
        (for_command(1, private_folder=True), "lost", {"losses": 3}, "retry"),
        (for_command(0, private_folder=False), "lost", {}, "stop"),
        (for_command(1, private_folder=False), "lost", {}, "retry"),
        # An item pays only for a death that may be its own doing, but never runs twice without retries.
        (for_item(0), "crashed", {"in_batch": True}, "stop"),
        (for_item(0), "preempted", {}, "stop"),
        (for_item(1), "crashed", {}, "retry"),
        (for_item(1), "crashed", {"retries_used": 1}, "stop"),
        (for_item(1), "crashed", {"in_batch": True}, "free_retry"),
        (for_item(1), "preempted", {"retries_used": 1}, "free_retry"),
    ],
)
def test_what_follows_an_interruption(policy, cause, history, decision):
    assert policy.decide(cause, **{"retries_used": 0} | history) == decision


@pytest.mark.parametrize("cause", ["finished", "cancelled", "no_room", "not_started"])
@pytest.mark.parametrize("policy", [Policy(9), for_command(9, private_folder=True), for_item(9)])
def test_nothing_runs_again_after_any_other_end(policy, cause):
    assert policy.decide(cause, 0, in_batch=True) == "stop"
