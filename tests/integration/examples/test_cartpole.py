import re

import pytest

from tests.support.cartpole import progress, run_example
from tests.support.hosts import Network


def final_score(result):
    return float(re.search(r"Mean return ([\d.]+) on 100 fresh episodes", result.stdout)[1])


def test_it_learns_on_the_embedded_cluster_and_draws_the_curve(machine):
    result = run_example(machine)
    assert "embedded cluster" in result.stderr
    assert float(progress(result)[0].split()[4]) < 100 and final_score(result) >= 475
    assert (machine.project / "cartpole.png").read_bytes().startswith(b"\x89PNG")


def test_it_fails_if_it_misses_the_target_and_the_cluster_size_changes_nothing(machine):
    embedded = run_example(machine, "--generations", 2, check=False)
    assert embedded.returncode == 1 and "misses the target" in embedded.stderr and final_score(embedded) < 475
    machine.start("--cpu_num", 1)
    small = run_example(machine, "--generations", 2, check=False)
    assert machine.address in small.stderr
    assert (progress(small), final_score(small)) == (progress(embedded), final_score(embedded))


@pytest.mark.timeout(300)
def test_it_runs_unchanged_on_hosts_that_share_no_files(tmp_path):
    with Network(tmp_path) as network:
        head, node, laptop = map(network.host, ("head", "node", "laptop"))
        head.start("--cpu_num", 1)
        node.join(head, "--cpu_num", 1)
        laptop.login(head)
        assert final_score(run_example(laptop)) >= 475
        assert sorted(job["hostname"] for job in head.status()["jobs"]) == ["head", "head", "node", "node"]
