"""Arrays, tensors and tables between processes, through shared memory and over TCP."""

import os
import random

import numpy
import pyarrow
import pytest

import remote
from remote.calls.stream import Stream
from tests.support.probe import LazyProbe, Probe, hold


@pytest.fixture(scope="module", params=["shared memory", "tcp"])
def transport(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "tcp":
            patch.setenv("XPARL_TRANSPORT", "tcp")
        with remote.connect(cpu_num=1, gpu_num=0):
            yield request.param


@pytest.fixture(scope="module", params=[True, False], ids=["waiting", "futures"])
def run(request, transport):
    """Calls a function in one actor, and gives the result."""
    probe = Probe.options(wait=request.param)()
    return probe.run if request.param else lambda *args: probe.run(*args).get()


def test_the_transport_is_the_one_asked_for(transport):
    def uses_tcp():
        import psutil

        return any(connection.status == "ESTABLISHED" for connection in psutil.Process().net_connections())

    assert Probe().run(uses_tcp) == (transport == "tcp")


@pytest.mark.parametrize("size", [3, 20_000, 3_000_001])
def test_arrays_arrive_writable_aligned_and_private_both_ways(run, size):
    def keep(array):
        import builtins

        assert array.flags.aligned
        array += 1
        array.flags.writeable = False
        builtins.kept = array
        return array

    sent = numpy.arange(size, dtype=float)
    sent.flags.writeable = False
    first = run(keep, sent)
    first += 1
    second = run(lambda: __import__("builtins").kept)
    run(keep, numpy.zeros(size))
    assert first.flags.aligned
    assert (sent == numpy.arange(size)).all() and (first == sent + 2).all() and (second == sent + 1).all()


def test_an_array_changed_right_after_the_call_arrives_as_it_was(transport, tmp_path):
    probe, array = LazyProbe(), numpy.zeros(2_000_000)
    futures = []
    for n in range(9):
        if n == 3:
            remote.wait(futures, n=3)
        if n == 6:
            probe.run(hold, tmp_path / "gate")
        array[:] = n
        futures.append(probe.run(lambda got: (got.min(), got.max()), array))
    array[:] = -1
    (tmp_path / "gate").touch()
    assert remote.gather(futures) == [(n, n) for n in range(9)]


def test_a_result_that_the_actor_then_changes_arrives_as_it_was(transport):
    @remote.remote_class(wait=False, n_cpu=0)
    class Weights:
        def __init__(self, array):
            self.array = array

        def step(self):
            self.array += 1
            return self.array

    start = numpy.zeros(2_000_000)
    weights = Weights(start)
    start[:] = -1
    results = remote.gather([weights.step() for _ in range(5)])
    assert [(result.min(), result.max()) for result in results] == [(n, n) for n in range(1, 6)]


def test_a_large_mixed_value_goes_there_and_back(run):
    random = numpy.random.default_rng(0)
    value = {
        "bytes": random.bytes(9_000_001),
        "strided": random.random((2000, 1000))[::2, ::-1],
        "many": [random.integers(0, 255, 70_001 + n, dtype="u1") for n in range(40)],
        "table": pyarrow.table({"x": numpy.arange(1_000_000)}).slice(5, 400_000),
    }
    back = run(lambda got: got, value)
    assert back["bytes"] == value["bytes"] and back["table"].equals(value["table"])
    assert all(map(numpy.array_equal, [back["strided"], *back["many"]], [value["strided"], *value["many"]]))


@pytest.mark.parametrize("wait", [True, False])
def test_each_actor_gets_a_private_copy_of_a_large_broadcast(transport, wait):
    def add_pid(array):
        array += os.getpid()
        return array

    actors = [Probe.options(wait=wait)() for _ in range(3)]
    pids = remote.gather(remote.call(actor.pid) for actor in actors)
    array = numpy.ones(1_000_000)
    results = remote.broadcast([*actors, actors[0]], "run", add_pid, array)
    array[:] = -1
    results = results if wait else remote.gather(results)
    assert [(result.min(), result.max()) for result in results] == [(pid + 1, pid + 1) for pid in [*pids, pids[0]]]


def test_a_large_broadcast_reaches_busy_and_unstarted_actors_in_order_though_one_is_dead(transport, tmp_path):
    idle, busy, dead = actors = [LazyProbe() for _ in range(3)]
    remote.gather(actor.note("before") for actor in actors)
    dead.destroy(force=True)
    busy.run(hold, tmp_path / "gate")
    late, array = LazyProbe(), numpy.ones(1_000_000)
    futures = remote.broadcast([idle, busy, late, dead], "note", array)
    array[:] = -1
    busy.note("after")
    assert futures[0].get().min() == futures[2].get().min() == 1 and not futures[1].done()
    with pytest.raises(remote.exceptions.ActorDiedError):
        futures[3].get()
    (tmp_path / "gate").touch()
    before, kept, after = busy.seen
    assert (before, kept.min(), kept.max(), after) == ("before", 1, 1, "after")


def test_an_array_that_an_actor_keeps_outlasts_the_reuse_of_memory_by_later_broadcasts(transport):
    probes = [Probe() for _ in range(2)]
    for number in range(8):
        remote.broadcast(probes, *(("run", len) if number % 3 else ("note",)), numpy.full(500_000, number))
    assert [[(kept.min(), kept.max()) for kept in probe.seen] for probe in probes] == [[(0, 0), (3, 3), (6, 6)]] * 2


def test_tensors_arrive_writable_and_private(transport):
    torch = pytest.importorskip("torch")
    probe = Probe()
    for sent in (torch.ones(3, dtype=torch.bfloat16), torch.ones(1000, 1000).T):
        back = probe.run(lambda got: got.add_(1), sent).add_(1)
        assert back.dtype == sent.dtype and (back == 3).all() and (sent == 1).all()


def test_calls_of_every_size_keep_their_order_when_they_outrun_the_actor(transport):
    """On one machine this overfills the Unix socket in both directions, so frames alternate between it and ZeroMQ."""

    @remote.remote_class(n_cpu=0, wait=False)
    class Ledger:
        count = 0

        def note(self, number, filler):
            self.count += 1
            return self.count - 1, number, filler

    sizes = random.Random(0).choices([0, 100, 60_000, 300_000], [8, 8, 4, 1], k=3000)
    ledger = Ledger()
    assert ledger.count == 0
    results = remote.gather([ledger.note(n, bytes([n % 256]) * size) for n, size in enumerate(sizes)])
    assert all(result == (n, n, bytes([n % 256]) * sizes[n]) for n, result in enumerate(results))


def test_a_broadcast_sends_its_arguments_to_a_worker_at_most_once(transport, monkeypatch):
    probes, weights, sent = [Probe() for _ in range(4)], numpy.ones(8 << 20, numpy.uint8), []
    flush = Stream._flush_outgoing

    def count(stream, outgoing, batch):
        sent.extend([len(outgoing)] if outgoing.head else [])
        return flush(stream, outgoing, batch)

    monkeypatch.setattr(Stream, "_flush_outgoing", count)
    assert remote.broadcast(probes, "run", numpy.sum, weights) == [len(weights)] * 4
    assert sum(sent) == (len(weights) if transport == "tcp" else 0)
