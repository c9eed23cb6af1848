"""Functions for the tests of shared values. They live apart from the tests so that starting one imports little."""

import os

import numpy as np

import remote
from remote.client import connect
from tests.support.probe import hold

LARGE = 1 << 17
"""An array of this many floats is stored on a worker."""


@remote.remote_function
def echo(value):
    return value


@remote.remote_function
def add(first, second):
    return first + second


@remote.remote_function
def ones(size=LARGE):
    return np.ones(size)


@remote.remote_function
def after(gate, value):
    hold(gate)
    if isinstance(value, Exception):
        raise value
    return value


@remote.remote_function
def spoil(array):
    """Give the sum, and then overwrite the array."""
    total = array.sum()
    array[:] = -1
    return total


@remote.remote_function(retries=1)
def noise(runs):
    """Give other numbers each time, and count the runs in a file."""
    with open(runs, "a") as file:
        file.write("x")
    return np.frombuffer(os.urandom(8 * LARGE), "u8").copy()


def owned():
    """The shared values that this process owns."""
    return connect.current_core().cluster.values.owner._state.values
