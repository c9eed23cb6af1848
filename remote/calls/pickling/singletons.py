"""Pickles by name the objects of which each process has its own, such as the generator behind `random`."""

from __future__ import annotations

import dis
import enum
import functools
import importlib
import io
import os
import sys
import weakref
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

Name = tuple[str, str]
"""A module, and the path of attributes that leads from it to the object."""

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_KNOWN = (
    ("random", "_inst"),
    ("os", "environ"),
    ("os", "environb"),
    ("numpy.random.mtrand", "_rand"),  # scipy.stats draws from this generator too.
    ("numpy.random.mtrand", "_rand._bit_generator"),
    ("torch", "default_generator"),
)
_STREAMS = ("stdout", "stderr", "stdin", "__stdout__", "__stderr__", "__stdin__")
_MARKS_OF_SETTINGS = ("__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__")
_LEAST_MARKERS = 1024

_names: weakref.WeakKeyDictionary[type, dict[int, Name]] = weakref.WeakKeyDictionary()
"""For each type, its instances that have a name, by `id`."""


def find(module: str, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))


def name_of(value: Any) -> Name | None:
    kind = type(value)
    if kind is list or kind is dict:
        return next((("sys", name) for name in ("argv", "path", "modules") if getattr(sys, name, None) is value), None)
    if kind is object:
        return _markers.name_of(value)
    return None if kind in _ATOMS else _stream_name(value) or _library_name(value)


def may_have_name(kind: type) -> bool:
    """Whether an instance could be a singleton. This is false for nearly every type, and the answer may be cached."""
    return kind is object or _may_be_stream(kind) or bool(_names_for(kind))


def reduce_singleton(value: Any, with_settings: bool) -> Any:
    """Reduce a singleton to its name, or return None if the object is to be copied."""
    if type(value) is object:
        return _load_marker, _markers.describe(value)
    if (name := name_of(value)) is None:
        return None
    if name in _KNOWN or name[0] == "sys":
        return find, name
    attributes = getattr(value, "__dict__", {}) if with_settings else {}
    settings = {key: item for key, item in attributes.items() if type(item) in _ATOMS and not key.startswith("_")}
    return _load_instance, (name, type(value).__name__, settings)


def _load_instance(name: Name, kind: str, settings: dict[str, Any]) -> Any:
    value = find(*name)
    if type(value).__name__ != kind:
        raise LookupError(
            f"{'.'.join(name)} is a {kind} in the sender but not here. Set it here too, or send copy.copy() of it"
        )
    if settings:
        vars(value).update(settings)
    return value


def _peek(module: str, path: str) -> Any:
    """Like `find`, but import nothing, and return None if the object is not there."""
    first, _, second = path.partition(".")
    value = _namespace(module).get(first)
    return getattr(value, second, None) if second else value


def _namespace(name: str) -> dict[str, Any]:
    module = sys.modules.get(name)
    # Ordinary attribute access would load a lazily loaded module.
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _may_be_stream(kind: type) -> bool:
    """Whether the class has a file's methods. A program may set `sys.stdout` to an object of any such class."""
    is_like_file = any(name in vars(base) for base in kind.__mro__ for name in ("write", "readline", "__getattr__"))
    return is_like_file and not issubclass(kind, (type, ModuleType))


def _stream_name(value: Any) -> Name | None:
    if type(value) is io.StringIO:  # It replaces a stream to capture text, and the receiver wants that text.
        return None
    for name in _STREAMS:
        if getattr(sys, name, None) is value:
            return "sys", name
    if issubclass(type(value), io.IOBase):
        for name in _STREAMS:
            if _peek("sys", f"{name}.buffer") is value:
                return "sys", f"{name}.buffer"
    return None


def _library_name(value: Any) -> Name | None:
    name = _names_for(type(value)).get(id(value))
    return name if name and _peek(*name) is value else None


def _names_for(kind: type) -> dict[int, Name]:
    if (names := _names.get(kind)) is not None:
        return names
    names, home = {}, kind.__module__
    if isinstance(home, str) and home != "builtins":
        if _is_installed(home) and not _is_copied(kind):
            for module in (home, home.partition(".")[0]):
                for name, value in list(_namespace(module).items()):
                    if type(value) is kind and name not in _rebound_names(module):
                        names.setdefault(id(value), (module, name))
        for known in _KNOWN:
            if type(value := _peek(*known)) is kind:
                names[id(value)] = known
    _names[kind] = names
    return names


def _is_installed(module: str) -> bool:
    package = module.partition(".")[0]
    if package in ("__main__", __name__.partition(".")[0]):
        return False
    file = _namespace(package).get("__file__") or _namespace(module).get("__file__")
    if not isinstance(file, str):
        return package in sys.builtin_module_names
    is_standard = package in sys.stdlib_module_names and file.startswith((sys.base_prefix, sys.base_exec_prefix))
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def _is_copied(kind: type) -> bool:
    """Settings and collections are copied, to carry the program's changes. The other types here have reducers."""
    return (
        issubclass(kind, (Collection, enum.Enum, type, ModuleType))
        or any(base.__name__.endswith("Namespace") for base in kind.__mro__)
        or any(hasattr(kind, mark) for mark in _MARKS_OF_SETTINGS)
        or kind in cloudpickle.Pickler.dispatch_table
    )


@functools.cache
def _rebound_names(module: str) -> frozenset[str]:
    """Return the globals that the module's functions assign. Those are made on demand, so a receiver may lack them."""
    namespace = _namespace(module)
    members = list(namespace.values())
    members += [member for cls in members if issubclass(type(cls), type) for member in vars(cls).values()]
    functions = (member.__func__ if type(member) in (classmethod, staticmethod) else member for member in members)
    codes = [each.__code__ for each in functions if type(each) is FunctionType and each.__globals__ is namespace]
    return frozenset(name for code in codes for name in _assigned_globals(code))


def _assigned_globals(code: CodeType) -> Iterator[str]:
    if dis.opmap["STORE_GLOBAL"] in code.co_code[::2]:
        yield from (step.argval for step in dis.get_instructions(code) if step.opname == "STORE_GLOBAL")


class _Markers:
    """Keeps the identity of each bare `object()` between processes: by a module's name for it, or else by a token."""

    def __init__(self) -> None:
        self._named: dict[int, Name] = {}
        self._module_count = 0
        self._objects: dict[bytes, object] = {}
        self._descriptions: dict[int, tuple[bytes, Name | None]] = {}
        self._limit = _LEAST_MARKERS

    def name_of(self, marker: object) -> Name | None:
        if self._module_count != len(sys.modules):
            named: dict[int, Name] = {}
            modules = list(sys.modules)  # A module follows those that it imports, so the first name is the origin.
            for module in modules:
                namespace = _namespace(module)
                if module != "__main__" and namespace.get("__name__") == module:
                    for key, value in list(namespace.items()):
                        if type(value) is object:
                            named.setdefault(id(value), (module, key))
            self._named, self._module_count = named, len(modules)
        name = self._named.get(id(marker))
        return name if name and _peek(*name) is marker else None

    def describe(self, marker: object) -> tuple[bytes, Name | None]:
        return self._descriptions.get(id(marker)) or self._add(marker, os.urandom(16), self.name_of(marker))

    def load(self, token: bytes, name: Name | None) -> object:
        if (marker := self._objects.get(token)) is not None:
            return marker
        if name:
            try:
                if type(marker := find(*name)) is object:
                    return marker
            except (ImportError, AttributeError):
                pass
        marker = self._objects.setdefault(token, object())
        self._add(marker, token, name)
        return marker

    def _add(self, marker: object, token: bytes, name: Name | None) -> tuple[bytes, Name | None]:
        if len(self._objects) > self._limit:
            self._forget_unused()
        self._objects[token] = marker
        return self._descriptions.setdefault(id(marker), (token, name))

    def _forget_unused(self) -> None:
        """Drop the markers that only this table holds, by reference count, since `object()` has no weak references."""
        unused = _references({b"": object()}, b"")
        for token in list(self._objects):
            if _references(self._objects, token) == unused:
                marker = self._objects.pop(token, None)  # While it is held, no new object can get its `id`.
                self._descriptions.pop(id(marker), None)
        self._limit = max(_LEAST_MARKERS, 2 * len(self._objects))


def _references(objects: dict[bytes, object], token: bytes) -> int:
    return sys.getrefcount(objects.get(token))


_markers = _Markers()


def _load_marker(token: bytes, name: Name | None) -> object:
    return _markers.load(token, name)
