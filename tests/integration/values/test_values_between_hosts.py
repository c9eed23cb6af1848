"""Values on machines that share nothing but a network, where the bytes that each machine moves can be counted."""

from pathlib import Path

import pytest

from remote.protocol import messages as m
from tests.support.hosts import Network
from tests.support.waiting import until

MIB = 1 << 20
_PROGRAM = """
import sys
from pathlib import Path
import numpy as np, remote

def on(host, function, **options):
    return remote.remote_function(n_cpu=0.5, resources={host: 0.5}, **options)(function)

def make():
    return np.ones(1 << 20)

def total(array):
    return int(array.sum()) >> 20

def write():
    Path("file").write_text("text")
    return Path("file").absolute()

remote.connect()
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except Exception as error:
        print(repr(error).replace("\\n", " "), flush=True)
"""
"""Each array has 8 MiB, and a total of 1."""


class Program:
    """Evaluates one line at a time on a host that has no worker."""

    def __init__(self, host):
        self._process = host.spawn(host.write("main.py", _PROGRAM))

    def __call__(self, line):
        print(line, file=self._process.stdin, flush=True)
        return self._process.stdout.readline().strip()


class Traffic:
    """The whole arrays that hosts have received and sent since it was made."""

    def __init__(self, *hosts):
        self._before = {host: self._bytes(host) for host in hosts}

    def __getitem__(self, host):
        return tuple((now - then) // (8 * MIB) for now, then in zip(self._bytes(host), self._before[host], strict=True))

    def _bytes(self, host):
        fields = Path(f"/proc/{host._init.pid}/net/dev").read_text().partition("eth0:")[2].split()
        return int(fields[0]), int(fields[8])


@pytest.fixture
def cluster(tmp_path):
    with Network(tmp_path) as network:
        head, left, right, laptop = hosts = [network.host(name) for name in ("head", "left", "right", "laptop")]
        head.start("--cpu_num", 0, "--worker_timeout", "3s")
        for host in (left, right):
            host.join(head, "--cpu_num", 2, "--resources", f"{host.name}=2")
        laptop.login(head)
        yield network, *hosts


def values_on(head, host):
    return [worker["values"]["count"] for worker in head.status()["workers"] if worker["hostname"] == host.name]


@pytest.mark.parametrize("is_relayed", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_value_reaches_each_worker_once_and_results_bypass_the_program(cluster, is_relayed):
    network, head, left, right, laptop = cluster
    for host in (left, right) if is_relayed else ():
        network.cut(laptop, host)
    run, traffic = Program(laptop), Traffic(left, right, laptop)
    assert run("bool(data := remote.put(make()))") == "True"
    for host in ("left", "right"):
        assert run(f"sum(remote.gather([on({host!r}, total)(data) for _ in range(20)]))") == "20"
    assert (traffic[laptop], traffic[left], traffic[right]) == ((0, 1), (1, 1), (1, 0))

    traffic = Traffic(left, right, laptop)
    assert run("on('right', total)(made := on('left', make)()).get()") == "1"
    assert (traffic[laptop], traffic[left], traffic[right]) == ((0, 0), (0, 1), (1, 0))
    assert run("total(made.get())") == "1" and traffic[laptop] == (1, 0)

    assert run("on('right', Path.read_text)(on('left', write)()).get()") == "text"
    run("(data := None), (made := None)")
    until(lambda: values_on(head, left) == values_on(head, right) == [0])


@pytest.mark.long
def test_a_value_passes_through_the_program_between_workers_that_cannot_reach_each_other(cluster):
    network, _, left, right, laptop = cluster
    network.cut(left, right)
    run, traffic = Program(laptop), Traffic(laptop)
    assert run("[on('right', total)(on('left', make)()).get() for _ in range(2)]") == "[1, 1]"
    assert traffic[laptop] == (2, 2)


@pytest.mark.long
@pytest.mark.parametrize("fault", ["cut", "freeze"])
def test_a_worker_that_was_given_up_on_loses_its_values_and_frees_them_when_it_returns(cluster, fault):
    network, head, left, _, laptop = cluster
    run, (worker,) = Program(laptop), left.daemons("worker")
    assert run("len(remote.wait([made := on('left', make)()])[0])") == "1"
    until(lambda: values_on(head, left) == [1])
    network.cut(left) if fault == "cut" else worker.suspend()
    assert "a result of make was lost with worker" in run("on('right', total)(made).get()")
    assert "ValueLostError" in run("made.get()")
    network.heal() if fault == "cut" else worker.resume()
    until(lambda: values_on(head, left) == [0])


@pytest.mark.long
def test_a_draining_worker_hands_its_values_to_another_machine(cluster):
    _, head, left, right, laptop = cluster
    run = Program(laptop)
    assert run("len(remote.wait([made := on('left', make)()])[0])") == "1"
    head.ask(m.Drain("left", True), m.Workers)
    until(lambda: values_on(head, left) + values_on(head, right) == [0, 1])
    assert run("on('right', total)(made).get()") == "1"
