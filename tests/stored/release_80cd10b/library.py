"""A module of the user's program. The samples name what is here, so add to it, but change nothing."""

import remote


@remote.remote_class
class Counter:
    def __init__(self, count):
        self.count = count
        self.length = len

    def add(self, step):
        self.count += step
        return self.count


@remote.remote_class
class Doubler(Counter._original):
    def add(self, step):
        return super(Doubler, self).add(2 * step)  # noqa: UP008
