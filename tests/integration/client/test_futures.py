"""Futures, and waiting on many of them."""

import asyncio
import concurrent.futures
import gc
import queue

import pytest

import remote
from remote.exceptions import FutureObjectEmpty, RemoteError
from tests.support.probe import LazyProbe, Probe, hold, reached
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("embedded")


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


@pytest.fixture
def held(gate):
    return LazyProbe().run(hold, gate)


def test_a_future_is_empty_until_the_call_returns_and_can_then_be_read_again(held, gate):
    assert held.empty() and not held.done()
    for read in (held.get_nowait, lambda: held.get(block=False), lambda: held.get(timeout=0.01)):
        with pytest.raises(FutureObjectEmpty, match="Probe") as raised:
            read()
        assert isinstance(raised.value, TimeoutError)
    gate.touch()
    until(held.done)
    assert [held.get(), held.get_nowait(), held.empty(), {held: 1}[held]] == ["released", "released", False, 1]


def test_a_call_made_before_the_actor_starts_runs_while_the_caller_computes(held, gate):
    assert until(lambda: reached(gate))


def test_the_constructor_returns_at_once_without_wait(gate):
    @remote.remote_class(wait=False)
    class Slow:
        def __init__(self):
            self.state = hold(gate)

    slow = Slow()
    until(lambda: reached(gate))
    gate.touch()
    assert slow.state == "released"


def test_callbacks_run_once_each_even_after_one_raises_and_may_call_actors(held, gate, capsys):
    told, probe = queue.Queue(), Probe()
    held.add_done_callback(lambda _: 1 / 0)
    held.add_done_callback(lambda future: told.put(probe.echo(future.get())))
    gate.touch()
    assert told.get(timeout=30) == "released"
    held.add_done_callback(told.put)
    assert told.get_nowait() is held and told.empty()
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_futures_can_be_awaited_without_blocking_the_loop(held, gate):
    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(held, 0.01)
        with pytest.raises(ZeroDivisionError):
            await LazyProbe().run(lambda: 1 / 0)
        asyncio.get_running_loop().call_later(0.01, gate.touch)
        return await asyncio.gather(held, LazyProbe().echo(2))

    assert asyncio.run(main()) == ["released", 2]


def test_only_a_call_that_has_not_started_can_be_cancelled(gate):
    probe = LazyProbe()
    early = probe.note("early").cancel()
    running = probe.run(hold, gate)
    dropped, kept = probe.note("dropped"), probe.note("kept")
    until(lambda: reached(gate))
    assert dropped.cancel() and dropped.cancel() and dropped.done() and not running.cancel()
    with pytest.raises(concurrent.futures.CancelledError):
        dropped.get()
    gate.touch()
    assert (running.get(), kept.get(), kept.cancel()) == ("released", "kept", False)
    assert probe.seen == (["kept"] if early else ["early", "kept"])


def test_only_an_error_that_was_never_read_is_printed(capsys):
    probe = LazyProbe()
    probe.run(int, "unread")
    with pytest.raises(ValueError):
        probe.run(int, "was read").get()
    probe.pid().get()
    gc.collect()
    printed = capsys.readouterr().err
    assert "never read" in printed and "'unread'" in printed and "was read" not in printed


def test_call_gives_a_future_in_either_mode():
    assert [remote.call(cls().echo, value=3).get() for cls in (Probe, LazyProbe)] == [3, 3]
    with pytest.raises(TypeError, match="a method of an actor"):
        remote.call(Probe._original().echo, 1)


def test_gather_keeps_the_order_and_can_return_errors(held, gate, capsys):
    probe = LazyProbe()
    quick = probe.echo(1)
    quick.add_done_callback(lambda _: gate.touch())
    assert remote.gather(iter([held, quick, quick]), progress=True) == ["released", 1, 1]
    assert "2/2" in capsys.readouterr().err
    error, value = remote.gather([probe.run(int, "x"), quick], return_exceptions=True)
    assert isinstance(error, ValueError) and value == 1 and remote.gather([]) == []


def test_gather_raises_the_earliest_error_without_waiting_for_the_rest(held):
    probe = LazyProbe()
    first, second = probe.run(int, "first"), probe.run(int, "second")
    for _ in ("as they come", "once both are there"):
        with pytest.raises(ValueError, match="first"):
            remote.gather([held, second, first])
        with pytest.raises(ValueError):
            second.get()


def test_gather_keeps_its_results_when_another_call_fails_meanwhile(held, gate):
    probe = LazyProbe()
    first = probe.echo(1)
    until(first.done)
    other = probe.run(int, "x")
    other.add_done_callback(lambda _: gate.touch())
    assert remote.gather([first, held, probe.echo(2), first]) == [1, "released", 2, 1]
    assert isinstance(other.exception(), ValueError)


@pytest.mark.parametrize("timeout", [0.01, "10ms"])
def test_timeouts_leave_the_calls_running(held, gate, timeout):
    quick = LazyProbe().echo(1)
    quick.get()
    with pytest.raises(FutureObjectEmpty, match=r"after 0\.01 s"):
        held.get(timeout=timeout)
    with pytest.raises(FutureObjectEmpty, match=r"1 of 2 calls had no result after 0\.01 s"):
        remote.gather([held, quick], timeout=timeout)
    assert remote.wait([held, quick], n=2, timeout=timeout) == ([quick], [held])
    finishing = remote.as_completed([held, quick], timeout=timeout)
    assert next(finishing) is quick
    with pytest.raises(FutureObjectEmpty):
        next(finishing)
    gate.touch()
    assert held.get() == "released"


def test_wait_and_as_completed_follow_the_order_of_finishing(held, gate):
    quick = LazyProbe().echo(1)
    assert remote.wait([held, quick]) == ([quick], [held])
    finishing = remote.as_completed([held, quick])
    assert next(finishing) is quick
    gate.touch()
    assert list(finishing) == [held]
    assert remote.wait([held, quick], n=5) == ([held, quick], [])


@pytest.mark.parametrize("function", [remote.gather, remote.wait, remote.as_completed])
def test_results_in_place_of_futures_are_explained(function):
    with pytest.raises(TypeError, match="wait=False"):
        function([Probe().echo(1)])
    with pytest.raises(TypeError, match="a list of futures"):
        function(LazyProbe().echo(1))


def test_a_future_has_the_standard_methods(held, gate):
    failed = LazyProbe().run(int, "x")
    until(lambda: reached(gate))
    assert isinstance(held, concurrent.futures.Future) and until(held.running) and not held.cancelled()
    for read in (held.result, held.exception):
        with pytest.raises(concurrent.futures.TimeoutError, match="Probe"):
            read(0.01)
    with pytest.raises(concurrent.futures.InvalidStateError):
        held.set_result("forged")
    gate.touch()
    assert (held.result(), held.exception(), held.running()) == ("released", None, False)
    assert isinstance(failed.exception(), ValueError)


def test_the_standard_wait_and_as_completed_take_our_futures(gate):
    probe, standard = LazyProbe(), concurrent.futures.Future()
    held, dropped, failed = probe.run(hold, gate), probe.echo(1), LazyProbe().run(int, "x")
    futures = {held, dropped, failed, standard}
    assert concurrent.futures.wait(futures, 30, concurrent.futures.FIRST_EXCEPTION).done == {failed}
    finishing = concurrent.futures.as_completed(futures, 30)
    assert next(finishing) is failed and isinstance(failed.exception(), ValueError)
    assert dropped.cancel() and next(finishing) is dropped
    gate.touch()
    assert next(finishing) is held
    standard.set_result(None)
    assert list(finishing) == [standard]
    for _ in range(20):  # replies arrive while the waiter is being installed
        many = [probe.echo(number) for number in range(200)]
        assert not concurrent.futures.wait(many, 30).not_done


def test_asyncio_waits_for_our_futures_and_wraps_them(gate):
    async def main():
        loop, probe = asyncio.get_running_loop(), LazyProbe()
        held, dropped = probe.run(hold, gate), probe.echo(1)
        assert not (await asyncio.wait([held], timeout=0.01))[0]
        asyncio.wrap_future(dropped).cancel()
        await asyncio.sleep(0)
        assert dropped.cancelled()
        loop.call_later(0.01, gate.touch)
        done, pending = await asyncio.wait([held, probe.echo(2)], timeout=30)
        assert {future.result() for future in done} == {"released", 2} and not pending
        with pytest.raises(ValueError):
            await asyncio.wrap_future(probe.run(int, "x"))
        return await asyncio.wrap_future(probe.echo(3))

    assert asyncio.run(main(), debug=True) == 3  # debug mode refuses a callback from the wrong thread


def test_gather_wait_and_as_completed_take_standard_futures_among_ours(held, gate):
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        quick, cancelled = LazyProbe().echo(1), concurrent.futures.Future()
        slow = executor.submit(lambda: held.get(timeout=30).upper())
        assert cancelled.cancel() and remote.wait([slow, cancelled, quick], n=2) == ([cancelled, quick], [slow])
        for _ in range(3):
            with pytest.raises(FutureObjectEmpty, match="1 of 2"):
                remote.gather([slow, quick], timeout=0)
        assert len(slow._done_callbacks) == 1
        finishing = remote.as_completed([slow, quick])
        assert next(finishing) is quick
        gate.touch()
        assert list(finishing) == [slow] and remote.gather([slow, held]) == ["RELEASED", "released"]
        assert isinstance(remote.gather([executor.submit(int, "x")], return_exceptions=True)[0], ValueError)


def test_broadcast_pickles_once_runs_side_by_side_and_answers_in_each_mode(tmp_path):
    pickled = []

    class Meeting:
        def __reduce__(self):
            pickled.append(1)
            return str, (str(tmp_path),)

    def meet(folder):
        import os

        os.mkdir(f"{folder}/{os.getpid()}")
        return until(lambda: len(os.listdir(folder)) == 3) and os.getpid()

    actors = [Probe(), LazyProbe(), Probe()]
    first, future, last = remote.broadcast(actors, "run", meet, Meeting())
    assert [first, future.get(), last] == remote.gather(remote.call(actor.pid) for actor in actors)
    assert pickled == [1]
    assert remote.broadcast(actors[::2], "echo", value=1) == [1, 1]
    with pytest.raises(RemoteError, match="no attribute 'ehco'"):
        remote.broadcast(actors[::2], "ehco")


def test_a_callback_that_raises_is_reported_even_if_the_future_was_done(capsys):
    future = LazyProbe().echo(1)
    future.get()
    future.add_done_callback(lambda _: 1 / 0)
    assert "ZeroDivisionError" in capsys.readouterr().err
