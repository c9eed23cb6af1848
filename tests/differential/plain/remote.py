"""Takes the library's place for a run at home: the decorator does nothing, and all work is done in this process."""

import concurrent.futures
import contextlib
import functools
import types


def connect(setup=None, **_):
    if setup:
        setup()


def remote_class(cls=None, **_):
    return cls or (lambda cls: cls)


class Executor(concurrent.futures.Executor):
    def __init__(self, max_workers, initializer=None, initargs=(), **_):
        if initializer:
            initializer(*initargs)

    def submit(self, function, /, *args, **kwargs):
        future = concurrent.futures.Future()
        future.set_result(function(*args, **kwargs))
        return future


def Pool(cls, size, args=(), **_):
    actor = cls(*args)
    pool = types.SimpleNamespace(map=lambda method, items: list(map(getattr(actor, method), items)))
    return contextlib.nullcontext(pool)


def group(cls, size, args=(), **_):
    return [cls(*args) for _ in range(size)]


def iterate(cls, data, state, *, combine, update, shards, **_):
    size = len(data) // shards
    parts, done = [cls(data[start : start + size]) for start in range(0, len(data), size)], False
    while not done:
        state, done = update(state, functools.reduce(combine, [part.step(state) for part in parts]))
    return types.SimpleNamespace(state=state)
