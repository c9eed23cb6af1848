"""What tests/gpu/ does on a real GPU, on the CPU."""

import pytest


@pytest.fixture(scope="module")
def torch_actor():
    """Not imported with this file, since every process of a parallel run imports every test file."""
    from tests.support import torch_actor

    return torch_actor


@pytest.fixture(scope="module")
def learner(embedded, torch_actor):
    return torch_actor.new_learner("cpu")


def test_a_model_trains_in_an_actor(learner, torch_actor):
    assert learner.where() == ("cpu", 0)
    torch_actor.check_training(learner)


def test_tensors_of_every_kind_travel_both_ways(learner, torch_actor):
    torch_actor.check_tensors_arrive_on_the_cpu(learner, "cpu")
