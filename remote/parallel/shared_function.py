"""Pickling a function of which many calls each get a copy."""

from __future__ import annotations

from typing import Any

from remote.calls.pickling import singletons, values
from remote.calls.pickling.values import Payload
from remote.client.output import notice
from remote.client.payloads import pickled
from remote.shipping.state import mutability
from remote.shipping.state.pickling import CallPickler

_warned_about: set[str] = set()


def pickle_shared(function: object, name: str) -> Payload:
    """Pickle the function, and warn once if a random generator is copied with it, as from a closure or an object."""
    picklers: list[CallPickler] = []

    def make(*args: Any) -> CallPickler:
        picklers.append(CallPickler(*args))
        return picklers[-1]

    payload = pickled(values.dump_in_band, f"the function {name}", function, make)
    parts = (part for _, part in picklers[-1].memo.copy().values())
    if name not in _warned_about and any(map(_is_copied_generator, parts)):
        _warned_about.add(name)
        notice(
            f"the function {name} holds a random generator. Its calls get copies, so they draw the same numbers. "
            "For different ones, pass each call a seed and make the generator in the call"
        )
    return payload


def _is_copied_generator(value: object) -> bool:
    """A library's own generator, such as that of `random`, travels by its name."""
    return mutability.is_random_generator(value) and not singletons.name_of(value)
