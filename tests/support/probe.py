"""An actor that does what a test tells it to. It lives apart from the tests so that starting one imports little."""

import os
import time

import remote


def hold(gate):
    """Say that the call has begun, in `<gate>.reached`, and block until the file `gate` exists."""
    gate.with_suffix(".reached").touch()
    while not gate.exists():
        time.sleep(0.005)
    return "released"


def reached(gate):
    return gate.with_suffix(".reached").exists()


@remote.remote_class(n_cpu=0)
class Probe:
    def __init__(self, epitaph=None):
        self.epitaph, self.seen = epitaph, []

    def echo(self, value):
        return value

    def note(self, value):
        self.seen.append(value)
        return value

    def run(self, function, *args):
        return function(*args)

    def pid(self):
        return os.getpid()

    def __del__(self):
        if self.epitaph:
            self.epitaph.write_text(repr(self.seen))


LazyProbe = remote.remote_class(wait=False)(Probe)
