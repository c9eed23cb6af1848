"""Giving each actor its own stream of random numbers, which is the same in every run if the script has set a seed."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import random
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from remote.calls.pickling import values
from remote.shipping import imports
from remote.shipping.environment import libraries


def _states() -> dict[str, Any]:
    states: dict[str, Any] = {"random": random.getstate()}
    if numpy_random := libraries.loaded("numpy.random"):
        states["numpy.random"] = numpy_random.get_state(legacy=False)
    if torch := libraries.loaded("torch"):
        states["torch"] = torch.get_rng_state()
    return states


def seeds() -> dict[str, bytes]:
    """Return a digest of each generator's state, without advancing it. An unseeded generator gives a random digest."""
    states = _states()
    if "torch" in states:
        states["torch"] = states["torch"].tolist()
    return {name: hashlib.sha256(values.dump_whole(state)).digest() for name, state in states.items()}


class RandomStreams:
    """Seeds an actor's generators. No other actor of the program has this `number`, which is the same in every run."""

    def __init__(self, digests: dict[str, bytes], number: str) -> None:
        self._digests, self._number = digests, number
        self._thread = threading.local()
        for name in ("numpy.random", "torch"):  # If the template imported these, all its forks would draw alike.
            if name not in digests and name in sys.modules:
                self._seed(name, sys.modules[name])
        for name in digests:
            imports.when_imported(name, functools.partial(self._seed, name))

    def _seed(self, name: str, library: Any) -> None:
        digest = self._digests.get(name)
        seed = hashlib.sha256(digest + self._number.encode()).digest() if digest else os.urandom(32)
        if name == "torch":
            library.manual_seed(int.from_bytes(seed[:8], "big") >> 1)
        else:
            library.seed(seed if name == "random" else memoryview(seed).cast("I").tolist())

    @contextlib.contextmanager
    def importing(self, module: ModuleType) -> Iterator[None]:
        """Undo a module's seeding on import, which would give every actor the same numbers."""
        if getattr(self._thread, "importing", False):
            yield
            return
        before, self._thread.importing = _states(), True
        try:
            yield
        finally:
            self._thread.importing = False
        for name in _states():
            library = sys.modules[name]
            if name in before:
                restore = {"random": "setstate", "numpy.random": "set_state", "torch": "set_rng_state"}[name]
                getattr(library, restore)(before[name])
            else:
                self._seed(name, library)
