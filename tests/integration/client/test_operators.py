"""Operators and `with` on handles, where they must differ from an object's. `tests/differential` has the rest."""

import threading

import pytest

import remote
from remote.exceptions import RemoteSerializeError
from tests.support.probe import Probe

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
