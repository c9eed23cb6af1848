"""`remote.Executor`, on a cluster of 8 CPUs, and the libraries that take one."""

import asyncio
import concurrent.futures as standard
import itertools
import operator
import os
import threading

import numpy as np
import psutil
import pytest

import remote
from remote.exceptions import ActorDiedError, RemoteError, RemoteSerializeError, ResourceError
from tests.support.pool_subject import die, fail, pid_after, tally
from tests.support.probe import hold, reached
from tests.support.waiting import is_running, until

pytestmark = pytest.mark.usefixtures("embedded")


@pytest.fixture(scope="module")
def executor(embedded):
    with remote.Executor(2, n_cpu=0) as executor:
        yield executor


def test_its_futures_are_the_standard_ones(executor, tmp_path):
    slow, quick = executor.submit(hold, tmp_path / "gate"), executor.submit(lambda fn, *, by: fn * by, 6, by=7)
    assert isinstance(executor, standard.Executor) and type(slow) is standard.Future
    assert standard.wait([slow, quick], return_when=standard.FIRST_COMPLETED) == ({quick}, {slow})
    assert quick.result() == 42 and slow.running() and not slow.cancel()
    (tmp_path / "gate").touch()
    assert [future.result() for future in standard.as_completed([slow])] == ["released"]


def test_with_buffersize_map_reads_its_input_only_that_far_ahead(executor):
    numbers = itertools.count()
    results = executor.map(operator.neg, numbers, buffersize=3)
    assert [next(results), next(results)] == [0, -1] and next(numbers) == 5
    assert list(executor.map(operator.add, range(5), range(9), buffersize=2)) == [0, 2, 4, 6, 8]
    with pytest.raises(ValueError, match="buffersize"):
        executor.map(abs, [1], buffersize=0)


def test_arguments_are_captured_at_the_call_and_a_callback_may_submit(executor):
    array, second = np.ones(100_000), standard.Future()
    first = executor.submit(np.sum, array)
    array[:] = 0
    first.add_done_callback(lambda done: second.set_result(executor.submit(operator.neg, done.result())))
    assert second.result(30).result(30) == -100_000


def test_an_error_fails_only_its_call_and_has_its_own_type(executor, tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        executor.submit(open, tmp_path / "missing").result()
    assert caught.value.errno == 2 and isinstance(caught.value, RemoteError)
    assert "SystemExit" in str(executor.submit(fail, SystemExit(3)).exception())
    assert isinstance(executor.submit(id, threading.Lock()).exception(), RemoteSerializeError)
    results = executor.map(operator.floordiv, [6] * 4, [3, 2, 0, 1])
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize("buffersize", [None, 2])
def test_an_error_in_map_names_its_item_or_takes_the_place_of_its_result(executor, buffersize):
    arguments = operator.floordiv, [6] * 3, [3, 0, 1]
    first, error, last = executor.map(*arguments, buffersize=buffersize, return_exceptions=True)
    assert (first, last) == (2, 6) and isinstance(error, ZeroDivisionError)
    with pytest.raises(ZeroDivisionError, match=r"item 1 of the map: \(6, 0\)$"):
        list(executor.map(*arguments, buffersize=buffersize))


def test_a_death_fails_only_its_call_unless_there_are_retries(executor, tmp_path):
    futures = [executor.submit(die, tmp_path / "a"), *(executor.submit(abs, -number) for number in range(50))]
    assert isinstance(futures[0].exception(), ActorDiedError) and (tmp_path / "a").read_text() == "."
    assert [future.result() for future in futures[1:]] == list(range(50))
    with remote.Executor(1, retries=2) as waits_if_unfit:
        assert waits_if_unfit.submit(die, tmp_path / "b", 2).result() == "survived"


def submit_behind_quick_calls(executor, tmp_path, special):
    """Queue 300 calls of one function while the only actor is held. The 200th, in mid-batch, runs `special`."""

    def call(number):
        with open(tmp_path / "log", "a") as log:
            print(number, file=log)
        return special() if number == 200 else number

    executor.submit(hold, tmp_path / "start")
    futures = [executor.submit(call, number) for number in range(300)]
    (tmp_path / "start").touch()
    return futures


def test_a_death_in_a_batch_fails_only_its_call_and_none_runs_twice(tmp_path):
    with remote.Executor(1) as executor:
        futures = submit_behind_quick_calls(executor, tmp_path, lambda: die(tmp_path / "deaths"))
    assert isinstance(futures.pop(200).exception(), ActorDiedError)
    assert [future.result() for future in futures] == [*range(200), *range(201, 300)]
    assert (tmp_path / "log").read_text().split() == list(map(str, range(300)))


def test_calls_that_were_batched_with_a_slow_one_can_be_cancelled(tmp_path):
    with remote.Executor(1) as executor:
        futures = submit_behind_quick_calls(executor, tmp_path, lambda: hold(tmp_path / "gate"))
        until(lambda: reached(tmp_path / "gate") and futures[199].done() and futures[201].cancel())
        executor.shutdown(wait=False, cancel_futures=True)
        (tmp_path / "gate").touch()
    assert futures[200].result() == "released" and all(future.cancelled() for future in futures[201:])
    assert len(standard.wait(futures, 0).done) == 300 and (tmp_path / "log").read_text().split()[-1] == "200"


@pytest.mark.parametrize("chunksize", [1, 100])
def test_map_takes_several_iterables_and_keeps_their_order(executor, chunksize):
    results = executor.map(lambda a, b: a * b, range(3000), range(9999), chunksize=chunksize)
    assert list(results) == [number**2 for number in range(3000)]
    assert list(executor.map(abs, [])) == []
    with pytest.raises(ValueError, match="chunksize"):
        executor.map(abs, [1], chunksize=0)


def test_map_times_out_and_then_starts_no_more(tmp_path):
    with remote.Executor(1) as executor:
        results = executor.map(lambda f, x: f(x), [hold, tally], [tmp_path / "gate", tmp_path / "count"], timeout=0.05)
        with pytest.raises(standard.TimeoutError):
            next(results)
        (tmp_path / "gate").touch()
    assert not (tmp_path / "count").exists()


def test_shutdown_waits_for_all_but_what_was_cancelled(tmp_path):
    with remote.Executor(1) as executor:
        first = executor.submit(pid_after, tmp_path / "gate")
        cancelled, kept = executor.submit(tally, tmp_path / "cancelled"), executor.submit(abs, -1)
        executor.map(tally, [tmp_path / "count"] * 5)  # its results are never read
        assert cancelled.cancel()
        (tmp_path / "gate").touch()
    assert kept.result(0) == 1 and (tmp_path / "count").read_text() == "....." and not psutil.pid_exists(first.result())
    assert standard.wait([cancelled], 0).done and not (tmp_path / "cancelled").exists()
    for late in (executor.submit, executor.map):
        with pytest.raises(RuntimeError, match="after shutdown"):
            late(abs, [1])


def test_shutdown_can_cancel_what_waits_and_return_at_once(tmp_path):
    executor = remote.Executor(1)
    running, waiting = executor.submit(pid_after, tmp_path / "gate"), executor.submit(abs, 1)
    until(lambda: reached(tmp_path / "gate"))
    results = executor.map(abs, [1, 2])
    executor.shutdown(wait=False, cancel_futures=True)
    assert waiting.cancelled() and standard.wait([waiting], 30).done and running.running()
    with pytest.raises(standard.CancelledError):
        next(results)
    (tmp_path / "gate").touch()
    until(lambda: not psutil.pid_exists(running.result()))
    executor.shutdown()


def test_actors_start_as_they_are_needed_up_to_what_the_cluster_holds(embedded, tmp_path):
    before, gates = embedded.actor_num, [tmp_path / f"gate{number}" for number in range(5)]
    with remote.Executor(n_cpu=2, env={"FLAVOUR": "mint"}) as executor:
        assert executor.submit(os.getenv, "FLAVOUR").result() == "mint" and embedded.actor_num == before + 1
        pids = executor.map(pid_after, gates)
        until(lambda: sum(map(reached, gates)) == 4)
        assert embedded.actor_num == before + 4
        for gate in gates:
            gate.touch()
        assert len(set(pids)) == 4
    with pytest.raises(ResourceError):
        remote.Executor(n_gpu=0.5)


def test_a_dropped_executor_finishes_its_calls_and_ends(tmp_path):
    future = remote.Executor(1).submit(lambda: (hold(tmp_path / "gate"), psutil.Process().pid)[1])
    (tmp_path / "gate").touch()
    until(lambda: not psutil.pid_exists(future.result()))


def test_asyncio_takes_it(executor):
    async def main():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*(loop.run_in_executor(executor, pow, 2, number) for number in range(4)))

    assert asyncio.run(main()) == [1, 2, 4, 8]


def test_dask_takes_it(executor):
    import dask

    parts = [dask.delayed(lambda number: [(number, os.getpid())])(number) for number in range(5)]
    numbers, pids = zip(*dask.delayed(sum)(parts, []).compute(scheduler=executor), strict=True)
    assert numbers == (0, 1, 2, 3, 4) and os.getpid() not in pids


def test_joblib_runs_there_inside_the_block_even_on_one_actor():
    from joblib import Parallel, delayed

    with remote.Executor(1) as executor, executor.joblib():
        actor = psutil.Process(executor.submit(os.getpid).result())
        assert Parallel(n_jobs=-1)(delayed(os.getpid)() for _ in range(200)) == [actor.pid] * 200
        with pytest.raises(ZeroDivisionError):
            Parallel()(delayed(operator.mod)(1, number) for number in range(-20, 20))
        squares = Parallel(return_as="generator")(delayed(pow)(number, 2) for number in range(9))
        assert list(squares) == [number**2 for number in range(9)]
    assert Parallel()([delayed(os.getpid)()]) == [os.getpid()] and not is_running(actor)


def test_they_end_with_their_cluster_and_an_exit_waits_for_calls_but_not_for_a_pool(machine):
    result = machine.script("""
        import itertools, sys, time, psutil, remote
        from remote.exceptions import ClusterError

        class Doubler:
            def double(self, number):
                return 2 * number

        remote.connect(cpu_num=2)
        old = remote.Pool(Doubler, 3)
        remote.disconnect()
        try:
            old.map("double", [1])
        except ClusterError as error:
            print(error)
        remote.connect(cpu_num=1)
        doomed = remote.Executor(1).submit(time.sleep, 600)
        while not doomed.running():
            time.sleep(0.01)
        psutil.Process().children()[0].kill()
        print(type(doomed.exception()).__name__, "retries" in str(doomed.exception()))
        remote.connect(cpu_num=2)
        results = remote.Pool(Doubler, 1).imap("double", itertools.count(21))
        print(next(results), "joblib" in sys.modules)
        executor = remote.Executor(1)
        for number in range(300):
            last = executor.submit(abs, number)
        last.add_done_callback(lambda done: print(done.result()))
    """)
    assert result.stdout.splitlines() == [
        "the pool of Doubler cannot go on: this client has disconnected",
        "ClusterError False",
        "42 False",
        "299",
    ]
    assert all("embedded cluster" in line for line in result.stderr.splitlines())
