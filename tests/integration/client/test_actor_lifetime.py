"""When an actor ends, and what it gets to finish first."""

import concurrent.futures
import gc
import gzip
import importlib
import pickle

import psutil
import pytest

import remote
from remote.exceptions import ActorDiedError
from tests.support.probe import LazyProbe, Probe, hold, reached
from tests.support.waiting import is_running, until, until_gone


@pytest.fixture(autouse=True)
def _no_actor_is_left(embedded):
    yield
    gc.collect()
    until(lambda: not embedded.actor_num, "the dropped actors to end")


def test_a_dropped_actor_first_answers_its_calls_and_then_runs_del(tmp_path):
    gate, epitaph = tmp_path / "gate", tmp_path / "epitaph"
    future = LazyProbe(epitaph).run(hold, gate)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        readers = [threads.submit(future.get) for _ in range(2)]
        until(lambda: reached(gate))
        assert not epitaph.exists()
        gate.touch()
        assert [reader.result() for reader in readers] == ["released"] * 2
    until(epitaph.exists)


def test_an_actor_dropped_before_it_starts_still_answers():
    for _ in range(8):
        assert remote.gather([LazyProbe().echo(n) for n in range(5)]) == [*range(5)]


def test_destroy_comes_after_the_calls_sent_and_returns_once_the_actor_is_gone(tmp_path, embedded):
    probe = LazyProbe(tmp_path / "epitaph")
    process = psutil.Process(probe.pid().get())
    futures = [probe.note(n) for n in range(100)]
    assert embedded.actor_num == 1
    probe.destroy()
    assert not is_running(process) and embedded.actor_num == 0
    assert (tmp_path / "epitaph").read_text() == repr(remote.gather(futures)) == repr([*range(100)])
    with pytest.raises(ActorDiedError, match="was destroyed"):
        probe.pid().get()
    remote.destroy(probe)


def test_force_kills_a_busy_actor(tmp_path):
    probe = LazyProbe()
    future = probe.run(hold, tmp_path / "gate")
    until(lambda: reached(tmp_path / "gate"))
    remote.destroy(probe, force=True)
    with pytest.raises(ActorDiedError, match="by force"):
        future.get()


def test_an_actor_whose_handle_was_pickled_outlives_the_handle():
    pickled = pickle.dumps(Probe())
    remote.destroy(Probe())
    probe = pickle.loads(pickled)
    assert probe.echo(1) == 1
    other = Probe()
    other.run(remote.destroy, probe)
    with pytest.raises(ActorDiedError):
        probe.pid()


def test_an_actors_own_actors_end_with_it():
    parent = Probe()
    child = parent.run(Probe)
    process = psutil.Process(child.pid())
    remote.destroy(parent)
    until_gone([process])
    with pytest.raises(ActorDiedError):
        child.pid()


def test_a_del_that_never_returns_is_cut_short(tmp_path):
    @remote.remote_class
    class Lingering:
        def __del__(self):
            hold(tmp_path / "gate")

    remote.destroy(Lingering())
    assert reached(tmp_path / "gate")


def test_an_open_file_is_flushed_when_the_actor_ends(tmp_path):
    def write():
        import builtins

        builtins.kept = open(tmp_path / "results.csv", "w"), gzip.open(tmp_path / "results.gz", "wt")  # noqa: SIM115
        for file in builtins.kept:
            file.write("1,2")

    probe = Probe()
    probe.run(write)
    probe.destroy()
    assert (tmp_path / "results.csv").read_text() == "1,2"
    assert gzip.decompress((tmp_path / "results.gz").read_bytes()) == b"1,2"


@pytest.mark.parametrize("module, name", [("multiprocessing", "Pool"), ("concurrent.futures", "ProcessPoolExecutor")])
def test_an_actors_process_pool_works_and_ends_with_it(module, name, tmp_path):
    def use_pool():
        import atexit
        import builtins

        atexit.register((tmp_path / "exited").touch)
        builtins.pool = getattr(importlib.import_module(module), name)(2)
        return list(builtins.pool.map(abs, [-1, -2]))

    probe = Probe()
    assert probe.run(use_pool) == [1, 2]
    children = psutil.Process(probe.pid()).children()
    probe.destroy()
    assert len(children) == 2 and not any(map(is_running, children))
    assert (tmp_path / "exited").exists()


def test_cycles_and_a_collector_that_runs_at_every_allocation():
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(1, 1, 1)
    try:
        for n in range(10):
            cycle = {"actor": LazyProbe()}
            cycle.update(itself=cycle, futures=[cycle["actor"].echo(i) for i in range(n + 1)])
            assert cycle["futures"][-1].get() == n
        del cycle
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
