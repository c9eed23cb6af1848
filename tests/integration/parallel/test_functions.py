"""`remote.remote_function`, on a cluster of 8 CPUs."""

import asyncio
import concurrent.futures as standard
import inspect
import os
import pickle
import threading

import numpy as np
import psutil
import pytest

import remote
from remote.exceptions import ActorDiedError, FutureObjectEmpty, RemoteError, RemoteSerializeError, ResourceError
from remote.options import actor_options
from remote.parallel.functions import dispatcher
from tests.support import function_subject as subject
from tests.support.pool_subject import Hand, die, pid_after, tally
from tests.support.probe import Probe, hold, reached
from tests.support.waiting import until, until_gone

pytestmark = pytest.mark.usefixtures("embedded")

pid = remote.remote_function(lambda: os.getpid())
WHOLE = {"n_cpu": 8}
"""Options with which there is room for only one process."""


def test_a_call_gives_a_standard_future_that_also_has_get_and_can_be_awaited(tmp_path):
    slow, quick = remote.remote_function(hold)(tmp_path / "gate"), subject.scale(6, by=7)
    assert standard.wait([slow, quick], return_when=standard.FIRST_COMPLETED) == ({quick}, {slow})
    assert isinstance(quick, standard.Future) and quick.get() == quick.result() == 42 and quick.exception() is None
    until(lambda: reached(tmp_path / "gate"))
    with pytest.raises(FutureObjectEmpty, match=r"hold has no result yet after 0\.01 s"):
        slow.get(timeout=0.01)
    assert slow.running() and not slow.cancel()
    chained = standard.Future()
    slow.add_done_callback(lambda done: chained.set_result(subject.scale(done.get(), 1).get()))
    (tmp_path / "gate").touch()
    assert chained.result(30) == "released"

    async def main():
        return await asyncio.gather(subject.scale(2), subject.later(3))

    assert asyncio.run(main()) == [4, 3]


def test_it_keeps_the_plain_functions_name_and_signature_and_pickles_by_name():
    assert subject.scale._original(3) == 6 and str(inspect.signature(subject.scale)) == "(number, by=2)"
    assert pickle.loads(pickle.dumps(subject.scale)) is subject.scale
    assert Probe().run(lambda function: function is subject.scale, subject.scale)
    assert subject.locked().get() == "a module's lock need not be sent"


def test_arguments_and_closures_are_captured_at_the_call():
    array, offsets = np.ones(100_000), [0]
    total = remote.remote_function(lambda values: values.sum() + offsets[0])
    first = total(array)
    array[:], offsets[0] = 0, 5
    assert [first.get(), total(array).get()] == [100_000, 5]


def test_many_quick_calls_each_get_their_own_outcome():
    futures = [subject.invert(number) for number in range(-1000, 1000)]
    assert futures[1000] in standard.wait(futures, return_when=standard.FIRST_EXCEPTION).done
    with pytest.raises(ZeroDivisionError, match="invert raised") as caught:
        futures.pop(1000).get()
    assert isinstance(caught.value, RemoteError)
    assert [future.get() for future in futures] == [1 / number for number in range(-1000, 1000) if number]


def test_map_names_the_item_that_failed_or_returns_its_error():
    assert subject.scale.map(range(3), [5, 6, 7]) == [0, 6, 14] and subject.scale.map([]) == []
    with pytest.raises(ZeroDivisionError, match=r"item 1 of the map: 0\.0$"):
        subject.invert.map([1, 0.0, 2])
    first, second, third = subject.invert.map([1, "x", 2], return_exceptions=True)
    assert (first, third) == (1, 0.5) and isinstance(second, TypeError) and str(second).endswith("1 of the map: 'x'")


def test_a_death_fails_its_call_unless_there_are_retries(tmp_path):
    dying = remote.remote_function(die)
    with pytest.raises(ActorDiedError, match="this call of die"):
        dying(tmp_path / "a").get()
    assert dying.options(retries=2)(tmp_path / "b", 2).get() == "survived"
    assert [(tmp_path / name).read_text() for name in "ab"] == [".", "..."]


def test_a_call_that_is_cancelled_while_it_waits_never_runs(tmp_path):
    busy = remote.remote_function(hold, **WHOLE)(tmp_path / "gate")
    until(lambda: reached(tmp_path / "gate"))
    counted = remote.remote_function(tally, **WHOLE)
    dropped, kept = counted(tmp_path / "count"), counted(tmp_path / "count")
    assert dropped.cancel()
    (tmp_path / "gate").touch()
    assert (busy.get(), kept.get()) == ("released", 1) and not standard.wait([dropped], 30).not_done


def test_a_cancel_by_force_ends_only_that_call_and_does_not_retry_it(tmp_path):
    run = remote.remote_function(Hand().run, retries=3, **WHOLE)
    before = [run(number) for number in range(300)]
    held, dropped, after = run((hold, tmp_path / "gate")), run((tally, tmp_path / "count")), run(7)
    until(lambda: reached(tmp_path / "gate"))
    until(dropped.cancel, "the rest of the batch to come back")
    assert not held.cancel()
    remote.cancel(held, force=True)
    assert after.get(timeout=30) == 7 and held.cancelled() and remote.gather(before) == list(range(300))
    assert not (tmp_path / "count").exists()


def test_functions_of_equal_options_share_processes_that_grow_in_number_and_end_when_idle(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher, "IDLE_S", 60)
    own = {"n_cpu": 0.5, "env": {"KIND": "own"}}
    earlier_threads = set(threading.enumerate())
    first = pid.options(**own)().get()
    (thread,) = (each for each in set(threading.enumerate()) - earlier_threads if each.name == "xparl-pool")
    assert remote.remote_function(os.getpid, retries=1, **own)().get() == first != pid().get()
    gates = [tmp_path / name for name in "abc"]
    futures = [remote.remote_function(pid_after, **own)(gate) for gate in gates]
    until(lambda: all(map(reached, gates)))
    processes = psutil.Process().children(recursive=True)
    monkeypatch.setattr(dispatcher, "IDLE_S", 0.2)
    for gate in gates:
        gate.touch()
    pids = {future.get() for future in futures}
    assert len(pids) == 3 and first in pids
    until_gone([process for process in processes if process.pid in pids])
    until(lambda: not thread.is_alive())
    assert pid.options(**own)().get() not in pids


def test_a_call_runs_in_the_folder_that_the_program_is_in(tmp_path, monkeypatch):
    folder = remote.remote_function(os.getcwd)
    assert folder().get() == os.getcwd()
    monkeypatch.chdir(tmp_path)
    assert folder().get() == str(tmp_path)


def test_by_default_a_call_waits_for_the_programs_other_functions_without_a_limit(tmp_path, monkeypatch, embedded):
    busy = remote.remote_function(hold, **WHOLE)(tmp_path / "gate")
    until(lambda: reached(tmp_path / "gate"))
    monkeypatch.setattr(actor_options, "START_TIMEOUT_S", 0.2)
    patient = pid.options(n_cpu=7)()
    with pytest.raises(ResourceError, match="was to run <lambda>"):
        pid.options(n_cpu=6, start_timeout=0.6)().get()
    (tmp_path / "gate").touch()
    assert busy.get() == "released" and patient.get()


def test_a_call_that_can_never_fit_fails_at_once():
    with pytest.raises(ResourceError):
        pid.options(n_cpu=9)().get(timeout=30)


def test_it_can_be_called_from_an_actor_and_from_a_function():
    assert Probe().run(lambda: subject.scale(4).get()) == 8
    assert subject.factorial(3).get() == 6


def test_a_function_lends_its_cpus_to_the_inputs_of_the_call_that_it_waits_for():
    outer = remote.remote_function(lambda: subject.scale.options(n_cpu=2)(subject.scale(1)).get(), **WHOLE)
    assert outer().get(timeout=60) == 4


def test_a_generator_streams_and_keeps_its_process_until_it_is_closed(tmp_path):
    count = subject.count.options(**WHOLE)
    endless, short = count(10**9, tmp_path / "closed"), count(3)
    assert [next(endless), next(endless)] == [0, 1] and not short.done()
    endless.close()
    assert list(short) == [0, 1, 2] and (tmp_path / "closed").exists()
    next(count(50))  # dropping a stream frees its process too
    assert list(count(2).get()) == [0, 1]
    with pytest.raises(TypeError, match="argument"):
        list(count())

    async def main():
        return [number async for number in subject.count_later(20)]

    assert asyncio.run(main()) == list(range(20))


def test_streams_that_are_read_side_by_side_take_turns_on_the_cpus():
    count = subject.count.options(**WHOLE)
    assert list(zip(count(100), count(100), strict=True)) == [(number, number) for number in range(100)]


def test_a_stream_whose_process_dies_does_not_just_end():
    @remote.remote_function
    def doomed():
        yield 1
        os._exit(3)

    with pytest.raises(ActorDiedError):
        list(doomed())


def test_bad_input_is_refused():
    with pytest.raises(RemoteSerializeError):
        subject.scale(threading.Lock())
    for options in ({"name": "a"}, {"wait": True}, {"max_restarts": 1}, {"retries": -1}, {"n_gpu": 1.5}):
        with pytest.raises(ValueError):
            remote.remote_function(**options)
    for bad, advice in ((lambda: pid.options(num_cpus=1), "n_cpu"), (lambda: remote.remote_function(int), "class")):
        with pytest.raises(TypeError, match=advice):
            bad()
    with pytest.raises(ValueError, match="generator"):
        subject.count.options(retries=1)
    with pytest.raises(TypeError, match="generator"):
        subject.count.map([1])
