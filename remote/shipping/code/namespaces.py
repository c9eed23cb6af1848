"""A script's namespace in other processes: one dict for each script, which all its functions there share.

A random *token* identifies each script and each of its classes. The pickles that `state/pickling.py` makes name the
`find_` functions of this module, and the master stores some of those pickles.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

from remote.calls.pickling import definitions
from remote.shipping import project

Key = tuple[str, str]
"""The token of a script's namespace or of a class, and a name in it."""
SHELL = ""
"""The name in the key of a class's *shell*, which is the class itself without its attributes."""

by_token: dict[str, dict[str, Any]] = {}
arriving: dict[Key, Callable[[], None]] = {}
"""While an update is applied, the function that loads each outstanding value, since one may be needed early."""
_tokens: dict[int, str] = {}


def token_of(namespace: dict[str, Any]) -> str | None:
    """Return the token of a script's namespace, or None if these are not a script's globals."""
    token = _tokens.get(id(namespace))
    if token is None and namespace.get("__name__") == "__main__" and definitions.COPIED not in namespace:
        token = adopt(os.urandom(12).hex(), namespace)
    return token


def main_token() -> str:
    return token_of(project.main_namespace()) or ""


def adopt(token: str, namespace: dict[str, Any]) -> str:
    by_token[token], _tokens[id(namespace)] = namespace, token
    return token


def find_namespace(token: str) -> dict[str, Any]:
    if token not in by_token:
        adopt(token, {"__name__": "__main__"})
    return by_token[token]


def find_global(token: str, name: str) -> Any:
    _require((token, name))
    return by_token[token][name]


def find_class(token: str) -> type:
    _require((token, SHELL))
    cls: type | None = definitions.known(token)
    if cls is None:
        raise LookupError("a class of the script could not be loaded earlier")
    return cls


def find_module_globals(name: str) -> dict[str, Any]:
    return vars(importlib.import_module(name))


def find_in_module(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _require(key: Key) -> None:
    if load := arriving.get(key):
        load()
