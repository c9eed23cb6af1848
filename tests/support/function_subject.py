"""Remote functions. They live apart from the tests so that starting their process imports little."""

import threading

import remote

_lock = threading.Lock()


@remote.remote_function
def scale(number, by=2):
    return number * by


@remote.remote_function
def invert(number):
    return 1 / number


@remote.remote_function
def locked():
    with _lock:
        return "a module's lock need not be sent"


@remote.remote_function
def factorial(number):
    return number * factorial(number - 1).get() if number > 1 else 1


@remote.remote_function
async def later(value):
    return value


@remote.remote_function
def count(limit, closed=None):
    try:
        yield from range(limit)
    finally:
        if closed:
            closed.touch()


@remote.remote_function
async def count_later(limit):
    import asyncio

    for number in range(limit):
        await asyncio.sleep(0)
        yield number
