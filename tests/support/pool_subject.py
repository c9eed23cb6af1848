"""A class for pools. It lives apart from the tests so that starting one imports little."""

import os

from tests.support.probe import hold


class Hand:
    def __init__(self, offset=0, veto=None, epitaphs=None):
        self.offset, self.history, self.epitaphs, self.scratch = offset, [], epitaphs, []
        if veto and veto.exists():
            raise KeyError("vetoed")

    def add(self, number):
        return number + self.offset

    def run(self, job):
        """A number comes back as it is. A tuple is a function and its arguments."""
        return job[0](*job[1:]) if isinstance(job, tuple) else job

    def pid(self, _=None):
        return os.getpid()

    def reuse(self, number):
        self.scratch[:] = [number]
        return self.scratch

    def first(self, value):
        self.history.append(f"first {value}")

    def second(self, value):
        self.history.append(f"second {value}")

    def story(self, _):
        return self.history

    def stream(self, _):
        yield

    def __del__(self):
        if self.epitaphs:
            (self.epitaphs / f"{os.getpid()}.epitaph").touch()


def pid_after(gate):
    hold(gate)
    return os.getpid()


def tally(path):
    """Counts its calls in the file."""
    with path.open("a") as file:
        file.write(".")
    return path.stat().st_size


def die(path, times=1000):
    """Kills its actor the first so many times."""
    if tally(path) <= times:
        os._exit(7)
    return "survived"


def fail(error):
    raise error
