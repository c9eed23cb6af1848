"""A broadcast to several workers, which pass it on to each other while it arrives."""

import os
import signal
import threading

import numpy as np
import pytest

import remote
from remote.client.handle import lease_of
from remote.client.values.owner import ValueOwner
from remote.client.values.reading import ValueReader
from tests.support.machine import Machine
from tests.support.probe import LazyProbe, hold
from tests.support.waiting import until

WEIGHTS = np.random.default_rng(0).integers(0, 1 << 60, 1_300_001)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("spreading"), {"XPARL_TRANSPORT": "tcp"})
    try:
        address = machine.start("--cpu_num", 2)
        for _ in range(2):
            machine.xparl("connect", "--address", address, "--cpu_num", 2)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XPARL_TRANSPORT", "tcp")
            with remote.connect(address, token=machine.token()):
                yield
    finally:
        machine.close()


@pytest.fixture
def probes(cluster):
    """One actor on each worker."""
    made = [LazyProbe.options(n_cpu=2)() for _ in range(3)]
    remote.gather(probe.pid() for probe in made)
    assert len({lease_of(probe).driver.route.worker.id for probe in made}) == 3
    yield made
    for probe in made:
        probe.destroy(force=True)


def spy(monkeypatch, cls, name, before=bool):
    """Returns the list of the method's results."""
    method, results = getattr(cls, name), []

    def noting(*arguments):
        before(results)
        results.append(method(*arguments))
        return results[-1]

    monkeypatch.setattr(cls, name, noting)
    return results


def test_the_sender_sends_one_copy_and_earlier_arrays_outlast_later_broadcasts(probes, monkeypatch):
    sent = spy(monkeypatch, ValueReader, "bytes_of")
    for number in range(6):  # The memory of the arrays that are dropped is used again.
        futures = remote.broadcast(probes, *(("note",) if number % 3 == 0 else ("run", np.copy)), WEIGHTS + number)
        assert all(np.array_equal(result, WEIGHTS + number) for result in remote.gather(futures))
    assert sum(map(len, sent)) // WEIGHTS.nbytes == 6
    assert all(np.array_equal(probe.seen, [WEIGHTS, WEIGHTS + 3]) for probe in probes)


def test_the_others_get_the_rest_when_the_first_of_the_chain_dies(probes, monkeypatch, tmp_path):
    first, *others = probes
    pid, gate, may_go_on = first.pid().get(), tmp_path / "gate", threading.Event()
    sent = spy(monkeypatch, ValueReader, "bytes_of", lambda so_far: so_far and may_go_on.wait(30))
    sources = spy(monkeypatch, ValueOwner, "begin_fetch")
    for probe in others:
        probe.run(hold, gate)
    lost, *futures = remote.broadcast(probes, "echo", WEIGHTS)
    until(lambda: sent, "the first chunk")
    gate.touch()
    until(lambda: len(sources) == 3, "the chain")
    os.kill(pid, signal.SIGKILL)
    may_go_on.set()
    assert all(np.array_equal(result, WEIGHTS) for result in remote.gather(futures))
    assert sources[0] is None and sources[1] != sources[2]
    with pytest.raises(remote.exceptions.ActorDiedError):
        lost.get()
