"""`remote.cancel` stops the call that it is given, and nothing else."""

import asyncio
import concurrent.futures
import ctypes
import random
import threading
import time

import pytest

import remote
from remote.exceptions import ActorDiedError
from tests.support.probe import LazyProbe, Probe, hold, reached
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("embedded")


def make(kind):
    """Return an actor that runs its calls in turn, on threads or as tasks."""

    class Worker:
        def __init__(self):
            self.cleaned = []

        def run(self, function, *args):
            return function(*args)

        def guarded(self, marker, function, *args):
            try:
                marker.touch()
                function(*args)
            finally:
                self.cleaned.append(marker.name)

    class AsyncWorker(Worker):
        async def guarded(self, marker, function, *args):
            try:
                marker.touch()
                await function(*args)
            finally:
                self.cleaned.append(marker.name)

    cls, concurrency = {"in turn": (Worker, 1), "threads": (Worker, 3), "tasks": (AsyncWorker, 3)}[kind]
    return remote.remote_class(n_cpu=0, wait=False, max_concurrency=concurrency)(cls)()


def assert_cancelled(future):
    with pytest.raises(concurrent.futures.CancelledError):
        future.get(timeout=30)
    assert future.cancelled() and remote.cancel(future)


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


KINDS = pytest.mark.parametrize("kind", ["in turn", "threads", "tasks"])


@KINDS
def test_a_running_call_is_interrupted_and_the_actor_lives_on(kind, tmp_path, gate):
    def spin():
        while True:
            pass

    def doze():
        while True:
            time.sleep(0.001)

    other, actor = Probe(), make(kind)
    ways = {"sleep": (time.sleep, 600), "loop": (spin,), "short sleeps": (doze,)}
    ways["another actor"] = (lambda: other.run(hold, gate),)
    if kind == "tasks":
        ways["await"] = asyncio.sleep, 600
    if kind != "threads":
        ways["lock"] = (lambda: threading.Event().wait(),)
    for name, call in ways.items():
        future = actor.guarded(tmp_path / name, *call)
        until(lambda name=name: reached(gate) if name == "another actor" else (tmp_path / name).exists())
        remote.cancel(future)
        assert_cancelled(future)
    assert actor.cleaned == list(ways)


@KINDS
def test_an_interrupt_never_hits_another_call(kind):
    def work(seconds, value):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            pass
        return value

    actor, rng = make(kind), random.Random(0)
    for number in range(40):
        target = actor.run(work, rng.uniform(0, 0.015), "target")
        others = [actor.run(work, 0.002, number) for _ in range(3)]
        concurrent.futures.wait([target], rng.uniform(0, 0.005))
        remote.cancel(target)
        assert remote.gather(others, timeout=30) == [number] * 3
        remote.wait([target], timeout=30)
        assert target.cancelled() or target.get_nowait() == "target"


@KINDS
def test_xparls_own_code_is_not_interrupted(kind, gate):
    class SlowToLoad:
        def __reduce__(self):
            return hold, (gate,)

    def sleep_after(loaded):
        gate.with_suffix(".loaded").write_text(loaded)
        time.sleep(600)

    actor = make(kind)
    future = actor.run(sleep_after, SlowToLoad())
    until(lambda: reached(gate))
    assert not remote.cancel(future) and not future.done()
    gate.touch()
    assert_cancelled(future)
    assert actor.run(abs, -1).get() == 1


def test_a_waiting_call_is_dropped_even_by_force_and_a_finished_one_keeps_its_result(gate):
    probe = LazyProbe()
    running, dropped, forced, kept = probe.run(hold, gate), probe.note(1), probe.note(2), probe.note(3)
    until(lambda: reached(gate))
    remote.cancel(dropped)
    remote.cancel(forced, force=True)
    assert_cancelled(dropped)
    assert_cancelled(forced)
    gate.touch()
    assert remote.gather([running, kept]) == ["released", 3]
    assert not remote.cancel(kept) and not remote.cancel(kept, force=True) and kept.get() == 3 and probe.seen == [3]


def test_a_method_may_catch_the_interrupt_and_return(tmp_path):
    def best_so_far():
        try:
            (tmp_path / "started").touch()
            time.sleep(600)
        except KeyboardInterrupt:
            return "partial"

    future = LazyProbe().run(best_so_far)
    until((tmp_path / "started").exists)
    assert not remote.cancel(future) and future.get(timeout=30) == "partial"


def test_force_ends_an_actor_that_holds_the_gil(tmp_path):
    def freeze():
        (tmp_path / "started").touch()
        ctypes.PyDLL(None).sleep(600)

    probe = LazyProbe()
    future, later = probe.run(freeze), probe.echo(1)
    until((tmp_path / "started").exists)
    assert remote.cancel(future, force=True)
    assert_cancelled(future)
    with pytest.raises(ActorDiedError, match="cancel a call by force"):
        later.get()


def test_a_standard_future_cancels_itself_and_other_things_are_refused():
    future = concurrent.futures.Future()
    assert remote.cancel(future) and future.cancelled()
    with pytest.raises(TypeError, match="takes one future"):
        remote.cancel([future])
