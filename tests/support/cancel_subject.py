"""Functions that run until they are interrupted. They live apart from the tests so that their process imports little.

Each takes a gate, as `hold` does, and notes in `<gate>.cleaned` that it has cleaned up.
"""

import asyncio
import contextlib
import time

import remote
from tests.support.probe import hold


@contextlib.contextmanager
def _running(gate):
    try:
        gate.with_suffix(".reached").touch()
        yield
    finally:
        gate.with_suffix(".cleaned").touch()


def sleep(gate):
    with _running(gate):
        time.sleep(600)


def spin(gate):
    with _running(gate):
        while True:
            pass


async def sleep_async(gate):
    with _running(gate):
        await asyncio.sleep(600)


async def spin_async(gate):
    spin(gate)


def sleep_in_generator(gate):
    yield "first"
    sleep(gate)


async def sleep_in_async_generator(gate):
    yield "first"
    await sleep_async(gate)


def wait_for_map(gate):
    try:
        remote.remote_function(hold, n_cpu=0).map([gate])
    finally:
        gate.with_suffix(".cleaned").touch()


def catch(gate, times):
    """Catches so many interruptions, and then returns."""
    for number in range(times):
        with contextlib.suppress(KeyboardInterrupt):
            sleep(gate.with_name(f"{gate.name}{number}"))
    return "caught"


def ignore_in_generator(gate):
    while True:
        with contextlib.suppress(KeyboardInterrupt):
            sleep(gate)
    yield
