"""`remote.timeline`, on a cluster of 8 CPUs."""

import json
import os
import time
from collections import Counter
from itertools import pairwise

import pytest

import remote
from remote.client import call_log
from remote.exceptions import ActorDiedError
from tests.support import cancel_subject, function_subject
from tests.support.pool_subject import Hand, die
from tests.support.probe import hold, reached
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("embedded")


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.setattr("remote.client.timeline.trace._ANSWER_S", 30)
    call_log.batches.clear()
    call_log.methods.clear()

    def write():
        remote.timeline(tmp_path / "trace.json")
        return json.loads((tmp_path / "trace.json").read_text())

    return write


def calls_in(trace):
    return [event for event in trace["traceEvents"] if event["ph"] == "X"]


def outcomes(trace):
    return Counter((call["name"], call["args"]["outcome"]) for call in calls_in(trace))


def test_each_call_of_a_function_is_there_with_its_outcome(trace, tmp_path):
    function_subject.invert.map(range(1000), return_exceptions=True)
    assert remote.gather([function_subject.later(1), function_subject.scale(1)]) == [1, 2]
    assert list(function_subject.count(2)) == [0, 1]
    sleeping = remote.remote_function(cancel_subject.sleep)(tmp_path / "gate")
    until(lambda: reached(tmp_path / "gate"))
    remote.cancel(sleeping)
    until(sleeping.cancelled)
    assert isinstance(remote.remote_function(die)(tmp_path / "deaths").exception(), ActorDiedError)
    found = outcomes(trace())
    assert found.pop(("count", "done")) >= 3
    others = ("invert", "failed"), ("later", "done"), ("scale", "done"), ("sleep", "cancelled"), ("die", "lost")
    assert found == {("invert", "done"): 999} | dict.fromkeys(others, 1)


def test_a_call_lasts_as_long_as_it_ran_and_lies_on_the_track_of_its_process(trace):
    def nap():
        began = time.monotonic()
        time.sleep(0.05)
        return os.getpid(), time.monotonic() - began

    began = time.monotonic()
    pid, inside_s = remote.remote_function(nap)().get()
    outside_s, written = time.monotonic() - began, trace()
    (call,) = calls_in(written)
    assert 0.999 * inside_s <= call["dur"] / 1e6 <= outside_s
    names = {event["name"]: event for event in written["traceEvents"] if event["ph"] == "M"}
    assert names["thread_name"]["args"]["name"].endswith(f"(pid {pid})") and names["thread_name"]["tid"] == call["tid"]
    assert "(worker " in names["process_name"]["args"]["name"] and names["process_name"]["pid"] == call["pid"]


def test_calls_that_overlap_in_one_process_get_rows_of_their_own(trace, tmp_path):
    held, gates = remote.remote_function(hold, n_cpu=8, max_concurrency=3), [tmp_path / name for name in "abc"]
    futures = list(map(held, gates))
    until(lambda: all(map(reached, gates)))
    for gate in gates:
        gate.touch()
    assert remote.gather(futures) + held.map(gates * 20) == ["released"] * 63
    calls = sorted(calls_in(trace()), key=lambda call: (call["tid"], call["ts"]))
    assert len(calls) == 63 and len({call["tid"] for call in calls}) == 3
    assert all(a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] + 1e-4 for a, b in pairwise(calls))


def test_pools_and_executors_are_there_after_they_have_closed(trace):
    with remote.Pool(Hand, 1) as pool, remote.Executor(1) as executor:
        assert pool.map("add", range(50)) == list(executor.map(abs, range(50)))
        assert executor.submit(round, 1.2).result() == 1
    assert outcomes(trace()) == {("Hand.add", "done"): 50, ("abs", "done"): 50, ("round", "done"): 1}


class Awaiting(Hand):
    async def unused(self):
        """This makes the actor run its calls on an event loop."""


@pytest.mark.parametrize(("cls", "concurrency"), [(Hand, 1), (Hand, 2), (Awaiting, 2)])
def test_every_call_of_a_method_is_there_however_quickly_they_came(cls, concurrency, trace):
    actor = remote.remote_class(cls, wait=False, max_concurrency=concurrency)()
    assert actor.add("no number").exception()
    assert remote.gather([actor.add(number) for number in range(2000)]) == list(range(2000))
    assert [actor.add(number).get() for number in range(300)] == list(range(300))
    assert outcomes(trace()) == {(f"{cls.__name__}.add", "done"): 2300, (f"{cls.__name__}.add", "failed"): 1}


def test_an_actor_that_ends_hands_in_its_last_times(trace):
    actor = remote.remote_class(Hand)()
    assert [actor.add(number) for number in range(500)] == list(range(500))
    del actor
    until(lambda: sum(entry.calls for entry in call_log.methods.read()[0]) == 500)
    assert outcomes(trace()) == {("Hand.add", "done"): 500}


def test_the_trace_and_a_notice_say_how_many_calls_were_dropped(trace, monkeypatch, capfd):
    assert trace()["traceEvents"] == []
    monkeypatch.setattr(call_log.batches, "limit_bytes", 20_000)
    function_subject.scale.map(range(3000))
    written = trace()
    dropped = written["otherData"]["dropped_calls"]
    assert 0 < dropped == 3000 - len(calls_in(written))
    assert all(
        f"lacks {dropped:,} older" in text for text in (written["traceEvents"][0]["name"], capfd.readouterr().err)
    )


def test_a_bad_path_is_an_error_that_loses_nothing(trace, tmp_path):
    function_subject.scale(1).get()
    with pytest.raises(FileNotFoundError, match="nowhere"):
        remote.timeline(tmp_path / "nowhere" / "trace.json")
    with pytest.raises(TypeError):
        remote.timeline(1)
    assert len(calls_in(trace())) == 1
