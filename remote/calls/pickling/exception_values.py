"""Pickles an exception that is passed as a value. Plain pickle gives `args` to a constructor that may refuse them."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from remote.exceptions import slot_values

_HEAP_TYPE = 1 << 9


def needs_rebuilding(kind: type[BaseException]) -> bool:
    """Whether the class has a constructor written in Python, and inherits its pickling from a built-in class."""
    own = [vars(base) for base in kind.__mro__ if base.__flags__ & _HEAP_TYPE]
    if any("__reduce__" in names or "__reduce_ex__" in names for names in own):
        return False
    return any(isinstance(getattr(kind, name), FunctionType) for name in ("__init__", "__new__"))


def reduce_exception(error: Any) -> Any:
    is_group = _builtin_base(type(error)).__name__ == "BaseExceptionGroup"
    required = (error.message, error.exceptions) if is_group else ()
    return _make, (type(error), *required), (error.args, slot_values(error), vars(error)), None, None, _fill


def _builtin_base(kind: Any) -> Any:
    while kind.__flags__ & _HEAP_TYPE:
        kind = kind.__base__
    return kind


def _make(kind: type[BaseException], *required: Any) -> Any:
    return _builtin_base(kind).__new__(kind, *required)


def _fill(error: Any, state: tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]) -> None:
    args, fields, attributes = state
    for name, value in {**fields, "args": args}.items():
        try:
            object.__setattr__(error, name, value)  # A frozen dataclass refuses `setattr`.
        except AttributeError:  # The attribute is read-only, and `__new__` has set it.
            pass
    if attributes and isinstance(type(error).__setstate__, FunctionType):
        error.__setstate__(attributes)
    else:
        vars(error).update(attributes)
