"""What tests/gpu/ does on a real card, on the CPU."""

import pytest

from tests.support import torch_actor


@pytest.fixture(scope="module")
def learner(embedded):
    return torch_actor.new_learner("cpu")


def test_a_model_trains_in_an_actor(learner):
    assert learner.where() == ("cpu", 0)
    torch_actor.check_training(learner)


def test_tensors_of_every_kind_travel_both_ways(learner):
    torch_actor.check_tensors_arrive_on_the_cpu(learner, "cpu")
