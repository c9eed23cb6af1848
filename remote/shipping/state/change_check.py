"""A quick check that some values have not changed, which runs before every call."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable
from itertools import starmap
from operator import contains, eq, getitem, is_
from typing import Any

from remote.calls.pickling import definitions
from remote.shipping import project
from remote.shipping.state import mutability

_CHECKS_BEFORE_COMPILING = 200
_HOLDS = """
def holds():
    try:
        return {}
    except (LookupError, ValueError):
        return False
"""
_WRAPPED = ("__func__", "__self__", "__wrapped__", "fget", "fset", "fdel", "func", "args", "keywords")
_WRAPPERS = (
    staticmethod,
    classmethod,
    property,
    types.MethodType,
    functools.partial,
    functools.partialmethod,
    functools.cached_property,
    functools.singledispatchmethod,
    definitions.CachedFunction,
)


class ChangeCheck:
    """A guard that holds as long as each watched place has the same object, and each container the same length."""

    def __init__(self) -> None:
        self._checks = 0
        self._places: list[tuple[Any, Any]] = []
        self._objects: list[Any] = []
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        self._cells: list[tuple[types.CellType, Any]] = []
        self._copies: list[tuple[dict[bytes, bytes], dict[bytes, bytes]]] = []
        self._empty_places: list[tuple[Any, Any]] = []

    def holds(self) -> bool:
        """A check that runs often is compiled, and nothing may be added to it from then on."""
        self._checks += 1
        if self._checks == _CHECKS_BEFORE_COMPILING:
            self.holds = self._compiled()  # type: ignore[method-assign]
        try:
            return (
                all(map(is_, starmap(getitem, self._places), self._objects))
                and all(cell.cell_contents is contents for cell, contents in self._cells)
                and not any(starmap(contains, self._empty_places))
                and [*map(len, self._sized)] == self._sizes
                and all(starmap(eq, self._copies))
            )
        except (LookupError, ValueError):
            return False

    def _compiled(self) -> Callable[[], bool]:
        """Build the same test as one expression, which is several times quicker. Its source holds no user's text."""
        objects: dict[str, Any] = {}

        def name(thing: Any) -> str:
            objects[f"_{len(objects)}"] = thing
            return f"_{len(objects) - 1}"

        places = zip(self._places, self._objects, strict=True)
        tests = [
            "True",
            *(f"{name(container)}[{name(key)}] is {name(value)}" for (container, key), value in places),
            *(f"{name(cell)}.cell_contents is {name(contents)}" for cell, contents in self._cells),
            *(f"{name(key)} not in {name(container)}" for container, key in self._empty_places),
            *(f"len({name(sized)}) == {size}" for sized, size in zip(self._sized, self._sizes, strict=True)),
            *(f"{name(one)} == {name(copy)}" for one, copy in self._copies),
        ]
        exec(_HOLDS.format(" and ".join(tests)), objects)
        return objects.pop("holds")  # type: ignore[no-any-return]

    def watch_place(self, container: Any, key: Any) -> None:
        """Watch which object is at `container[key]`, but not what is inside that object."""
        if isinstance(container, list | tuple) or key in container:
            self._places.append((container, key))
            self._objects.append(container[key])
        else:
            self._empty_places.append((container, key))

    def watch_size(self, container: Any) -> None:
        self._sized.append(container)
        self._sizes.append(len(container))

    def watch_cell(self, cell: types.CellType) -> None:
        self._cells.append((cell, cell.cell_contents))

    def watch_copy(self, variables: dict[bytes, bytes]) -> None:
        self._copies.append((variables, variables.copy()))

    def watch_inside(self, value: Any) -> list[Any]:
        """Watch the plain parts of the value, and return the opaque ones, which only a pickle can compare."""
        inner, opaque, seen, waiting = ChangeCheck(), [], {id(value)}, [value]
        while waiting:
            current = waiting.pop()
            parts = () if mutability.is_constant(current) else inner._watch_one(current)
            if parts is None:
                opaque.append(current)
            elif len(inner._places) > mutability.MOST_PARTS:
                return [value]
            for part in parts or ():
                if id(part) not in seen:
                    seen.add(id(part))
                    waiting.append(part)
        self.extend(inner)
        return opaque

    def _watch_one(self, value: Any) -> Iterable[Any] | None:
        """Watch one level of the value and return its parts, or None if it is not plain."""
        if type(value) is types.FunctionType:
            return self._watch_function(value)
        if type(value) in _WRAPPERS:
            return [getattr(value, name, None) for name in _WRAPPED]
        found = mutability.containers(value)
        if found is None or (found[0] is not None and len(found[0]) > mutability.MOST_PARTS):
            return None
        parts = []
        for container in found:
            if container is None:
                continue
            keys = mutability.keys_of(container)
            parts += [container[key] for key in keys]
            if not isinstance(container, tuple):
                self.watch_size(container)
                if type(container) is not dict and isinstance(container, dict):
                    container = _Items(container)
                for key in keys:
                    self.watch_place(container, key)
        return parts

    def _watch_function(self, function: types.FunctionType) -> Iterable[Any]:
        if definitions.is_stateless(function) or definitions.is_importable(function):
            return ()
        if project.is_installed(function.__code__.co_filename):  # A library's decorator has its own closure.
            registry = getattr(function, "registry", None)
            if type(registry) is types.MappingProxyType:
                self.watch_size(registry)
            return [getattr(function, "__wrapped__", None)]
        cells = definitions.cell_values(function)
        closure = function.__closure__ or ()
        self._cells += [(closure[position], contents) for position, contents in cells.items()]
        return [*cells.values(), function.__defaults__, function.__kwdefaults__, function.__dict__ or None]

    def extend(self, other: ChangeCheck) -> None:
        self._places += other._places
        self._objects += other._objects
        self._sized += other._sized
        self._sizes += other._sizes
        self._cells += other._cells
        self._copies += other._copies
        self._empty_places += other._empty_places


class _Items:
    """Reads a subclass of dict without its `__missing__`, with which a defaultdict would put back a removed key."""

    def __init__(self, items: dict[Any, Any]) -> None:
        self._items = items

    def __contains__(self, key: Any) -> bool:
        return True

    def __getitem__(self, key: Any) -> Any:
        return dict.get(self._items, key, self)
