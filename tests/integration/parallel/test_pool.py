"""`remote.Pool`, on a cluster of 8 CPUs."""

import asyncio
import collections
import itertools
import os
import queue
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import remote
from remote.client.cluster import start_wait
from remote.exceptions import (
    ActorDiedError,
    RemoteAttributeError,
    RemoteDeserializeError,
    RemoteError,
    RemoteSerializeError,
    ResourceError,
)
from remote.parallel import shutdown
from remote.parallel.pools import dispatcher
from tests.support.faults import frozen, kill
from tests.support.pool_subject import Hand, die, fail, pid_after, tally
from tests.support.probe import Probe, hold, reached
from tests.support.waiting import is_running, until

pytestmark = pytest.mark.usefixtures("embedded")
WARM_UP = list(range(2000))
"""After these quick items, what follows travels in large batches."""


@pytest.fixture(scope="module")
def pool(embedded):
    with remote.Pool(Hand, 3, args=(10,), n_cpu=0) as pool:
        yield pool


def gates(folder, count):
    return [folder / f"gate{number}" for number in range(count)]


def pids_at_work(pool, count, folder):
    """Returns once that many actors hold an item each."""
    held = gates(folder, count)
    pids = pool.imap("run", [(pid_after, gate) for gate in held])
    until(lambda: all(map(reached, held)), f"{count} actors at work")
    for gate in held:
        gate.touch()
    return set(pids)


def threads_named(name):
    return [thread for thread in threading.enumerate() if thread.name == name]


# Results


def test_map_and_imap_give_every_result_once(pool):
    expected = list(range(10, 5010))
    assert pool.map("add", range(5000)) == list(pool.imap("add", iter(range(5000)))) == expected
    assert sorted(pool.imap("add", range(5000), ordered=False)) == expected
    assert pool.map("add", []) == list(pool.imap("add", [])) == []
    assert pool.map("run", [None, b"", False]) == [None, b"", False]


def test_an_error_names_its_item_as_it_was_sent_and_its_position(pool):
    def reused():
        item = []
        for value in ("first", "second"):
            item[:] = [value]
            yield item

    with pytest.raises(TypeError, match=r"item 0 of the map: \['first'\]$"):
        list(pool.imap("add", reused()))
    with pytest.raises(TypeError, match=r"item 2000 of the map: 'xxx.*x\.\.\.x.*'$") as caught:
        pool.map("add", [*WARM_UP, "x" * 100_000])
    assert len(str(caught.value)) < 2000


def test_return_exceptions_puts_each_items_error_in_its_place(pool, tmp_path):
    items = [1, (fail, KeyError("k")), threading.Lock(), 4]
    for run in (pool.map, pool.imap):
        first, raised, unsent, last = run("run", items, return_exceptions=True)
        assert (first, last) == (1, 4) and isinstance(raised, KeyError) and isinstance(unsent, RemoteSerializeError)
        assert "item 1 of the map" in str(raised) and "item 2 of the map: <unlocked" in str(unsent)
    with remote.Pool(Hand, 1, n_cpu=0) as mortal:
        died, after = mortal.map("run", [(die, tmp_path / "deaths"), 2], return_exceptions=True)
    assert isinstance(died, ActorDiedError) and after == 2


def test_items_and_results_are_captured_one_by_one(pool):
    def one_buffer(size, count):
        buffer = np.zeros(size)
        for buffer[:] in range(count):
            yield buffer

    assert pool.map("reuse", range(3000)) == [[number] for number in range(3000)]
    assert [array[-1] for array in pool.map("add", one_buffer(2, 500))] == list(range(10, 510))
    large = pool.map("add", one_buffer(100_000, 20))
    assert [array[-1] for array in large] == list(range(10, 30)) and large[0].flags.writeable


def test_large_values_amid_small_ones_arrive_whole(pool):
    results = pool.map("run", [*WARM_UP, (bytes, 1 << 20), 1, b"x" * (1 << 20), (np.ones, 1 << 17), 2])
    assert results[-5:-2] == [bytes(1 << 20), 1, b"x" * (1 << 20)] and results[-2].sum() == 1 << 17
    assert results[:-5] == WARM_UP and results[-1] == 2


def test_map_reads_its_input_on_the_callers_thread(pool):
    database = sqlite3.connect(":memory:")
    assert pool.map("add", (number for (number,) in database.execute("values (1), (2)"))) == [11, 12]
    database.close()


def test_threads_share_a_pool(pool):
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda start: pool.map("add", range(start, start + 999)), range(8)))
    assert results == [list(range(start + 10, start + 1009)) for start in range(8)]


def test_the_progress_bar_counts_the_items(pool, capsys):
    pool.map("add", range(37), progress=True)
    assert len(list(pool.imap("add", (number for number in range(41)), progress=True))) == 41
    shown = capsys.readouterr().err
    assert "37/37" in shown and "41/?" in shown


# Who gets what, and when


def test_a_slow_item_holds_up_no_other(pool, tmp_path):
    results = pool.imap("run", [*WARM_UP, (hold, tmp_path / "gate"), *WARM_UP], ordered=False)
    assert sorted(itertools.islice(results, 4000)) == sorted(2 * WARM_UP)
    (tmp_path / "gate").touch()
    assert list(results) == ["released"]


def test_slow_items_that_were_batched_together_run_side_by_side_and_once(pool, tmp_path):
    held, count = gates(tmp_path, 3), tmp_path / "count"
    results = pool.imap("run", [*WARM_UP, (tally, count), *((hold, gate) for gate in held), (tally, count), *WARM_UP])
    assert list(itertools.islice(results, 2000)) == WARM_UP
    until(lambda: all(map(reached, held)), "all three to start")
    for gate in held:
        gate.touch()
    assert list(results) == [1, *["released"] * 3, 2, *WARM_UP] and count.read_text() == ".."


def test_endless_input_is_read_only_a_little_ahead_and_let_go_with_the_iterator(pool):
    numbers = itertools.count()
    results = pool.imap("add", numbers)
    assert list(itertools.islice(results, 5)) == [10, 11, 12, 13, 14]
    pool.map("add", WARM_UP)  # time enough to run away
    del results
    until(lambda: not threads_named("xparl-imap"), "the feeder to end")
    assert next(numbers) < 60


def test_an_iterator_that_is_dropped_unread_starts_no_more_items(pool, tmp_path):
    held = gates(tmp_path, 3)
    results = pool.imap("run", [*((hold, gate) for gate in held), (tally, tmp_path / "count")])
    until(lambda: all(map(reached, held)))
    del results
    for gate in held:
        gate.touch()
    assert pool.map("add", WARM_UP)[-1] == 2009 and not (tmp_path / "count").exists()


def test_an_input_that_waits_for_the_results_gets_them(pool):
    inputs = queue.SimpleQueue()
    inputs.put(0)
    for result in pool.imap("add", iter(inputs.get, None)):
        inputs.put(result if result < 100 else None)
    assert result == 100


def test_async_methods_run_up_to_max_concurrency_at_once():
    class Meeting:
        def __init__(self):
            self.arrived, self.full = 0, asyncio.Event()

        async def meet(self, number):
            self.arrived += 1
            if self.arrived == 4:
                self.full.set()
            await self.full.wait()
            return number

        async def invert(self, number):
            return 1 / number

    with remote.Pool(Meeting, 1, max_concurrency=4) as pool:
        assert pool.map("meet", range(50)) == list(range(50))
    with remote.Pool(Meeting, 1) as pool:
        assert pool.map("invert", [2] * 50) == [0.5] * 50
        with pytest.raises(ZeroDivisionError):
            pool.map("invert", [1, 0])


def test_ctrl_c_ends_only_the_wait(pool, tmp_path):
    def interrupt():
        until(lambda: reached(tmp_path / "gate"))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        pool.map("run", [(hold, tmp_path / "gate")])
    assert pool.map("add", [1, 2]) == [11, 12]
    (tmp_path / "gate").touch()
    assert pool.map("add", [3]) == [13]


# Errors


def test_an_items_error_comes_in_its_place_and_is_not_retried(pool, tmp_path):
    def tally_and_fail(path):
        raise KeyError(tally(path))

    results = pool.imap("run", [*WARM_UP, (tally_and_fail, tmp_path / "count"), *WARM_UP], retries=3)
    assert list(itertools.islice(results, 2000)) == WARM_UP
    with pytest.raises(KeyError, match=r"(?s)Hand\.run raised KeyError: 1.*in tally_and_fail"):
        next(results)
    assert list(results) == [] and (tmp_path / "count").read_text() == "."


def test_map_raises_without_waiting_for_earlier_items(pool, tmp_path):
    with pytest.raises(RemoteError, match="StopIteration"):
        pool.map("run", [(hold, tmp_path / "gate"), (fail, StopIteration())])
    (tmp_path / "gate").touch()


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(
    ("item", "error"),
    [
        (threading.Lock(), RemoteSerializeError),
        ((threading.Lock,), RemoteSerializeError),
        (Unloadable(), RemoteDeserializeError),
        ((lambda: type("Unloadable", (), {"__reduce__": lambda _: (int, ("no",))})(),), RemoteDeserializeError),
    ],
    ids=["item", "result", "item on arrival", "result on arrival"],
)
def test_a_value_that_cannot_travel_fails_in_its_place(pool, item, error):
    results = pool.imap("run", [*WARM_UP, item, 1])
    assert list(itertools.islice(results, 2000)) == WARM_UP
    with pytest.raises(error):
        next(results)


def test_the_inputs_own_error_follows_the_results_before_it(pool):
    results = pool.imap("add", (1 // number for number in (1, 1, 0)))
    assert [next(results), next(results)] == [11, 11]
    with pytest.raises(ZeroDivisionError):
        next(results)
    with pytest.raises(ZeroDivisionError):
        pool.map("add", (1 // number for number in (1, 0)))


def test_mistakes_are_named(pool):
    for mistake, error, text in [
        (lambda: pool.map("ad", [1]), RemoteAttributeError, "Hand.ad could not be found"),
        (lambda: pool.map(Hand.add, [1]), TypeError, "name as text"),
        (lambda: pool.imap("stream", [1]), TypeError, "is a generator"),
        (lambda: pool.imap("add", 3), TypeError, "not iterable"),
        (lambda: pool.map("add", [1], retries=-1), ValueError, "retries must be 0 or more"),
        (lambda: Probe().echo(pool), RemoteSerializeError, "a pool cannot be sent"),
        (lambda: remote.Pool(Hand, 0), ValueError, "size must be 1 or more"),
        (lambda: remote.Pool(Hand(), 2), TypeError, "takes a class"),
        (lambda: remote.Pool(Hand, 2, args="config"), TypeError, r"args=\(value,\)"),
        (lambda: remote.Pool(Hand, 2, num_gpus=1), TypeError, "Did you mean 'n_gpu'"),
        (lambda: remote.Pool(Hand, 2, max_restarts=1), ValueError, "does not take the option max_restarts"),
    ]:
        with pytest.raises(error, match=text):
            mistake()


# Deaths


def test_without_retries_a_death_is_an_error_and_the_pool_recovers(tmp_path):
    with remote.Pool(Hand, 2) as pool:
        with pytest.raises(ActorDiedError, match=r"(?s)code 7.*item 1\. With retries"):
            pool.map("run", [0, (die, tmp_path / "count")])
        assert (tmp_path / "count").read_text() == "." and len(pids_at_work(pool, 2, tmp_path)) == 2


def test_an_item_that_kills_uses_up_only_its_own_retries(tmp_path):
    once, always = [(die, tmp_path / f"once{number}", 1) for number in range(3)], (die, tmp_path / "always")
    with remote.Pool(Hand, 2) as pool:
        assert pool.map("run", [*WARM_UP, *once, *WARM_UP], retries=1) == [*WARM_UP, *["survived"] * 3, *WARM_UP]
        results = pool.imap("run", [*WARM_UP, always, *WARM_UP], retries=1)
        assert list(itertools.islice(results, 2000)) == WARM_UP
        with pytest.raises(ActorDiedError, match="item 2000, on all 2 tries"):
            next(results)


def test_a_replacement_gets_its_first_arguments_and_the_latest_state_of_each_method_in_order(embedded):
    offset, weights = np.ones(100_000), np.zeros(100_000)
    with remote.Pool(Hand, 1, kwargs={"offset": offset}) as pool:
        pool.set_state("first", 1)
        pool.set_state("second", weights)
        pool.set_state("first", value=3)
        with pytest.raises(TypeError):
            pool.set_state("first")
        offset[:], weights[:] = 5, 5
        kill(psutil.Process(*pool.map("pid", [0])))
        assert pool.map("story", [0], retries=1) == [[f"second {np.zeros(100_000)}", "first 3"]]
        assert pool.map("add", [1])[0][0] == 2


def test_a_death_between_a_broadcast_and_the_next_state_is_an_error(tmp_path):
    with remote.Pool(Hand, 2) as pool:
        assert pool.broadcast("first", "unrepeated") == [None, None]
        for call in (
            lambda: pool.map("run", [(die, tmp_path / "count", 1)], retries=5),
            lambda: pool.map("add", [1]),
            lambda: pool.broadcast("pid"),
        ):
            with pytest.raises(ActorDiedError, match="lack the effect of 'first'"):
                call()
        pool.set_state("second", 1)
        assert pool.map("run", [(die, tmp_path / "again", 1)], retries=1) == ["survived"]
        assert len(pids_at_work(pool, 2, tmp_path)) == 2
        assert [story[-1] for story in pool.broadcast("story", 0)] == ["second 1"] * 2


def test_a_state_outlives_one_death_but_one_that_kills_every_actor_is_refused(tmp_path):
    with remote.Pool(Hand, 1) as pool:
        pool.set_state("run", (die, tmp_path / "once", 1))
        with pytest.raises(ActorDiedError):
            pool.set_state("run", (die, tmp_path / "always"))
        assert pool.map("add", [1]) == [1] and (tmp_path / "always").read_text() == "..."


def test_an_actor_whose_connection_loses_a_state_does_not_work_without_it(tmp_path):
    with remote.Pool(Hand, 2) as pool, ThreadPoolExecutor(1) as thread:
        call_queue = pool._dispatcher._members[0].call_queue
        call_queue._stream.outbox = collections.deque()  # from here on nothing gets through
        setting = thread.submit(pool.set_state, "first", 1)
        until(lambda: call_queue.pending)
        call_queue._break("cut")
        setting.result(60)
        assert len(pids_at_work(pool, 2, tmp_path)) == 2
        assert pool.broadcast("story", 0) == [["first 1"]] * 2


def test_a_constructor_that_raises_is_reported_at_the_start_and_later(embedded, tmp_path, capsys):
    veto, before = tmp_path / "veto", embedded.actor_num
    with remote.Pool(Hand, 2, kwargs={"veto": veto}) as pool:
        veto.touch()
        assert pool.map("run", [(die, tmp_path / "once", 1)], retries=1) == ["survived"]
        until(lambda: "goes on with one actor fewer" in capsys.readouterr().err)
        with pytest.raises(KeyError, match=r"(?s)vetoed.*No actor is left"):
            pool.map("run", [(die, tmp_path / "again", 1)], retries=1)
    with pytest.raises(KeyError, match="vetoed"):
        remote.Pool(Hand, 3, kwargs={"veto": veto})
    assert embedded.actor_num == before and "never read" not in capsys.readouterr().err


# Room


def test_it_starts_with_what_fits_and_grows_without_a_warning(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(start_wait, "_FIRST_WARNING_S", 0.05)
    blocker = Probe.options(n_cpu=4)()
    with remote.Pool(remote.remote_class(n_cpu=4, wait=False, max_restarts=2)(Hand), 3) as pool:
        capsys.readouterr()
        pool.set_state("first", 1)
        assert len(set(pool.map("pid", WARM_UP))) == 1
        later, warnings = Probe.options(n_cpu=1, wait=False)(), []
        until(lambda: warnings.append(capsys.readouterr().err) or "xparl: Probe" in warnings[-1])
        assert "xparl: Hand" not in "".join(warnings)
        remote.destroy(later)
        remote.destroy(blocker)
        assert len(pids_at_work(pool, 2, tmp_path)) == 2
        assert pool.broadcast("story", 0) == [["first 1"]] * 2


def test_an_actor_that_has_missed_a_broadcast_gets_no_work_until_the_next_state(tmp_path, capsys):
    blocker = Probe.options(n_cpu=4)()
    with remote.Pool(Hand, 2, n_cpu=4) as pool:
        (pid,) = pool.broadcast("pid")
        remote.destroy(blocker)
        until(lambda: "gets no work until the next set_state" in capsys.readouterr().err)
        assert set(pool.map("pid", WARM_UP)) == {pid}
        pool.set_state("first", 1)
        assert len(pids_at_work(pool, 2, tmp_path)) == 2


def test_a_size_far_beyond_the_cluster_floods_neither_its_queue_nor_our_memory(embedded):
    before, numbers = embedded.actor_num, itertools.count()
    with remote.Pool(Hand, 1_000_000, n_cpu=4) as pool:
        assert next(pool.imap("add", numbers)) == 0 and len(pool.broadcast("pid")) == 2
        assert embedded.actor_num - before < 20 and next(numbers) < 40


def test_a_pool_that_can_never_fit_or_finds_no_room_in_time_says_so(embedded, tmp_path):
    before = embedded.actor_num
    with pytest.raises(ResourceError, match="can never start"):
        remote.Pool(Hand, 4, n_gpu=1)
    assert embedded.actor_num == before
    with remote.Pool(Hand, 1, n_cpu=8, start_timeout=1) as pool:
        busy = pool.imap("run", [(hold, tmp_path / "gate")])  # An idle actor would lend its CPUs.
        with pytest.raises(ResourceError, match="found no room in 1 s"):
            remote.Pool(Hand, 2, start_timeout=1)
        (tmp_path / "gate").touch()
        assert list(busy) == ["released"]
        usurper = Probe.options(n_cpu=8, wait=False)()
        usurper.run(hold, tmp_path / "second")
        with pytest.raises(ResourceError, match="lost all its actors"):
            pool.map("run", [(die, tmp_path / "count", 1)], retries=1)
        (tmp_path / "second").touch()
        remote.destroy(usurper)
        assert pool.map("add", [1]) == [1]


def test_to_be_preempted_while_starting_is_not_a_failed_start(tmp_path, monkeypatch):
    def stall_the_second_time():
        if tally(tmp_path / "states") == 2:
            hold(tmp_path / "gate")

    monkeypatch.setattr(dispatcher, "TRIES", 1)
    with remote.Pool(Hand, 1, n_cpu=8, priority="low") as pool:
        pool.set_state("run", (stall_the_second_time,))
        kill(psutil.Process(*pool.map("pid", [0])))
        until(lambda: reached(tmp_path / "gate"))
        remote.destroy(Probe.options(n_cpu=8)())
        assert pool.map("add", [1]) == [1]


# The end


def test_closing_ends_busy_actors_and_waiting_requests_and_fails_running_maps(embedded, tmp_path):
    before, dispatchers = embedded.actor_num, threads_named("xparl-pool")
    with remote.Pool(Hand, 5, kwargs={"epitaphs": tmp_path}, n_cpu=4) as pool:
        processes = [psutil.Process(pid) for pid in pool.broadcast("pid")]
        results = pool.imap("run", [(hold, tmp_path / "gate")])
        until(lambda: reached(tmp_path / "gate"))
    assert len(processes) == 2 and not any(map(is_running, processes)) and len([*tmp_path.glob("*.epitaph")]) == 1
    assert embedded.actor_num == before and threads_named("xparl-pool") == dispatchers
    for use in (lambda: next(results), lambda: pool.map("add", [1]), lambda: pool.set_state("first", 1)):
        with pytest.raises(RuntimeError, match="the pool of Hand is closed"):
            use()
    pool.close()


def test_closing_kills_an_idle_actor_that_is_frozen(monkeypatch):
    monkeypatch.setattr(shutdown, "_EXIT_S", 0)
    pool = remote.Pool(Hand, 1)
    process = psutil.Process(*pool.map("pid", [0]))
    with frozen(process):
        pool.close()
        assert not is_running(process)


def test_closing_warns_and_returns_if_no_word_of_the_end_comes(monkeypatch, capsys):
    for limit in ("_GRACE_S", "_EXIT_S", "_CONFIRMATION_S"):
        monkeypatch.setattr(shutdown, limit, 0)
    pool = remote.Pool(Hand, 1, n_cpu=0)
    monkeypatch.setattr(pool._dispatcher._members[0].driver.freed, "wait", lambda _: False)
    pool.close()
    assert "has not confirmed the end of Hand" in capsys.readouterr().err


def test_a_dropped_pool_ends_after_its_last_iterator():
    results = remote.Pool(Hand, 1).imap("pid", itertools.count())
    process = psutil.Process(next(results))
    assert set(itertools.islice(results, 500)) == {process.pid}
    del results
    until(lambda: not is_running(process))


def test_an_actor_can_have_a_pool_of_its_own():
    def nested():
        with remote.Pool(Hand, 1, args=(1,)) as pool:
            return pool.map("add", [1, 2])

    assert Probe().run(nested) == [2, 3]


def test_a_forked_child_is_told_that_the_pool_is_not_its_own(pool):
    if not (child := os.fork()):
        try:
            pool.map("add", [1])
        except remote.exceptions.ClusterError:
            pool.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and pool.map("add", [1]) == [11]
