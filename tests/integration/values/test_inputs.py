"""Futures as arguments and `remote.put`, on one machine."""

import concurrent.futures as standard
import dataclasses
import gc
import pickle
import signal
import threading

import numpy as np
import pytest

import remote
from remote.client import connect
from remote.client.inputs import Inputs
from remote.exceptions import FutureObjectEmpty, RemoteSerializeError
from remote.protocol import messages as m
from tests.support.probe import LazyProbe, Probe, hold, reached
from tests.support.value_subject import LARGE, add, after, echo, ones, owned, spoil
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("embedded")
SIZES = pytest.mark.parametrize("size", [10, LARGE // 8, LARGE])


@dataclasses.dataclass
class Box:
    content: object


@remote.remote_class(wait=False, n_cpu=0)
class Keeper:
    def __init__(self, value):
        self.value = value

    def get(self):
        return self.value


def live_jobs(label):
    jobs = connect.current_core().ask(m.FULL_STATUS).cluster.jobs
    return [job for job in jobs if job.name == label and job.state in ("queued", "running")]


def test_a_future_stands_for_its_result_wherever_it_is_among_the_arguments():
    one, local = echo(1), standard.Future()
    nested = echo(value={"list": [one, (local, LazyProbe().echo(3))], "box": Box(remote.put(4))})
    local.set_result(2)
    assert nested.get() == {"list": [1, (2, 3)], "box": Box(4)}
    shared = echo([])
    assert Probe().run(lambda first, second: first is second, shared, shared)


def test_every_kind_of_call_takes_a_shared_value():
    data, total = remote.put(np.ones(LARGE)), lambda array: array.sum()
    with remote.Pool(Probe, 2, args=(echo(None),)) as pool, remote.Executor(1) as executor:
        assert [array.sum() for array in pool.map("echo", [data, ones()])] == [LARGE] * 2
        assert executor.submit(total, data).result() == LARGE
    assert remote.broadcast([Probe(), Probe()], "run", total, data) == spoil.map([data] * 2) == [LARGE] * 2
    assert Keeper(data).get().get().sum() == Keeper.options(max_restarts=1)(ones()).get().get().sum() == LARGE
    assert list(remote.remote_function(lambda array: (yield array.sum()))(ones())) == [LARGE]


@SIZES
def test_each_reader_gets_a_private_writable_copy_of_the_value_as_it_was_made(size):
    source = np.ones(size)
    for future in (remote.put(source), ones(size)):
        source[:] = 7
        future.get()[:] = 5
        assert remote.gather([spoil(future) for _ in range(4)]) == [size] * 4
        assert future.get()[0] == 5


@SIZES
def test_reading_a_methods_result_does_not_change_it_for_a_call_that_waits(size, tmp_path):
    result = LazyProbe().run(np.ones, size)
    total = add(result, after(tmp_path / "gate", 1))
    result.get()[:] = 0
    (tmp_path / "gate").touch()
    assert total.get().sum() == 2 * size


def test_other_arguments_are_captured_when_the_call_is_made(tmp_path):
    slow, array = after(tmp_path / "gate", 0), np.ones(LARGE)
    futures = [add(array, slow), LazyProbe().run(np.add, array, slow), Keeper([array, slow]).get()]
    array[:] = 0
    (tmp_path / "gate").touch()
    first, second, (third, _) = remote.gather(futures)
    assert first.sum() == second.sum() == third.sum() == LARGE


def test_a_call_holds_nothing_until_its_inputs_are_ready():
    later = standard.Future()
    whole, keeper = echo.options(n_cpu=7.5)(later), Keeper.options(n_cpu=7)(later)
    assert echo.options(n_cpu=8)("first").get() == "first" and not live_jobs("Keeper")
    with pytest.raises(FutureObjectEmpty, match="waits for its inputs"):
        whole.get(timeout=0)
    answer = keeper.get()
    del keeper
    later.set_result("second")
    assert answer.get() == whole.get() == "second"
    until(lambda: not live_jobs("Keeper"))


def test_one_handles_calls_keep_their_order(tmp_path):
    probe, first, dropped = LazyProbe(tmp_path / "seen"), standard.Future(), standard.Future()
    calls = [probe.note(first), probe.note(2), probe.note(dropped), probe.note(echo(3)), probe.note(4)]
    assert calls[2].cancel() and not remote.wait(calls[:2], timeout=0.05)[0]
    threading.Timer(0.05, first.set_result, [1]).start()
    remote.destroy(probe)
    assert (tmp_path / "seen").read_text() == "[1, 2, 3, 4]"


def test_an_error_reaches_all_that_depends_on_it_without_waiting_for_other_inputs(tmp_path, capsys):
    chain = failing = after(tmp_path / "gate", KeyError("the cause"))
    for _ in range(3000):
        chain = add(chain, 1)
    probe = LazyProbe()
    dependants = [chain, add(standard.Future(), failing), probe.echo(chain), Keeper(chain).get()]
    unrelated = probe.echo("goes on")
    (tmp_path / "gate").touch()
    for future in dependants:
        with pytest.raises(KeyError, match="the cause"):
            future.get()
    with pytest.raises(KeyError, match="the cause"):
        Probe().echo(failing)
    assert [type(each).__name__ for each in echo.map([failing, 1], return_exceptions=True)] == [
        "RemoteError(KeyError)",
        "int",
    ]
    assert unrelated.get() == "goes on"
    del chain, failing, dependants, future
    gc.collect()
    assert "never read" not in capsys.readouterr().err


def test_cancelling_a_call_cancels_what_depends_on_it():
    waiting = echo(standard.Future())
    dependants = [echo(waiting), LazyProbe().echo(waiting)]
    assert waiting.cancel()
    remote.wait(dependants, n=2)
    assert all(future.cancelled() for future in dependants)


def test_a_large_result_of_a_method_stays_on_its_worker_if_it_is_an_input(tmp_path):
    before, gate = set(owned()), tmp_path / "gate"
    result = LazyProbe().run(lambda: hold(gate) and np.ones(LARGE))
    total = spoil(result)
    until(lambda: reached(gate))
    gate.touch()
    assert total.get() == LARGE and len(owned().keys() - before) == 1
    assert result.get().sum() == LARGE


def test_a_value_is_freed_with_the_last_future_or_call_that_needs_it():
    gc.collect()
    until(lambda: not owned())
    later = standard.Future()
    results = [add(ones(), later), LazyProbe().run(np.dot, ones(), later), Keeper(remote.put(np.ones(LARGE)))]
    until(lambda: len(owned()) >= 2)
    later.set_result(0)
    remote.wait(results[:2], n=2)
    until(lambda: len(owned()) <= 2)
    assert results[0].get().sum() == LARGE and results[2].get().get().sum() == LARGE
    del results[:2]
    until(lambda: not owned())


def test_a_reader_that_keeps_a_value_is_not_disturbed_when_its_memory_is_used_again():
    kept, keeper = ones().get(), Keeper(ones())
    keeper.get().get()
    for number in range(20):
        assert add(ones(), number).get()[-1] == number + 1
    assert (kept == 1).all() and (keeper.get().get() == 1).all()


def test_a_process_that_reads_a_value_again_gets_it_unchanged_and_apart_from_what_it_kept():
    probe, data = Probe(), remote.put(np.ones(LARGE))
    for _ in range(3):
        assert probe.run(np.sum, data) == probe.run(np.sum, data) == probe.run(spoil._original, data) == LARGE
    probe.note(data)
    assert probe.run(spoil._original, data) == LARGE and probe.seen[0].sum() == LARGE


@pytest.mark.parametrize("fails", [False, True])
def test_a_call_that_is_given_an_actor_waits_for_the_inputs_of_its_constructor(fails):
    keeper = Keeper(later := standard.Future())
    answer = LazyProbe().run(lambda keeper: keeper.get().get(), keeper)
    assert not (remote.wait([answer], timeout=0.3)[0] or live_jobs("Keeper"))
    later.set_exception(KeyError()) if fails else later.set_result(1)
    assert isinstance(answer.exception(), KeyError) if fails else answer.get() == 1
    remote.destroy(keeper)


def test_an_actor_that_waits_for_its_inputs_can_be_found_from_a_pickle_of_its_handle():
    keeper = Keeper(later := standard.Future())
    answer = LazyProbe().run(lambda pickled: pickle.loads(pickled).get().get(), pickle.dumps(keeper))
    assert not remote.wait([answer], timeout=0.3)[0]
    later.set_result(1)
    assert answer.get() == 1
    remote.destroy(keeper)


def test_groups_and_iterate_take_futures():
    class Shard:
        def __init__(self, part):
            self.total = part.sum()

        def step(self, state):
            return self.total

    assert [rank.get().get().sum() for rank in remote.group(Keeper, 2, args=(ones(),))] == [LARGE] * 2
    result = remote.iterate(Shard, ones(), echo(1), combine=np.add, update=lambda *both: (sum(both), True), shards=2)
    assert result.state == LARGE + 1


def test_the_error_of_a_standard_future_fails_only_the_item_that_has_it():
    failed = standard.Future()
    failed.set_exception(KeyError())
    assert [type(each) for each in echo.map([failed, 1], return_exceptions=True)] == [KeyError, int]
    with remote.Executor(1) as executor:
        assert isinstance(executor.submit(abs, failed).exception(), KeyError)


def test_ctrl_c_while_a_call_is_being_held_does_not_stop_later_calls(monkeypatch):
    probe, when_ready = LazyProbe(), Inputs.when_ready
    monkeypatch.setattr(Inputs, "when_ready", lambda *args: signal.raise_signal(signal.SIGINT) or when_ready(*args))
    with pytest.raises(KeyboardInterrupt):
        probe.echo(remote.put(1))
    assert probe.echo(2).get(timeout=30) == 2


def test_bad_input_is_refused():
    captured = echo(1)
    with pytest.raises(RemoteSerializeError, match="uses the variable 'captured', but a future can be sent only as"):
        remote.remote_function(lambda: captured.get())()
    with pytest.raises(TypeError, match="got a future"):
        remote.put(echo(1))
    with pytest.raises(RemoteSerializeError, match="only as an argument"):
        remote.put([echo(1)])
    with pytest.raises(RemoteSerializeError, match="only as an argument"):
        Probe().epitaph = echo(1)
    unpicklable = standard.Future()
    dependant = echo(unpicklable)
    unpicklable.set_result(threading.Lock())
    with pytest.raises(RemoteSerializeError, match="an input of echo could not be pickled"):
        dependant.get()


def test_a_result_brings_its_class_with_the_globals_of_the_moment_of_the_call(machine):
    printed = machine.script("""
        import concurrent.futures, remote

        FACTOR = 1

        class Point:
            def __init__(self, padding):
                self.padding = bytes(padding)

            def scaled(self):
                return FACTOR

        @remote.remote_class(wait=False, n_cpu=0)
        class User:
            def __init__(self, point=None):
                self.point, self.first = point, point and point.scaled()

            def use(self, point=None):
                self.point = point or self.point
                return self.point.scaled()

        make = remote.remote_function(lambda padding: Point(padding))
        relay = remote.remote_function(n_cpu=0.5)(lambda value: value)
        use = remote.remote_function(n_cpu=0.25)(lambda point: point.scaled())
        remote.connect(cpu_num=4, gpu_num=0)
        for size in (1, 1 << 20):
            FACTOR, padding, user = 1, concurrent.futures.Future(), User()
            point = relay(make(padding))
            FACTOR = 2
            results, built = [use(point), user.use(point)], User(point)
            FACTOR = 3
            padding.set_result(size)
            print(remote.gather(results), built.first, user.use().get(), use(point).get())
    """).stdout
    assert printed.splitlines() == ["[2, 2] 2 3 3"] * 2
