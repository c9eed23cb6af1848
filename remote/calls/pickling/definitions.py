"""Pickles by value the functions and classes (definitions) that the receiver cannot import.

cloudpickle knows how to make a class's skeleton. This module adds what cloudpickle leaves out: enums with aliases and
attributes, `__slots__`, the wrappers of `functools`, lazy annotations, and one identity across separate pickles.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import importlib
import operator
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

script_objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""The classes and functions that have arrived from a client's main script, by name."""

COPIED = "__xparl_copied__"  # This key marks the globals of a function that arrived with a copy of its globals.
CachedFunction: Any = type(functools.cache(abs))

_HEAP_TYPE = 1 << 9
_GLOBAL_OPERATIONS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_MODULE_IDENTITY = ("__name__", "__package__", "__path__", "__file__")
_FUNCTION_FIELDS = ("__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_MEMBER_FIELDS = ("_name_", "__objclass__", "_sort_order_", "_inverted_")
_ENUM_MEMBERS = "__xparl_members__"
_DISPATCHER_CODE = functools.singledispatch(abs).__code__  # type: ignore[attr-defined]
_IDENTIFIER = re.compile(r"(?<![\w.])[^\W\d]\w*")

_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_by_token: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_complete: weakref.WeakSet[Any] = weakref.WeakSet()
_global_names: weakref.WeakKeyDictionary[CodeType, frozenset[str]] = weakref.WeakKeyDictionary()


# Identity


def token_of(definition: Any) -> str:
    """Return the random id by which every process knows this function or class."""
    token = _tokens.get(definition)
    if token is None:
        token = _tokens.setdefault(definition, os.urandom(12).hex())
        _by_token[token] = definition
        _complete.add(definition)
    return token


def known(token: str) -> Any:
    """Return the definition with this token, or None if this process does not have it."""
    return _by_token.get(token)


def once(token: str, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Make a definition, unless this process has it already."""
    definition = _by_token.get(token)
    if definition is None:
        definition = _by_token.setdefault(token, make(*arguments))
        _tokens[definition] = token
    return definition


def fill_once(definition: Any, filling: tuple[Callable[[Any, Any], object], Any]) -> None:
    """Fill a new definition. One that returns to its sender, or arrives again, must not overwrite the live one."""
    if definition not in _complete:
        fill, state = filling
        fill(definition, state)
        mark_complete(definition)


def mark_complete(definition: Any) -> None:
    _complete.add(definition)
    if definition.__module__ == "__main__":
        script_objects[definition.__qualname__] = definition


def is_importable(definition: Any) -> bool:
    """Whether another process finds this very function or class by its name."""
    if isinstance(definition, type) and not definition.__flags__ & _HEAP_TYPE:
        return True
    module = getattr(definition, "__module__", None)
    return module != "__main__" and isinstance(module, str) and is_found_in(module, definition)


def is_found_in(module: str, definition: Any) -> bool:
    found = sys.modules.get(module)
    for name in getattr(definition, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found is definition


# Code


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and the code of all the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from codes_in(constant)


def global_names(code: CodeType) -> frozenset[str]:
    names = _global_names.get(code)
    if names is None:
        instructions = (instruction for part in codes_in(code) for instruction in dis.get_instructions(part))
        names = _global_names[code] = frozenset(
            instruction.argval for instruction in instructions if instruction.opname in _GLOBAL_OPERATIONS
        )
    return names


def annotations_of(definition: Any) -> dict[str, Any]:
    """Return the annotations. Python 3.14 evaluates them on demand, which fails for names that only mypy imports."""
    if sys.version_info < (3, 14):
        is_class = isinstance(definition, type)
        annotations = vars(definition).get("__annotations__") if is_class else definition.__annotations__
        return annotations if isinstance(annotations, dict) else {}
    annotationlib = importlib.import_module("annotationlib")
    try:
        return dict(annotationlib.get_annotations(definition))
    except Exception:
        partly = annotationlib.get_annotations(definition, format=annotationlib.Format.FORWARDREF)
        as_text = annotationlib.get_annotations(definition, format=annotationlib.Format.STRING)
        return {name: as_text[name] if any(_texts_in(value)) else value for name, value in partly.items()}


def annotated_names(annotations: dict[str, Any]) -> set[str]:
    """Return the globals that `typing.get_type_hints` would look up for annotations that are written as text."""
    return {name for value in annotations.values() for text in _texts_in(value) for name in _IDENTIFIER.findall(text)}


def _texts_in(annotation: Any) -> Iterator[str]:
    if isinstance(annotation, str):
        yield annotation
    elif type(annotation).__name__ == "ForwardRef":
        yield annotation.__forward_arg__
    elif not isinstance(annotation, type) or hasattr(annotation, "__origin__"):
        arguments = getattr(annotation, "__args__", ())
        is_literal = getattr(getattr(annotation, "__origin__", None), "_name", "") == "Literal"
        for argument in arguments if isinstance(arguments, tuple) and not is_literal else ():
            yield from _texts_in(argument)


# Functions


def cell_values(function: FunctionType) -> dict[int, Any]:
    """Return the closure's values by position. A variable that is not yet assigned is left out."""
    found = {}
    for position, cell in enumerate(function.__closure__ or ()):
        try:
            found[position] = cell.cell_contents
        except ValueError:
            continue
    return found


def is_stateless(function: FunctionType) -> bool:
    """Whether the function holds nothing that can change, so that each process needs only one copy of it."""
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    simple = all(value is None or type(value) in (bool, int, float, str) for value in defaults)
    return simple and not (function.__closure__ or function.__dict__)


def reduce_function(function: FunctionType, namespace: Any, copied: Iterable[str] = ()) -> tuple[Any, ...]:
    """`namespace` must load as the function's globals. The `copied` names are put there along with the function."""
    cells, own = cell_values(function), function.__globals__
    fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
    fields["__annotations__"] = annotations_of(function)
    if getattr(function, "__type_params__", ()):
        fields["__type_params__"] = function.__type_params__  # type: ignore[attr-defined, unused-ignore]
    used = [own.get(name) for name in sorted(global_names(function.__code__))]
    submodules = _submodules(function.__code__, [*used, *cells.values()])
    copies = {name: own[name] for name in sorted(copied) if name in own}
    state = _fill_function, (fields, function.__dict__, cells, copies, submodules)
    arguments = function.__code__, namespace, function.__name__
    if is_stateless(function):
        return once, (token_of(function), _make_function, arguments), state, None, None, fill_once
    return _make_function, arguments, state, None, None, fill_once


def reduce_with_globals(function: FunctionType, namespaces: dict[int, dict[str, Any]]) -> tuple[Any, ...]:
    """Reduce a function with a copy of the globals that it uses. `namespaces` keeps one copy for each module."""
    own = function.__globals__
    if id(own) not in namespaces:
        namespaces[id(own)] = {COPIED: True} | {name: own[name] for name in _MODULE_IDENTITY if name in own}
    return reduce_function(function, namespaces[id(own)], global_names(function.__code__))


def _submodules(code: CodeType, used: list[Any]) -> list[str]:
    """List the submodules to import. Code that says `xml.etree.ElementTree` has only `xml` among its globals."""
    modules = [value for value in used if isinstance(value, ModuleType)]
    names = sorted({name for part in codes_in(code) for name in part.co_names}) if modules else []
    parents = [module.__name__ for module in modules]
    for parent in parents:
        parents += (f"{parent}.{name}" for name in names if sys.modules.get(f"{parent}.{name}") is not None)
    return parents[len(modules) :]


def _make_function(code: CodeType, namespace: dict[str, Any], name: str) -> FunctionType:
    namespace.setdefault("__builtins__", vars(sys.modules["builtins"]))
    return FunctionType(code, namespace, name, None, tuple(CellType() for _ in code.co_freevars))


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    fields, attributes, cells, copies, submodules = state
    for name in submodules:
        importlib.import_module(name)
    for name, value in fields.items():
        setattr(function, name, value)
    function.__dict__.update(attributes)
    function.__globals__.update(copies)
    for position, value in cells.items():
        function.__closure__[position].cell_contents = value  # type: ignore[index]


# The wrappers of `functools`. Pickle fails on them, since they hold locks or weak references, or pickle only by name.


def reduce_wrapper(value: Any) -> tuple[Any, ...] | None:
    kind = type(value)
    if kind is CachedFunction and not is_importable(value):
        return _cached, (value.__wrapped__, value.cache_parameters())
    if kind is FunctionType and value.__code__ is _DISPATCHER_CODE and not is_importable(value):
        return functools.singledispatch, (value.__wrapped__,), dict(value.registry), None, None, _register
    if kind is functools.singledispatchmethod:
        return kind, (value.func,), dict(value.dispatcher.registry), None, None, _register
    if kind is functools.cached_property:
        return kind, (value.func,), {"attrname": value.attrname}
    return None


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


# Classes


class ClassParts(NamedTuple):
    """`once(token, make, arguments)` gives an empty class, and `set_attribute` fills it."""

    token: str
    make: Callable[..., Any]
    arguments: tuple[Any, ...]
    attributes: dict[str, Any]


def parts_of(cls: type) -> ClassParts:
    make, arguments, (attributes, _), *_ = cloudpickle.Pickler.reducer_override(None, cls)
    attributes.pop("__slotnames__", None)  # This is pickle's own cache.
    attributes.pop("__annotations_cache__", None)
    if annotations := annotations_of(cls):
        attributes["__annotations__"] = annotations
    if issubclass(cls, enum.Enum):
        arguments = *arguments[:3], _enum_values(cls), *arguments[4:]
        attributes = {name: value for name, value in attributes.items() if name not in cls.__members__}
        attributes[_ENUM_MEMBERS] = _enum_fields(cls)
    elif slots := [name for name, value in vars(cls).items() if _is_slot(value, cls)]:
        arguments[3]["__slots__"] = cls.__slots__  # type: ignore[attr-defined]
        attributes = {name: value for name, value in attributes.items() if name not in slots}
    return ClassParts(token_of(cls), _make_class, (make, arguments, cls.__qualname__), attributes)


def reduce_class(cls: type) -> tuple[Any, ...]:
    parts = parts_of(cls)
    return once, parts[:3], (_fill_class, parts.attributes), None, None, fill_once


def reduce_member(member: enum.Enum) -> Any:
    """Reduce an enum's member by name, since a class that is still being loaded may not know the member's value."""
    if type(member).__members__.get(member._name_) is member and not is_importable(type(member)):
        return operator.getitem, (type(member), member._name_)
    return None


def reduce_descriptor(descriptor: Any) -> Any:
    """From Python 3.15, classes share `__dict__` and `__weakref__` descriptors, which are not found on `object`."""
    is_shared = descriptor.__objclass__ is object and descriptor.__name__ not in vars(object)
    return (_shared_descriptor, (descriptor.__name__,)) if is_shared else None


def _shared_descriptor(name: str) -> Any:
    return vars(type("Any", (), {}))[name]


def set_attribute(cls: Any, name: str, value: Any) -> None:
    if name == "_abc_impl":  # cloudpickle lists the virtual subclasses under this name.
        for subclass in value:
            cls.register(subclass)
    elif name == _ENUM_MEMBERS:
        for member_name, fields in value.items():
            vars(cls[member_name]).update(fields)
        cls._value2member_map_.clear()
        for member in cls.__members__.values():
            with contextlib.suppress(TypeError):  # The enum finds an unhashable value by a search.
                cls._value2member_map_[member._value_] = member
    else:
        setattr(cls, name, value)


def _is_slot(value: Any, cls: type) -> bool:
    return type(value) is MemberDescriptorType and value.__objclass__ is cls and "__slots__" in vars(cls)


def _make_class(make: Callable[..., type], arguments: tuple[Any, ...], qualified_name: str) -> type:
    cls = make(*arguments)
    cls.__qualname__ = qualified_name
    return cls


def _fill_class(cls: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        set_attribute(cls, name, value)


def _enum_values(cls: type[enum.Enum]) -> dict[str, Any]:
    """Return the values, aliases included. A member that is a `str` or a number is rebuilt from that, not `_value_`."""
    native: Any = next((kind for kind in (str, int, float) if issubclass(cls, kind)), None)
    return {
        name: member._value_ if native is None else native.__getnewargs__(member)[0]
        for name, member in cls.__members__.items()
    }


def _enum_fields(cls: type[enum.Enum]) -> dict[str, dict[str, Any]]:
    return {
        name: {field: value for field, value in vars(member).items() if field not in _MEMBER_FIELDS}
        for name, member in cls.__members__.items()
    }
