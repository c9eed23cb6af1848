"""Snapshots: records of a module's globals, against which later changes are found as a list of edits.

A snapshot holds numbers and text, but only the ids and checksums of other objects, so it keeps nothing large alive.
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
"""The actions of an edit. REFILL changes an object in place, so that its other names see the change too."""
LARGE_BYTES = 64 * 1024

Step = tuple[str, Any]
Steps = tuple[Step, ...]
"""The path from a module to a value, such as `.OPTIONS` and then `["lr"]`."""

_DEEPEST = 12


class Edit(NamedTuple):
    steps: Steps
    action: str
    value: Any = None


class Fingerprint(NamedTuple):
    checksum: int
    size: int


class Node:
    """The snapshot of one value: its `parts` or, if it is not looked into, its `content`, a copy or a fingerprint."""

    __slots__ = ("content", "identity", "kind", "parts")

    def __init__(self, value: Any, content: Any = None, parts: dict[Step, Node] | None = None) -> None:
        self.identity, self.kind, self.content, self.parts = id(value), type(value), content, parts

    @property
    def is_large(self) -> bool:
        return type(self.content) is Fingerprint and self.content.size > LARGE_BYTES


class _TooManyParts(Exception):
    pass


def is_setting(name: str, value: Any, module: str) -> bool:
    """Whether a member of a module or a class is the program's, rather than one that Python itself keeps there."""
    if name[:2] == "__" == name[-2:]:
        return isinstance(value, types.FunctionType)
    is_submodule = type(value) is types.ModuleType and value.__name__ == f"{module}.{name}"
    return not (is_submodule or name == "_abc_impl" or name[0] == "_" == name[-1])


def parts_of(value: Any, module: str) -> dict[Step, Any] | None:
    """Return the value's parts, or None if it is not looked into. A class is looked into only in its own module."""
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
    """Return the numbers and texts in a function's attributes and closure. Another object there is usually a cache."""
    if not (function.__closure__ or vars(function)) or project.is_installed(function.__code__.co_filename):
        return {}
    state: dict[Step, Any] = {(ATTRIBUTE, name): part for name, part in vars(function).items()}
    state |= {(CELL, position): part for position, part in definitions.cell_values(function).items()}
    return {step: part for step, part in state.items() if type(part) in mutability.ATOMS}


class Survey:
    """One pass over modules. Without `thorough`, a large value that is still the same object counts as unchanged."""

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
        except _TooManyParts:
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
            raise _TooManyParts
        above += (id(value),)
        return Node(value, parts={step: self._node(part, module, above) for step, part in parts.items()})

    def _fingerprint(self, value: Any) -> Fingerprint | None:
        if mutability.is_constant(value) or mutability.is_definition(value):
            return None
        if id(value) not in self._fingerprints:
            self._fingerprints[id(value)] = value, fingerprint(value)
        return self._fingerprints[id(value)][1]

    def edits(self, node: Node, value: Any, module: str, steps: Steps = ()) -> Iterator[Edit]:
        """Yield how the parts of `value` differ from `node`, and bring `node` up to date."""
        assert node.parts is not None
        parts = parts_of(value, module)
        if parts is None or (isinstance(value, list) and len(parts) != len(node.parts)):
            fresh = self.of(value, module)
            node.content, node.parts = fresh.content, fresh.parts
            yield Edit(steps, REFILL, value)
            return
        if node.kind is types.FunctionType and not node.parts.keys() <= parts.keys():
            node.parts = None  # The function has created an object on demand, which the actor's copy will do too.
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
        """Return the edits inside `value`, which must be the very object that `node` was made of."""
        if node.parts is not None:
            return self.edits(node, value, module, steps)
        if type(node.content) is not Fingerprint or (node.is_large and not self._thorough):
            return ()
        before, node.content = node.content, self._fingerprint(value)
        return () if node.content == before else [Edit(steps, REFILL, value)]


def _is_same(node: Node, value: Any) -> bool:
    if node.kind is not type(value):
        return False
    if node.kind in mutability.ATOMS:
        return node.content is value or bool(node.content == value)
    if node.identity is None and issubclass(node.kind, PurePath):
        return bool(node.content == str(value))
    return node.identity in (id(value), None)


def large_bytes(node: Node) -> int:
    """Return the size of the parts that only a thorough survey compares."""
    if node.parts:
        return sum(map(large_bytes, node.parts.values()))
    return int(node.content.size) if node.is_large else 0


def forget_identities(node: Node) -> Node:
    """Make the node match any equal value, since it was made of a rebuilt value and not of the module's own."""
    node.identity = None  # type: ignore[assignment]
    for part in (node.parts or {}).values():
        forget_identities(part)
    return node


class _Checksum(pickle.Pickler):
    """Computes the checksum of a pickle without keeping it. Where pickling is slow or has effects, an id is used.

    The pickle is never loaded, so `max` serves as an arbitrary function in the reductions.
    """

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
        # Only a lasting object may go by its id. Other constants, like an array's shape, are made anew for each pickle.
        is_lasting = mutability.is_definition(value) or hasattr(kind, "__xparl_lease__")
        if is_lasting or (mutability.is_constant(value) and hasattr(value, "__array_interface__") and value.ndim):
            return max, (id(value),)
        return NotImplemented


def _elements(tensor: Any) -> Any:
    try:
        return tensor.detach().numpy()
    except (TypeError, RuntimeError):  # The tensor is on a GPU, or of a type that NumPy lacks.
        return None


def fingerprint(value: Any) -> Fingerprint | None:
    """Return the checksum and the size of the value's pickle, or None if the value cannot be pickled."""
    pickler = _Checksum()
    try:
        pickler.dump(value)
    except Exception:
        return None
    return Fingerprint(pickler.checksum, pickler.size)
