"""Check the class, arguments and options that a pool, an executor or a group is given for its actors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from remote.client.actor_definition import ActorDefinition
from remote.client.decorator import options_of, plain_class
from remote.options import actor_options as opts

_FOR_ONE_ACTOR = ("name", "detached", "max_restarts")


def define_actors(
    what: str, cls: type, given: Mapping[str, Any], args: object, kwargs: object = None, keeps: bool = True
) -> ActorDefinition:
    """`given` overrides the class's own options. Those that only a lone actor can have are not inherited."""
    if not isinstance(cls, type):
        raise TypeError(f"{what} takes a class, not {cls!r}. Options, such as n_gpu, are given to {what} by name")
    checked = opts.check(given)
    for name in _FOR_ONE_ACTOR:
        if checked.get(name):
            raise ValueError(f"{what} starts and ends its actors itself, so it does not take the option {name}")
    inherited = {name: value for name, value in options_of(cls).items() if name not in _FOR_ONE_ACTOR}
    options = opts.merge(inherited, checked)
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}. For one argument, write args=(value,)")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    return ActorDefinition(plain_class(cls), options, tuple(args), dict(kwargs or {}), keeps)
