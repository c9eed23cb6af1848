"""Checking, before each call, that the modules which the actor's code can reach have not changed."""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from remote.calls.pickling import definitions
from remote.shipping import imports, project
from remote.shipping.state import mutability, snapshots
from remote.shipping.state.change_check import ChangeCheck
from remote.shipping.state.module_changes import history


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """Return the names of all the globals, attributes and imports that the code mentions."""
    return frozenset(name for part in definitions.codes_in(code) for name in part.co_names)


class ModuleWatch:
    """Watches what is reachable from `modules` and from `names`, which the actor's part of the script mentions."""

    def __init__(self, modules: frozenset[str], names: frozenset[str]) -> None:
        self.roots, self.check = (modules, names), ChangeCheck()
        self.check.watch_place(imports.counts, "imports")
        self.opaque: list[tuple[Any, snapshots.Fingerprint]] = []
        self.large: list[tuple[str, str]] = []
        """The module and name of each global that is left to `ChangeHistory.check_large`."""
        self._watched: set[int] = set()
        self._version = history.version
        used = set(names)
        reached = _reachable([*modules, *_imported_by(names, "")])
        for module in reached:
            if code := imports.running[module].code:
                used.update(*(names_in(part) for part in code.co_consts if type(part) is types.CodeType))
        for module in reached:
            self._watch(project.namespace_of(sys.modules[module]), module, used)
            for (_, name), node in history.nodes_of(module).items():
                if (name in used or issubclass(node.kind, type)) and snapshots.large_bytes(node):
                    self.large.append((module, name))
        if isinstance(cells := project.main_namespace().get("_ih"), list):
            self.check.watch_size(cells)  # Before a notebook runs a cell, autoreload may give functions new code.
        # Any library or child process may read a variable, so they are watched whatever the code names.
        self.check.watch_copy(os.environ._data)  # type: ignore[attr-defined]

    def _watch(self, members: Any, module: str, used: set[str]) -> None:
        """Watch the members in `used`. Watch all if the code computes names, or in a class, which a library reads."""
        is_class = type(members) is types.MappingProxyType
        everything = is_class or not used.isdisjoint(("getattr", "vars", "globals"))
        self.check.watch_size(members)
        for name, value in dict(members).items():
            if issubclass(type(value), type) and value.__module__ == module and id(value) not in self._watched:
                self._watched.add(id(value))
                self._watch(vars(value), module, used)
            is_used_function = not is_class and name in used and type(value) is types.FunctionType
            is_code = mutability.is_definition(value) and not is_used_function
            if is_code or not (everything or name in used) or not snapshots.is_setting(name, value, module):
                continue
            self.check.watch_place(members, name)
            for kind, key in snapshots.function_state(value) if type(value) is types.FunctionType else ():
                if kind == snapshots.CELL:
                    self.check.watch_cell(value.__closure__[key])
                else:
                    self.check.watch_place(vars(value), key)
            if id(value) not in self._watched and not mutability.is_definition(value):
                self._watched.add(id(value))
                node = history.nodes_of(module).get((snapshots.ATTRIBUTE, name))
                if not (node and node.is_large):
                    self._watch_opaque(self.check.watch_inside(value))

    def _watch_opaque(self, parts: list[Any]) -> None:
        for part in parts:
            found = None if mutability.is_random_generator(part) else snapshots.fingerprint(part)
            if found and found.size <= snapshots.LARGE_BYTES:
                self.opaque.append((part, found))

    def has_same_content(self) -> bool:
        if self.large:
            history.check_large(self.large)
            if history.version != self._version:
                return False
        return all(snapshots.fingerprint(part) == fingerprint for part, fingerprint in self.opaque)


def _reachable(roots: Iterable[str]) -> list[str]:
    found: dict[str, None] = {}
    waiting = list(roots)
    while waiting:
        module = waiting.pop()
        if module in found or module not in imports.running or module not in sys.modules:
            continue
        found[module], namespace = None, project.namespace_of(sys.modules[module])
        for value in list(namespace.values()):
            kind = value if issubclass(type(value), type | types.FunctionType) else type(value)
            is_module = kind is types.ModuleType
            waiting.append(project.namespace_of(value).get("__name__", "") if is_module else kind.__module__)
        if code := imports.running[module].code:
            waiting += _imported_by(names_in(code), namespace.get("__package__") or "")
    return list(found)


def _imported_by(names: frozenset[str], package: str) -> Iterator[str]:
    """Yield the program's modules that code with these names may import."""
    parents = [""]
    while package:
        parents.append(f"{package}.")
        package = package.rpartition(".")[0]
    for parent in parents:
        for module in imports.running.keys() & {parent + name for name in names}:
            if f"{module}." not in parents:
                parents.append(f"{module}.")
            yield module
