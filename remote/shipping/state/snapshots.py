"""A record of a module's globals, from which later changes can be told one by one.

A snapshot holds numbers and text, and only the ids of other objects, so it keeps nothing large alive.
"""

from __future__ import annotations

import mmap
import pickle
import sys
import types
import zlib
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from remote.calls.pickling import definitions
from remote.shipping import project
from remote.shipping.state import mutability

ATTRIBUTE, ITEM, CELL = "attribute", "item", "cell"
SET, DELETE, REFILL = "set", "delete", "refill"
"""REFILL changes an object in place, so that its other names see the change too."""
LARGE_BYTES = 64 * 1024

Step = tuple[str, Any]
Steps = tuple[Step, ...]
"""The way from a module to a value."""

_DEEPEST = 12


class Edit(NamedTuple):
    steps: Steps
    action: str
    value: Any = None


class Fingerprint(NamedTuple):
    checksum: int
    size: int


class Node:
    """`parts` is None for a value that is not looked into. `content` then tells whether it has changed."""

    __slots__ = ("content", "identity", "kind", "parts")

    def __init__(self, value: Any, content: Any = None, parts: dict[Step, Node] | None = None) -> None:
        self.identity, self.kind, self.content, self.parts = id(value), type(value), content, parts


class _TooMany(Exception):
    pass


def is_setting(name: str, value: Any, module: str) -> bool:
    """As against what Python itself keeps in a module or a class."""
    if name[:2] == "__" == name[-2:]:
        return isinstance(value, types.FunctionType)
    is_submodule = type(value) is types.ModuleType and value.__name__ == f"{module}.{name}"
    return not (is_submodule or name == "_abc_impl" or name[0] == "_" == name[-1])


def parts_of(value: Any, module: str) -> dict[Step, Any] | None:
    """A class is looked into only in the module that defines it."""
    is_class = issubclass(type(value), type)
    if value is sys.modules.get(module) or (is_class and value.__module__ == module):
        names = dict(vars(value))
        return {(ATTRIBUTE, name): part for name, part in names.items() if is_setting(name, part, module)}
    if type(value) is types.FunctionType:
        return function_state(value) if value.__module__ == module else None
    found = None if mutability.is_constant(value) else mutability.containers(value)
    if found is None:
        return None
    items, attributes = found
    if items is not None and len(items) > mutability.MOST_PARTS:
        return None
    keys = [] if items is None else mutability.keys_of(items)
    if not all(mutability.is_constant(key) or type(key) is tuple for key in keys):
        return None
    named = {} if attributes is None or attributes is items else dict(attributes)
    return {(ITEM, key): items[key] for key in keys} | {(ATTRIBUTE, name): part for name, part in named.items()}


def function_state(function: types.FunctionType) -> dict[Step, Any]:
    """The numbers and texts among its attributes and in its closure. An object there is most often a cache."""
    if not (function.__closure__ or vars(function)) or project.is_installed(function.__code__.co_filename):
        return {}
    state: dict[Step, Any] = {(ATTRIBUTE, name): part for name, part in vars(function).items()}
    state |= {(CELL, position): part for position, part in definitions.cell_values(function).items()}
    return {step: part for step, part in state.items() if type(part) in mutability.ATOMS}


class Survey:
    """One look at modules. Without `thorough`, a large value that is still the same object counts as unchanged."""

    def __init__(self, thorough: bool) -> None:
        self._thorough = thorough
        self._fingerprints: dict[int, tuple[Any, Fingerprint | None]] = {}
        self._budget = 0

    def of_module(self, module: str) -> Node:
        parts = parts_of(sys.modules[module], module) or {}
        return Node(sys.modules[module], parts={step: self.of(part, module) for step, part in parts.items()})

    def of(self, value: Any, module: str) -> Node:
        self._budget = mutability.MOST_PARTS
        try:
            return self._node(value, module, ())
        except _TooMany:
            return Node(value, self._fingerprint(value))

    def _node(self, value: Any, module: str, above: tuple[int, ...]) -> Node:
        if type(value) in mutability.ATOMS:
            return Node(value, value)
        if issubclass(type(value), PurePath):
            return Node(value, str(value))
        if id(value) in above:
            return Node(value)
        parts = parts_of(value, module) if len(above) < _DEEPEST else None
        if parts is None:
            return Node(value, self._fingerprint(value))
        self._budget -= len(parts)
        if self._budget < 0:
            raise _TooMany
        above += (id(value),)
        return Node(value, parts={step: self._node(part, module, above) for step, part in parts.items()})

    def _fingerprint(self, value: Any) -> Fingerprint | None:
        if mutability.is_constant(value) or mutability.is_definition(value):
            return None
        if id(value) not in self._fingerprints:
            self._fingerprints[id(value)] = value, fingerprint(value)
        return self._fingerprints[id(value)][1]

    def edits(self, node: Node, value: Any, module: str, steps: Steps = ()) -> Iterator[Edit]:
        """How the parts of `value` differ from `node`, which is brought up to date."""
        assert node.parts is not None
        parts = parts_of(value, module)
        if parts is None or (isinstance(value, list) and len(parts) != len(node.parts)):
            fresh = self.of(value, module)
            node.content, node.parts = fresh.content, fresh.parts
            yield Edit(steps, REFILL, value)
            return
        if node.kind is types.FunctionType and not node.parts.keys() <= parts.keys():
            node.parts = None  # it has made an object on demand, and the actor does that by itself
            return
        for step in [step for step in node.parts if step not in parts]:
            del node.parts[step]
            yield Edit((*steps, step), DELETE)
        for step, part in parts.items():
            old = node.parts.get(step)
            if old is None or not _is_same(old, part):
                node.parts[step] = self.of(part, module)
                yield Edit((*steps, step), SET, part)
            else:
                yield from self.edits_inside(old, part, module, (*steps, step))

    def edits_inside(self, node: Node, value: Any, module: str, steps: Steps) -> Iterable[Edit]:
        """For the very object that `node` was made of."""
        if node.parts is not None:
            return self.edits(node, value, module, steps)
        return [Edit(steps, REFILL, value)] if self._has_changed_inside(node, value) else ()

    def _has_changed_inside(self, node: Node, value: Any) -> bool:
        before = node.content
        if type(before) is not Fingerprint or (before.size > LARGE_BYTES and not self._thorough):
            return False
        node.content = self._fingerprint(value)
        return bool(node.content != before)


def _is_same(node: Node, value: Any) -> bool:
    if node.kind is not type(value):
        return False
    if node.kind in mutability.ATOMS:
        return node.content is value or bool(node.content == value)
    if node.identity is None and issubclass(node.kind, PurePath):
        return bool(node.content == str(value))
    return node.identity in (id(value), None)


def large_bytes(node: Node) -> int:
    """The size of the parts that only a thorough survey compares."""
    if type(node.content) is Fingerprint:
        return node.content.size if node.content.size > LARGE_BYTES else 0
    return sum(map(large_bytes, node.parts.values())) if node.parts else 0


def forget_identities(node: Node) -> Node:
    """For a snapshot of an equal value that was made anew."""
    node.identity = None  # type: ignore[assignment]
    for part in (node.parts or {}).values():
        forget_identities(part)
    return node


class _Checksum(pickle.Pickler):
    """Keeps nothing of the pickle, and goes by identity where pickling would be slow or have an effect."""

    def __init__(self) -> None:
        self.checksum = self.size = 0
        super().__init__(self, 5, buffer_callback=lambda buffer: self.write(buffer.raw()))

    def write(self, data: Any) -> None:
        self.checksum, self.size = zlib.crc32(data, self.checksum), self.size + len(data)

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if value is max:
            return NotImplemented
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            return max, (tuple(value.shape), value._version, _elements(value))
        # Each actor has its own random stream, so drawing from a module's generator is no change of a setting.
        if mutability.is_random_generator(value) or isinstance(getattr(value, "_mmap", None), mmap.mmap):
            return max, (id(value),)
        # A constant that its holder makes anew for each pickle, as an array does its shape, has no lasting identity.
        is_lasting = mutability.is_definition(value) or hasattr(kind, "__xparl_lease__")
        if is_lasting or (mutability.is_constant(value) and hasattr(value, "__array_interface__") and value.ndim):
            return max, (id(value),)
        return NotImplemented


def _elements(tensor: Any) -> Any:
    try:
        return tensor.detach().numpy()
    except (TypeError, RuntimeError):  # on a GPU, or of a type that NumPy lacks
        return None


def fingerprint(value: Any) -> Fingerprint | None:
    """None if the value cannot be pickled."""
    pickler = _Checksum()
    try:
        pickler.dump(value)
    except Exception:
        return None
    return Fingerprint(pickler.checksum, pickler.size)
