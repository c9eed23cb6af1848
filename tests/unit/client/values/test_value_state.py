import pytest

from remote.client.values.state import ClaimCopy, Recompute, ReleaseCopy, ValueState
from remote.protocol.records import WorkerSpec

LEFT, RIGHT = (WorkerSpec(name, f"{name}-host", 0, 0, 1, ()) for name in ("left", "right"))


def state_with_value(may_recompute=False):
    state = ValueState()
    state.add("key", "the value")
    assert state.computed("key", "first", 1, LEFT, may_recompute)
    assert state.take() == [ClaimCopy(LEFT, "first")]
    return state, state.values["key"]


def test_freeing_releases_every_copy_even_one_that_is_reported_later():
    state, _ = state_with_value()
    state.free("key")
    state.copied("key", "first", RIGHT)
    assert not state.computed("key", "second", 1, RIGHT, False)
    assert state.take() == [ReleaseCopy(LEFT, "first"), ReleaseCopy(RIGHT, "first"), ReleaseCopy(RIGHT, "second")]
    assert not (state.values or state.on_worker)


def test_a_value_is_lost_only_with_its_last_copy_and_lost_copies_are_released():
    state, value = state_with_value()
    state.copied("key", "first", RIGHT)
    state.take()
    state.lose("left")
    state.lose("right", ["another"])
    assert not value.error
    state.lose("right", ["first", "first"])
    assert value.error.startswith("the value was lost with worker right on right-host")
    assert state.take() == [ReleaseCopy(LEFT, "first"), ReleaseCopy(RIGHT, "first")]


def test_a_copy_that_is_reported_after_the_loss_saves_the_value():
    state, value = state_with_value()
    state.lose("left")
    state.copied("key", "first", RIGHT)
    assert not value.error and list(value.holders) == ["right"]


@pytest.mark.parametrize("is_read", [False, True])
def test_only_an_unread_value_is_computed_again(is_read):
    state, value = state_with_value(may_recompute=True)
    assert not is_read or state.read("key", "first")
    state.lose("left")
    assert (Recompute("key") in state.take(), bool(value.error)) == (not is_read, is_read)


def test_nobody_may_use_a_computation_that_has_been_given_up():
    state, value = state_with_value(may_recompute=True)
    state.lose("left")
    assert not (state.read("key", "first") or state.copied_here("key", "first"))
    state.computed("key", "second", 1, RIGHT, False)
    state.take()
    state.copied("key", "first", LEFT)
    assert state.take() == [ReleaseCopy(LEFT, "first")] and list(value.holders) == ["right"]
    assert state.read("key", "second") and not state.read("key", "first")


def test_a_failed_recomputation_names_the_worker_and_the_cause():
    state, value = state_with_value(may_recompute=True)
    state.lose("left")
    state.not_computed("key", "KeyError")
    assert "worker left" in value.error and value.error.endswith("KeyError")


def test_a_copy_is_vacated_only_for_one_that_stays():
    state, value = state_with_value()
    state.leaving |= {"left", "right"}
    state.copied("key", "first", RIGHT)
    assert not (state.vacate("key", "left") or state.vacate("key", "right"))
    state.copied_here("key", "first")
    assert state.vacate("key", "left") and state.vacate("key", "right")
    assert not (value.holders or value.error or state.on_worker)
