"""Putting wrappers in the place of Python's built-in file functions, wherever the standard library holds them."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

_HOLDERS = ("builtins", "io", "os", "pathlib", "pathlib._local", "pathlib._os")
_EARLY_HOLDERS = ("_io", "posix", "bz2", "dbm.dumb", "glob", "tarfile", "tempfile", "tokenize")
"""The import system's own modules, and those that keep a function from their import, which may be past."""
_CAPABILITIES = ("supports_fd", "supports_dir_fd", "supports_follow_symlinks", "supports_effective_ids")


class _Builtin:
    """A callable that, like a function in C, does not become a method when a class holds it."""

    def __init__(self, wrapper: Callable[..., Any], original: Any) -> None:
        functools.update_wrapper(self, original, updated=())
        self._wrapper = wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__  # type: ignore[attr-defined, no-any-return]


def replace(wrappers: Mapping[Any, Callable[..., Any]], everywhere: bool) -> Callable[[], None]:
    """Replace each key of `wrappers` by its value, and return a function that puts the originals back."""
    by_id = {id(original): _Builtin(wrapper, original) for original, wrapper in wrappers.items()}
    holders: list[Any] = [sys.modules[name] for name in _HOLDERS + _EARLY_HOLDERS * everywhere if name in sys.modules]
    holders += filter(None, [getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)])  # Python 3.10 has this.
    names = {original.__name__ for original in wrappers}
    if everywhere:
        names |= {"bltn_open", "_builtin_open"}
        holders += filter(None, [getattr(sys.modules.get("glob"), "_StringGlobber", None)])  # Python 3.13 added this.
    replaced = []
    for holder in holders:
        for name in names & vars(holder).keys():
            value = vars(holder)[name]
            if wrapper := by_id.get(id(value.__func__ if type(value) is staticmethod else value)):
                replaced.append((holder, name, value))
                setattr(holder, name, wrapper)
    for capable in (getattr(os, name) for name in _CAPABILITIES):
        capable.update([by_id[id(function)] for function in wrappers if function in capable])

    def restore() -> None:
        for holder, name, value in replaced:
            setattr(holder, name, value)

    return restore
