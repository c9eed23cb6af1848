"""Copying the client's warning filters to a new actor."""

from __future__ import annotations

import builtins
import re
import warnings
from typing import Any

Filter = tuple[Any, ...]


class _NamedCategory(type):
    """Stands for a library's category of warnings, so that the library need not be imported for its filter."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any((base.__module__, base.__name__) == (cls.__module__, cls.__name__) for base in other.__mro__)


def capture() -> list[Filter]:
    return list(_by_plain_form())


def apply(filters: list[Filter]) -> None:
    present = _by_plain_form()
    if list(present) != filters:
        warnings.resetwarnings()
        warnings.filters.extend(present.get(plain) or _from_plain(*plain) for plain in filters)  # type: ignore[attr-defined]


def _by_plain_form() -> dict[Filter, Filter]:
    """Patterns are sent as text and flags. Compiling one costs a new actor memory, and it has most of them already."""
    found = {}
    for action, message, categories, module, line in list(warnings.filters):
        patterns = [(each.pattern, each.flags) if isinstance(each, re.Pattern) else each for each in (message, module)]
        for category in categories if isinstance(categories, tuple) else [categories]:
            plain = action, patterns[0], (category.__module__, category.__name__), patterns[1], line
            found[plain] = action, message, category, module, line
    return found


def _from_plain(action: str, message: Any, name: tuple[str, str], module: Any, line: int) -> Filter:
    category = getattr(builtins, name[1], None) if name[0] == "builtins" else None
    message, module = (re.compile(*each) if type(each) is tuple else each for each in (message, module))
    return action, message, category or _NamedCategory(name[1], (Warning,), {"__module__": name[0]}), module, line
