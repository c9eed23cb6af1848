"""xoscar wants a subclass of its own, which its processes can import."""

import xoscar

from benchmarks.subject import Subject


class XoscarSubject(Subject, xoscar.Actor):
    pass
