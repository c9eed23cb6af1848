"""Pickles the calls that are submitted to an executor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

from remote.calls.items import PLAIN_TYPES
from remote.calls.pickling import definitions, values
from remote.calls.pickling.values import Payload
from remote.client.inputs import ArgumentPickler
from remote.client.payloads import pickled, with_results
from remote.parallel.shared_function import pickle_shared
from remote.shipping import project
from remote.shipping.state.pickling import Reference

_REMEMBERED_FUNCTIONS = 64


class SubmitPickler:
    """A function that travels by its name is pickled only once, since that takes longer than the rest of a call."""

    def __init__(self) -> None:
        self._pickle_named = functools.lru_cache(_REMEMBERED_FUNCTIONS)(pickle_shared)

    def dump(self, function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Payload:
        """Return the arguments for `Tasks.call`. Futures among them are waited for."""
        if PLAIN_TYPES.issuperset(map(type, (*args, *kwargs.values()))) and _travels_by_name(function):
            body, attached = self._pickle_named(function, name)
            return values.dump_builtins(((Reference(values.load_in_band, body), args, kwargs), {})), attached
        what = f"the function {name}, or an argument of it,"
        payload = pickled(values.dump_arguments, what, (function, args, kwargs), {}, ArgumentPickler)
        return with_results(name, payload, for_pool=True)


def _travels_by_name(function: Any) -> bool:
    if type(function) not in (FunctionType, BuiltinFunctionType) or values.modules_sent_by_value():
        return False
    return definitions.is_importable(function) or project.main_namespace().get(function.__qualname__) is function
