"""`remote.cancel` on the calls of remote functions, on a cluster of 8 CPUs."""

import os
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

import remote
from remote.parallel.functions import dispatcher, future
from remote.parallel.pools import pool_actor, work_queue
from tests.support import cancel_subject as subject
from tests.support.probe import hold, reached
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("embedded")

ALONE = {"n_cpu": 8}
THREADS = {"n_cpu": 8, "max_concurrency": 3}
"""With either set of options there is room for only one process."""


@pytest.fixture(autouse=True)
def slow_machine_allowed(monkeypatch):
    monkeypatch.setattr(future, "_CANCEL_S", 30)
    monkeypatch.setattr(dispatcher, "IDLE_S", 30)


def pid(options):
    return remote.remote_function(os.getpid, **options)().get(timeout=30)


def cleaned(gate):
    return gate.with_suffix(".cleaned").exists()


@pytest.mark.parametrize("function", [subject.sleep, subject.spin, subject.sleep_async, subject.spin_async])
@pytest.mark.parametrize("options", [ALONE, THREADS], ids=["alone", "threads"])
def test_a_running_call_is_interrupted_and_its_process_lives_on(function, options, tmp_path):
    before, gate = pid(options), tmp_path / "gate"
    running = remote.remote_function(function, retries=2, **options)(gate)
    until(lambda: reached(gate))
    assert remote.cancel(running) and running.cancelled() and cleaned(gate)
    with pytest.raises(CancelledError):
        running.get()
    assert pid(options) == before


def test_the_other_calls_in_the_process_go_on(tmp_path):
    held = remote.remote_function(hold, **THREADS)
    other, running = held(tmp_path / "other"), held(tmp_path / "gate")
    until(lambda: reached(tmp_path / "gate") and reached(tmp_path / "other"))
    assert remote.cancel(running, force=True)
    (tmp_path / "other").touch()
    assert other.get(timeout=30) == "released"


@pytest.mark.parametrize("function", [subject.sleep_in_generator, subject.sleep_in_async_generator])
@pytest.mark.parametrize("options", [THREADS, ALONE], ids=["threads", "alone"])
def test_a_running_generator_is_interrupted_and_its_reader_is_told(function, options, tmp_path):
    before, gate = pid(options), tmp_path / "gate"
    stream = remote.remote_function(function, **options)(gate)
    assert next(stream) == "first"
    with ThreadPoolExecutor() as threads:
        reader = threads.submit(list, stream)
        until(lambda: reached(gate))
        assert remote.cancel(stream) and stream.cancelled() and cleaned(gate)
        assert isinstance(reader.exception(30), CancelledError)
    with pytest.raises(CancelledError):
        next(stream)
    assert pid(options) == before


def test_a_stream_that_has_ended_is_not_cancelled():
    stream = remote.remote_function(lambda: (yield 1), **ALONE)()
    assert list(stream) == [1] and not remote.cancel(stream) and list(stream) == []


@pytest.mark.parametrize("victim", ["running", "unstarted"])
def test_only_the_cancelled_call_of_a_batch_is_affected(victim, tmp_path, monkeypatch):
    monkeypatch.setattr(pool_actor, "_TIMEOUT_S", 600)
    monkeypatch.setattr(work_queue.BatchSizer, "note", lambda sizer, *_: setattr(sizer, "size", 100))
    held = remote.remote_function(hold, **ALONE)
    gates = {name: tmp_path / name for name in ("first", "before", "running", "unstarted", "after")}
    first = held(gates["first"])
    until(lambda: reached(gates["first"]))
    batch = {name: held(gate) for name, gate in gates.items() if name != "first"}
    for name in gates.keys() - {"running"}:
        gates[name].touch()
    until(lambda: reached(gates["running"]))
    were_sent = [call.running() for call in batch.values()]
    is_cancelled = remote.cancel(batch.pop(victim))
    gates["running"].touch()
    assert all(were_sent) and is_cancelled
    assert remote.gather([first, *batch.values()]) == ["released"] * 4
    assert reached(gates["unstarted"]) == (victim == "running")


def test_a_call_that_catches_the_interruption_can_be_interrupted_again_and_keeps_its_result(tmp_path, monkeypatch):
    monkeypatch.setattr(future, "_CANCEL_S", 0)
    running = remote.remote_function(subject.catch, **ALONE)(tmp_path / "gate", 2)
    for name in ("gate0", "gate1"):
        until(lambda name=name: reached(tmp_path / name))
        assert not remote.cancel(running)
    assert running.get(timeout=30) == "caught"


def test_a_call_that_waits_for_a_map_is_interrupted(tmp_path):
    running = remote.remote_function(subject.wait_for_map, **ALONE)(tmp_path / "gate")
    until(lambda: reached(tmp_path / "gate"))
    assert remote.cancel(running) and cleaned(tmp_path / "gate")


def test_force_ends_a_generator_that_ignores_the_interruption(tmp_path):
    before, stream = pid(ALONE), remote.remote_function(subject.ignore_in_generator, **ALONE)(tmp_path / "gate")
    with ThreadPoolExecutor() as threads:
        reader = threads.submit(list, stream)
        until(lambda: reached(tmp_path / "gate"))
        assert remote.cancel(stream, force=True)
        assert isinstance(reader.exception(30), CancelledError)
    assert pid(ALONE) != before
