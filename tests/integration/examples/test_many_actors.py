"""The examples of docs/many-actors.md, run as a user would run them."""

import re
import shutil
from importlib.util import find_spec

import pytest

from tests.support.hosts import Network
from tests.support.machine import CHECKOUT

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")


def run_example(machine, name, *args):
    return machine.python(shutil.copy(CHECKOUT / "examples" / name, machine.project), *args, timeout=240).stdout


@needs_torch
@pytest.mark.timeout(300)
def test_the_actor_learner_loop_learns(machine):
    output = run_example(machine, "actor_learner.py", "--samplers", 2, "--target", 150)
    returns = [float(number) for number in re.findall(r"mean return +([\d.]+)", output)]
    assert returns[0] < 50 and returns[-1] >= 150


@needs_torch
@pytest.mark.timeout(300)
def test_torch_distributed_trains_one_model_across_two_hosts(tmp_path):
    with Network(tmp_path) as network:
        head, node = map(network.host, ("head", "node"))
        head.start("--cpu_num", 2)
        node.join(head, "--cpu_num", 1)
        output = run_example(head, "data_parallel.py", "--per_worker", 1)
    assert "Ranks run on head, node" in output and "models are equal" in output
    assert float(re.search(r"Accuracy (\d\.\d+)", output)[1]) > 0.98


def test_the_grid_search_finds_the_best_parameters(machine):
    output = run_example(machine, "grid_search.py")
    assert "{'C': 10, 'gamma': 0.001}: 0.976" in output
