"""Needs an NVIDIA GPU and a CUDA build of torch.

tests/integration/calls/test_torch_training.py is the same on the CPU.
"""

import pytest

import remote
from tests.support import torch_actor
from tests.support.torch_actor import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU that torch can use")


@pytest.fixture(scope="module")
def learner():
    with remote.connect(cpu_num=1, gpu_num=1):
        yield torch_actor.new_learner("cuda", n_gpu=1)


def test_a_model_trains_on_the_granted_gpu(learner):
    assert learner.where() == ("cuda", 1)
    torch_actor.check_training(learner)


def test_cuda_tensors_arrive_on_the_cpu(learner):
    torch_actor.check_tensors_arrive_on_the_cpu(learner, "cuda")


def test_a_cpu_actor_sees_no_gpu(learner):
    assert torch_actor.new_learner("cpu").where() == ("cpu", 0)
