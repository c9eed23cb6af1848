"""Which values can change in place, and which are *plain*: made of containers that can be compared part by part."""

from __future__ import annotations

import dataclasses
import enum
import functools
import pathlib
import sys
import types
from typing import Any

from remote.shipping import imports, project

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...), object})
MOST_PARTS = 2000
"""A value with more parts is compared as a pickle, which is quicker than a walk."""

_DEFINITIONS = (type, types.ModuleType, types.BuiltinFunctionType, types.CodeType, enum.Enum, pathlib.PurePath)
_CONSTANT_MODULES = {"typing", "typing_extensions", "re", "datetime", "decimal", "fractions", "uuid", "__future__"}
_CONSTANT_TYPES = {
    "builtins.frozenset",
    "builtins.getset_descriptor",
    "builtins.member_descriptor",
    "logging.Logger",
    "numpy.dtype",
    "numpy.generic",
    "numpy.ufunc",
    "torch.device",
    "torch.dtype",
    "types.GenericAlias",
    "types.UnionType",
    "remote.client.handle.Handle",
}
_GENERATOR_TYPES = {
    "random.Random",
    "numpy.random._generator.Generator",
    "numpy.random.mtrand.RandomState",
    "torch._C.Generator",
}


@functools.lru_cache(maxsize=1024)
def _base_names(kind: type) -> set[str]:
    return {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}


@functools.lru_cache(maxsize=1024)
def _is_constant_type(kind: type) -> bool:
    named = kind.__module__ in _CONSTANT_MODULES or not _CONSTANT_TYPES.isdisjoint(_base_names(kind))
    return named or issubclass(kind, _DEFINITIONS)


def is_random_generator(value: Any) -> bool:
    kind: Any = type(value)
    return not _GENERATOR_TYPES.isdisjoint(_base_names(kind))


def is_constant(value: Any) -> bool:
    """Whether the value cannot change while it is the same object. Classes and modules are watched separately."""
    kind: Any = type(value)
    return kind in ATOMS or _is_constant_type(kind) or _is_frozen_array(value)


def _is_frozen_array(value: Any) -> bool:
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", ())
    if not issubclass(type(value), ndarray) or value.dtype.hasobject:
        return False
    while isinstance(value, ndarray):
        if value.flags.writeable:
            return False
        value = value.base
    return not isinstance(value, bytearray | memoryview)


def is_definition(value: Any) -> bool:
    """Whether the value is a module, a class, a function, or a descriptor such as a property."""
    return hasattr(type(value), "__get__") or issubclass(type(value), _DEFINITIONS[:3])


@functools.lru_cache(maxsize=1024)
def _keeps_state_in_dict(kind: type) -> bool:
    """Whether an instance's `__dict__` is all its state. A library's objects may keep caches and connections there."""
    if kind is types.SimpleNamespace or "argparse.Namespace" in _base_names(kind):
        return True
    own = kind.__module__ == "__main__" or kind.__module__ in imports.running or dataclasses.is_dataclass(kind)
    hooks = ("__reduce_ex__", "__reduce__", "__getstate__", "__new__")
    as_object = all(getattr(kind, name, None) is getattr(object, name, None) for name in hooks)
    return own and as_object and not any(vars(base).get("__slots__") for base in kind.__mro__)


def containers(value: Any) -> tuple[Any, dict[str, Any] | None] | None:
    """Return the container of the value's items and the dict of its attributes, or None if the value is not plain."""
    kind: Any = type(value)
    if kind in (dict, list, tuple):
        return value, None
    has_dict = bool(kind.__dictoffset__)
    if issubclass(kind, tuple) or (issubclass(kind, dict) and kind.__getitem__ is dict.__getitem__):
        return value, project.namespace_of(value) if has_dict else None
    return (None, project.namespace_of(value)) if has_dict and _keeps_state_in_dict(kind) else None


def keys_of(items: Any) -> list[Any]:
    return list(dict.keys(items) if isinstance(items, dict) else range(len(items)))
