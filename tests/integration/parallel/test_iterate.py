"""`remote.iterate` on a cluster of two CPUs."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from operator import add
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import remote
from remote.exceptions import ActorDiedError, RemoteError, RemoteSerializeError, ResourceError
from remote.parallel import shutdown
from tests.support.machine import Machine
from tests.support.waiting import is_running, until


@pytest.fixture(scope="module")
def client():
    with remote.connect(cpu_num=2, gpu_num=0) as client:
        yield client


@pytest.fixture(autouse=True)
def _actors_end(client):
    yield
    assert client.actor_num == 0


def shard(step=lambda part, state: [part], build=lambda part: None):
    """A local class, so that it travels by value."""

    class Shard:
        def __init__(self, part):
            build(part)
            self.part = part

        def step(self, state):
            return step(self.part, state)

    return Shard


def run(cls, data, state=0, combine=add, update=lambda state, total: (state + 1, False), max_rounds=1, **options):
    return remote.iterate(cls, data, state, combine=combine, update=update, max_rounds=max_rounds, **options)


def diary(path):
    """Gives a function that notes a line from any process, and says how often that line has been noted."""

    def note(line):
        with open(path, "a") as file:
            file.write(f"{line}\n")
        return Path(path).read_text().splitlines().count(line)

    return note


def test_rounds_go_on_until_update_says_done_or_max_rounds():
    def update(state, total):
        return state + 1, np.bool_(total >= 30)

    cls = shard(lambda part, state: sum(part) * state)
    result = run(cls, range(5), update=update, max_rounds=4)
    assert (result.state, result.total, result.rounds) == (4, 30, 4) and result.converged is True
    result = run(cls, range(5), update=update, max_rounds=2)
    assert (result.state, result.total, result.rounds, result.converged) == (2, 10, 2, False)


def test_more_shards_than_rows_or_room_are_folded_in_order(capsys):
    def slowest_first(part, state):
        time.sleep(0.05 * (part == ["a"]))
        return [(part, os.getpid())]

    parts, pids = zip(*run(shard(slowest_first), ("a", "b", "c"), shards=5).total, strict=True)
    assert parts == (["a"], ["b"], ["c"], [], [])
    assert len(set(pids)) == 2 and "room for 2 actors" in capsys.readouterr().err


def test_the_classes_options_decide_how_many_actors_fit_and_the_calls_override_them():
    cls = remote.remote_class(n_cpu=2)(shard(lambda part, state: [os.getpid()]))
    assert len(set(run(cls, [], shards=3).total)) == 1
    assert len(set(run(cls, [], shards=3, n_cpu=0).total)) == 3
    with pytest.raises(ResourceError, match="no worker offers a GPU"):
        run(cls, [], n_gpu=1)


def test_runs_that_each_want_the_whole_cluster_all_finish():
    with ThreadPoolExecutor() as threads:
        results = threads.map(lambda _: run(shard(lambda part, state: sum(part)), range(10), max_rounds=3), range(3))
        assert [result.total for result in results] == [45] * 3


def test_a_large_strided_array_and_a_large_state_arrive_whole():
    data, state = np.arange(6_000_000).reshape(-1, 6)[::-1, ::2], np.arange(400_000)
    result = run(shard(lambda part, state: [part + state[-1]]), data, state, shards=3)
    np.testing.assert_array_equal(np.concatenate(result.total), data + 399_999)


def test_shards_in_one_actor_share_neither_state_nor_answers_with_each_other_or_the_caller():
    scratch, data, start = np.zeros(1), np.arange(8.0), np.array([100.0])

    def step(part, state):
        state += part.sum()
        part[:] = 0
        scratch[:] = state
        return scratch

    result = run(shard(step), data, start, np.ndarray.__iadd__, lambda state, total: (state, False), shards=4)
    assert (result.total, start, data.sum()) == (428, 100, 28)


def test_one_parquet_file_is_read_by_the_workers_in_even_parts(tmp_path, monkeypatch):
    pq.write_table(pa.table({"x": range(10)}), tmp_path / "one.parquet")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(pq, "ParquetFile")
    result = run(shard(lambda part, state: [part["x"].to_pylist()]), ["one.parquet"], shards=3)
    assert result.total == [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]]
    with pytest.raises(FileNotFoundError, match=r"no Parquet file at .*two\.parquet"):
        run(shard(), "two.parquet")


@pytest.mark.parametrize("where", ["build", "step"])
def test_only_a_lost_shard_is_built_and_stepped_again(where, tmp_path):
    note, totals = diary(tmp_path / "diary"), []

    def build(part):
        if note(f"build {part[0]}") == 1 and (where, part[0]) == ("build", 3):
            os._exit(1)

    def step(part, state):
        if note(f"step {part[0]} {state}") == 1 and (where, part[0], state) == ("step", 3, 1):
            os._exit(1)
        return part

    def update(state, total):
        totals.append(total)
        return state + 1, False

    run(shard(step, build), list(range(6)), update=update, shards=2, max_rounds=3)
    assert totals == [list(range(6))] * 3
    once = ["build 0", "build 3", *(f"step {first} {state}" for first in (0, 3) for state in range(3))]
    again = ["build 3", "step 3 1"] if where == "step" else ["build 3"]
    assert sorted((tmp_path / "diary").read_text().splitlines()) == sorted(once + again)


def test_a_death_in_every_round_is_survived(tmp_path):
    note = diary(tmp_path / "diary")
    cls = shard(lambda part, state: os._exit(1) if 0 in part and note(str(state)) == 1 else sum(part))
    assert run(cls, range(10), max_rounds=3, max_restarts=1).total == 45


@pytest.mark.parametrize(("options", "deaths"), [({}, 4), ({"max_restarts": 0}, 1)])
def test_a_shard_that_dies_every_time_ends_the_run(options, deaths, tmp_path):
    note = diary(tmp_path / "diary")
    cls = shard(lambda part, state: part == [1] and note("died") and os._exit(7))
    with pytest.raises(ActorDiedError, match=r"lost shard 1\b.*max_restarts.*exited with code 7"):
        run(cls, [0, 1], shards=2, **options)
    assert (tmp_path / "diary").read_text() == "died\n" * deaths


@pytest.mark.parametrize("where", ["build", "step"])
def test_an_exception_is_raised_without_a_retry_or_a_wait_for_busy_shards(where, tmp_path, capsys):
    note = diary(tmp_path / "diary")

    def fail(part, state=None):
        time.sleep(1000 * (part == [0]))
        raise KeyError(note("raised"))

    with pytest.raises(KeyError, match=r"Shard\.\w+ raised KeyError: 1") as caught:
        run(shard(**{where: fail}), [0, 1], shards=2)
    assert isinstance(caught.value, RemoteError)
    del caught
    assert "never read" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"combine": lambda a, b: 1 / 0}, ZeroDivisionError, "by zero"),
        ({"update": lambda state, total: np.zeros((2, 1))}, TypeError, r"a pair, \(state, done\), not ndarray"),
        ({"state": threading.Lock()}, RemoteSerializeError, "lock"),
        ({"data": [1, threading.Lock()]}, RemoteSerializeError, "lock"),
        ({"data": {"a": 1}}, TypeError, "not dict"),
        ({"cls": dict}, TypeError, "a class with a step method"),
        ({"cls": type("Lazy", (), {"step": lambda self, state: (yield)})}, TypeError, "must return its answer"),
        ({"combine": None}, TypeError, "combine must be a function"),
        ({"shards": 0}, ValueError, "shards must be 1 or more"),
        ({"max_rounds": 1.5}, TypeError, "max_rounds must be a whole number"),
        ({"num_gpus": 1}, TypeError, "Did you mean 'n_gpu'"),
        ({"detached": True}, ValueError, "end with it"),
    ],
)
def test_a_mistake_in_the_call_is_named(arguments, error, text):
    with pytest.raises(error, match=text):
        run(**{"cls": shard(), "data": [1, 2], "shards": 2} | arguments)


def test_ctrl_c_ends_actors_that_are_in_mid_step(tmp_path):
    note, main = diary(tmp_path / "diary"), threading.get_ident()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor() as threads, pytest.raises(KeyboardInterrupt):
            threads.submit(lambda: until((tmp_path / "diary").exists) and signal.pthread_kill(main, signal.SIGINT))
            run(shard(lambda part, state: note("busy") and time.sleep(1000)), [0, 1])
    finally:
        signal.signal(signal.SIGINT, handler)


def test_a_checkpoint_goes_on_with_more_rounds_or_other_shards_and_a_finished_one_runs_nothing(tmp_path):
    def update(state, total):
        return [*state, total], len(state) == 3

    options = {"data": range(4), "state": [], "update": update, "checkpoint": tmp_path / "new" / "run"}
    cls, broken = shard(lambda part, state: sum(part) * len(state)), shard(build=lambda part: 1 / 0)
    stopped = run(cls, max_rounds=2, **options)
    assert run(broken, max_rounds=2, **options) == stopped
    finished = run(cls, max_rounds=9, shards=1, **options)
    assert (finished.state, finished.rounds, finished.converged) == ([0, 6, 12, 18], 4, True)
    assert run(broken, max_rounds=9, **options) == finished


@pytest.mark.parametrize("source", ["array", "parquet"])
def test_a_checkpoint_refuses_data_that_differs_only_in_two_rows_order(source, tmp_path):
    def data(values):
        plain = {"compression": "none", "use_dictionary": False}  # so that the footer stays the same
        pq.write_table(pa.table({"x": values}), tmp_path / "x.parquet", **plain)
        return np.array(values) if source == "array" else tmp_path / "x.parquet"

    cls, path = shard(lambda part, state: len(part)), tmp_path / "run"
    run(cls, data([1, 2, 3, 4]), checkpoint=path, shards=1)
    stored = path.read_bytes()
    with pytest.raises(ValueError, match="was made from other data"):
        run(cls, data([1, 3, 2, 4]), checkpoint=path, shards=1)
    assert path.read_bytes() == stored
    assert run(cls, data([1, 2, 3, 4]), state=50, checkpoint=path, shards=1, max_rounds=2).state == 2


PROGRAM = """
    import dataclasses, os, sys
    import remote

    @dataclasses.dataclass
    class State:
        totals: list

    class Shard:
        def __init__(self, part):
            self.letters = sum(len(word) for words in part for word in words)

        def step(self, state):
            return self.letters * (len(state.totals) + 1)

    def update(state, total):
        print(isinstance(state, State), total, flush=True)
        if total == int(sys.argv[1]):
            os.kill(os.getpid(), 9)
        return State([*state.totals, total]), len(state.totals) == 3

    remote.connect(cpu_num=1)
    data = [{"a", "bb", "ccc"}, {"d", "e", "f", "g"}]
    print(remote.iterate(Shard, data, State([]), combine=int.__add__, update=update, checkpoint="run").state)
"""


def test_a_killed_program_goes_on_from_its_last_round_with_its_own_classes(tmp_path):
    with contextlib.closing(Machine(tmp_path)) as machine:
        killed = machine.script(PROGRAM, 30, check=False, env={"PYTHONHASHSEED": "1"})
        assert (killed.returncode, killed.stdout) == (-9, "True 10\nTrue 20\nTrue 30\n")
        again = machine.script(PROGRAM, 0, env={"PYTHONHASHSEED": "2"})
        assert again.stdout == "True 30\nTrue 40\nState(totals=[10, 20, 30, 40])\n"
        assert "goes on after round 2" in again.stderr


def test_an_actor_that_freezes_after_its_last_answer_does_not_outlive_the_run(monkeypatch):
    def freeze(state, pid):
        os.kill(pid, signal.SIGSTOP)
        return psutil.Process(pid), True

    monkeypatch.setattr(shutdown, "_EXIT_S", 0)
    assert not is_running(run(shard(lambda part, state: os.getpid()), [1], update=freeze, shards=1).state)
