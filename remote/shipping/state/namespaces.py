"""A script's globals in another process: one dict for each script, shared by all that comes from it.

The pickles that `script_globals.py` makes name the functions here, and the master stores some of them.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from remote.calls.pickling import definitions
from remote.shipping import project

Key = tuple[str, str]
"""The token of a script's namespace or of a class, and a name in it."""
SHELL = ""
"""The name of the key that stands for a class itself, without its attributes."""

by_token: dict[str, dict[str, Any]] = {}
arriving: dict[Key, Callable[[], None]] = {}
"""While an update is applied, how to load each value that is still to come. One may be needed out of turn."""
_tokens: dict[int, str] = {}


def token_of(namespace: dict[str, Any]) -> str | None:
    """None if these are not a script's globals."""
    token = _tokens.get(id(namespace))
    if token is None and namespace.get("__name__") == "__main__" and definitions.COPIED not in namespace:
        token = adopt(os.urandom(12).hex(), namespace)
    return token


def main_token() -> str:
    return token_of(project.namespace_of(sys.modules["__main__"])) or ""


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
