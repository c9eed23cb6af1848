"""Operators and `with` on handles, where they must differ from an object's. `tests/differential` has the rest."""

import asyncio
import math
import signal
import threading

import pytest

import remote
from remote.exceptions import RemoteSerializeError
from tests.support.probe import Probe
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("embedded")


def test_equality_stays_that_of_handles_and_operators_work_in_other_processes():
    @remote.remote_class(n_cpu=0)
    class Number:
        value = 1

        def __eq__(self, other):
            return True

        def __iadd__(self, other):
            self.value += other
            return self

    def add_one(number):
        same = number
        number += 1
        return number is same

    number, other = Number(), Number()
    assert number != other and number == number and len({number, other}) == 2
    assert Probe().run(add_one, number) and number.value == 2


def test_exit_runs_even_if_a_value_cannot_make_the_journey():
    @remote.remote_class(n_cpu=0)
    class Context:
        def __init__(self):
            self.ends, self.gives_lock = [], False

        def __enter__(self):
            return threading.Lock() if self.gives_lock else None

        def __exit__(self, kind, error, traceback):
            self.ends.append(kind.__name__)

    class Unloadable(Exception):
        def __reduce__(self):
            return int, ("not a number",)

    class Unpicklable(KeyError):
        def __reduce__(self):
            raise TypeError("never")

    context = Context()
    for kind in (Unloadable, Unpicklable):
        with pytest.raises(kind), context:
            raise kind()
    context.gives_lock = True
    with pytest.raises(RemoteSerializeError, match="__enter__"), context:
        pytest.fail("the block ran")
    assert context.ends == ["RemoteDeserializeError", "KeyError", "RemoteSerializeError"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_context_is_left_if_its_caller_was_interrupted_while_entering(tmp_path, is_async):
    begun, gate = tmp_path / "begun", tmp_path / "gate"

    @remote.remote_class(n_cpu=0)
    class Context:
        def __init__(self):
            self.events = []

        def __enter__(self):
            begun.touch()
            until(gate.exists)
            self.events.append("entered")

        def __exit__(self, kind, error, traceback):
            self.events.append(kind.__name__)

        async def __aenter__(self):
            self.__enter__()

        async def __aexit__(self, *reason):
            self.__exit__(*reason)

    async def enter():
        async with context:
            pytest.fail("the block ran")

    def interrupt():
        until(begun.exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    context = Context()
    if is_async:
        with pytest.raises(asyncio.TimeoutError):
            asyncio.run(asyncio.wait_for(enter(), 0.05))
    else:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt), context:
            pytest.fail("the block ran")
    gate.touch()
    until(lambda: context.events == ["entered", "CancelledError" if is_async else "KeyboardInterrupt"])


def test_conversions_are_forwarded_and_reversed_is_the_classs_own():
    class Reading:
        def __index__(self):
            return 1

        def __float__(self):
            return 1.5

        def __round__(self, digits=None):
            return f"rounded to {digits}"

        def __len__(self):
            return 2

        def __getitem__(self, key):
            return {"a": 1, "b": 2}.get(key)

        def __reversed__(self):
            yield from "ba"

    def uses(reading):
        return "xy"[reading], int(reading), math.sqrt(reading), round(reading, 2), list(reversed(reading))

    assert uses(remote.remote_class(n_cpu=0)(Reading)()) == uses(Reading())
