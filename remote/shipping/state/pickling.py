"""The picklers that refer to the script's functions and classes by name, and note them as *needs* of the call.

A need is the `Key` of a global or a class, the key of one of the program's modules, or a function's code.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Container
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import msgspec

from remote.calls.pickling import definitions, values
from remote.shipping import imports, project
from remote.shipping.code import namespaces
from remote.shipping.state import mutability

MODULE = "module"
"""Takes the place of the token in the key of a module."""
Need = namespaces.Key | CodeType
Needs = frozenset[Need]
NO_NEEDS: Needs = frozenset()

_NEEDS_FOLLOW = 0
"""The last byte of a result that ends with its needs. A pickle ends with a full stop."""
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_LOOKS_UP_BY_NAME = ("globals", "eval", "__main__", "__subclasses__")
_SET_BY_THE_ACTOR = ("__file__", "__name__", "__builtins__", "__spec__", "__loader__")


class Reference:
    """An object that unpickles as `find(*arguments)`."""

    def __init__(self, find: Any, *arguments: Any) -> None:
        self._reduction = find, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


class _NotingPickler(values.Pickler):
    def need(self, *needs: Need) -> None:
        if self.needs is None:
            self.needs = set()
        self.needs.update(needs)

    def note_importable(self, module: str) -> None:
        if module in imports.running:
            self.need((MODULE, module))


class CallPickler(_NotingPickler):
    refers_to_files = True
    names_functions = True

    def reduce_callable(self, function: Any) -> Any:
        main = project.main_namespace()
        name = getattr(function, "__qualname__", "")
        if self.names_functions and main.get(name) is function and (token := namespaces.token_of(main)):
            self.need((token, name))
            return namespaces.find_global, (token, name)
        return super().reduce_callable(function)

    def reduce_function(self, function: FunctionType) -> Any:
        own, used = function.__globals__, definitions.global_names(function.__code__)
        if token := namespaces.token_of(own):
            names = {*used, *definitions.annotated_names(definitions.annotations_of(function))}
            attributes = {name for code in definitions.codes_in(function.__code__) for name in code.co_names}
            if not attributes.isdisjoint(_LOOKS_UP_BY_NAME) or {"modules", "__name__"} <= attributes:
                names.update(name for name, value in own.copy().items() if _may_be_looked_up(name, value))
            self.need(function.__code__, *((token, name) for name in names if name not in _SET_BY_THE_ACTOR))
            return definitions.reduce_function(function, Reference(namespaces.find_namespace, token))
        module = own.get("__name__", "")
        is_of_module = module in imports.running and project.namespace_of(sys.modules.get(module)) is own
        if is_of_module and any(not _is_borrowed(own[name], module) for name in used if name in own):
            self.need(function.__code__, (MODULE, module))
            return definitions.reduce_function(function, Reference(namespaces.find_module_globals, module))
        return super().reduce_function(function)

    def reduce_class(self, cls: type) -> Any:
        token = definitions.token_of(cls)
        self.need((token, namespaces.SHELL))
        return namespaces.find_class, (token,)


class StoredPickler(CallPickler):
    """For a pickle that the master stores, which must load after this process has exited."""

    refers_to_files = False


class StatePickler(CallPickler):
    """For a global or a setting. A lock inside the value becomes a new lock in the actor."""

    names_functions = False

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        return super().reducer_override(value)


class ResultPickler(_NotingPickler):
    """For a result. It names the classes that the caller sent, since their globals here may be impossible to send."""

    def __init__(self, callers_classes: Container[str], shares: bool, *args: Any) -> None:
        super().__init__(*args)
        self._callers_classes, self.shares = callers_classes, shares

    def reducer_override(self, value: Any) -> Any:
        # A path is pickled as one string, so that the mirror's prefix can be found and removed.
        if project.mapping.is_mirrored and isinstance(value, PurePath):
            return type(value), (str(value),)
        return super().reducer_override(value)

    def reduce_class(self, cls: type) -> Any:
        token = definitions.token_of(cls)
        if token not in self._callers_classes:
            return super().reduce_class(cls)
        self.need((token, namespaces.SHELL))
        return namespaces.find_class, (token,)


def _may_be_looked_up(name: str, value: Any) -> bool:
    """Whether code may reach this global by a computed name, as in `globals()[args.model]`."""
    is_own = isinstance(value, type | FunctionType) and value.__module__ in ("__main__", *imports.running)
    return name[0] != "_" and (is_own or type(value) in mutability.ATOMS)


def _is_borrowed(value: Any, module: str) -> bool:
    """Whether a module's global is only an imported module, function or class, which the actor can import itself."""
    is_definition = isinstance(value, type | FunctionType) and value.__module__ != module
    return isinstance(value, ModuleType) or (is_definition and definitions.is_importable(value))


def needs_of(payload: values.Payload) -> Needs:
    needs = getattr(payload[1], "needs", None)
    return frozenset(needs) if needs else NO_NEEDS


def with_needs(body: bytes, needs: Needs) -> bytes:
    """Append a result's needs to its pickle, where `pickle` ignores them. The caller may pass the result on unread."""
    listed = msgspec.msgpack.encode(list(needs))
    return b"".join((body, listed, len(listed).to_bytes(4, "big"), bytes([_NEEDS_FOLLOW])))


def needs_of_result(result: values.Payload) -> Needs:
    body = result[0]
    if body[-1] != _NEEDS_FOLLOW:
        return needs_of(result)
    start = -5 - int.from_bytes(bytes(body[-5:-1]), "big")
    return frozenset(msgspec.msgpack.decode(bytes(body[start:-5]), type=list[namespaces.Key]))
