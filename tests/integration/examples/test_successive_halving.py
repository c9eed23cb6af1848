"""The hyperparameter search, as a user runs it."""

import re
import shutil

from tests.support.machine import CHECKOUT


def test_the_search_drops_the_worse_half_until_a_good_network_is_left(machine):
    output = machine.python(shutil.copy(CHECKOUT / "examples/successive_halving.py", machine.project)).stdout
    rounds = re.findall(r"(\d+) trials, +\d+ more steps: accuracy ([\d.]+) to ([\d.]+)", output)
    assert [int(trials) for trials, _, _ in rounds] == [32, 16, 8, 4, 2]
    assert float(rounds[0][1]) < 0.5 and float(rounds[0][2]) < float(rounds[-1][1])
    assert float(re.search(r"accuracy ([\d.]+) on new points", output)[1]) > 0.95
    assert machine.processes() == []
