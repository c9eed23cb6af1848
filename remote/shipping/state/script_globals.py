"""Slots: the script's globals and the attributes of its classes, each pickled by itself with a version.

A slot never changes. When its value has changed, a new slot with a new version takes its place. So a call that holds
its slots can be sent late, or again, and still sees the values from when it was made.
"""

from __future__ import annotations

import os
import sys
import time
import weakref
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from remote.calls.pickling import definitions, errors, singletons, values
from remote.calls.pickling.values import Payload
from remote.shipping import project
from remote.shipping.code import namespaces, script_imports
from remote.shipping.code.namespaces import SHELL, Key
from remote.shipping.state import module_changes, mutability, snapshots
from remote.shipping.state.change_check import ChangeCheck
from remote.shipping.state.pickling import MODULE, Need, Reference, StatePickler, needs_of

SHELLS, DEFINITIONS, CLASS_DATA, DATA = range(4)
"""A slot's rank, which is the order of loading. Loading an object may need its class's methods and attributes."""

_ABSENT = object()
_COSTLY_S = 0.0005
_latest: weakref.WeakValueDictionary[Key, Slot] = weakref.WeakValueDictionary()


class Unsendable(Exception):
    """A global or a setting cannot be pickled."""


class Slot:
    def __init__(self, key: Key, previous: Slot | None) -> None:
        self.key, self.check = key, ChangeCheck()
        self.needs: set[Need] = set()
        self.receivers = 0
        self._owner = namespaces.by_token.get(key[0])
        self._class: Any = definitions.known(key[0]) if self._owner is None else None
        self._is_reference = self.is_exact = True
        """`is_exact` means that `check` alone detects every change, so that no pickle need be compared."""
        self._opaque: list[tuple[Any, snapshots.Fingerprint | None]] = []
        began = time.perf_counter()
        self._object, self.value, self.rank = self._read(previous)
        self.is_absent = self._object is _ABSENT
        self.payload, self.mutables = pickle_together([self])
        self.needs |= needs_of(self.payload)
        if self.rank == SHELLS:  # A shell joins no group: it must load by itself, as it may be another class's base.
            self.mutables = {}
        slow = time.perf_counter() - began > _COSTLY_S or values.size_of(self.payload) > snapshots.LARGE_BYTES
        self.is_costly = slow and not self.is_exact
        unchanged = previous and previous._object is self._object and _is_equal(previous.payload, self.payload)
        self.version: str = previous.version if previous and (unchanged or self.rank == SHELLS) else os.urandom(8).hex()

    @property
    def title(self) -> str:
        name = self.key[1]
        if self._class is None:
            return f"the script's global {name!r}"
        return f"{self._class.__name__}.{name}" if name else f"the class {self._class.__name__}"

    def _read(self, previous: Slot | None) -> tuple[Any, Any, int]:
        """Watch the slot's place, and return its object, what is pickled for that object, and its rank."""
        token, name = self.key
        if self._owner is not None:
            return self._read_global(self._owner, name, previous)
        cls, members = self._class, vars(self._class)
        if name == SHELL:
            parts = definitions.parts_of(cls)
            self.check.watch_size(members)
            self.needs = {(token, attribute) for attribute in parts.attributes}
            self.needs |= {n for n in (previous.needs if previous else ()) if isinstance(n, tuple) and n[0] == token}
            if cls.__module__ == "__main__" and (main := namespaces.main_token()):
                self.needs |= {(main, name) for name in definitions.annotated_names(definitions.annotations_of(cls))}
            return cls, Reference(definitions.once, *parts[:3]), SHELLS
        if name == "_abc_impl" or (name not in members and name[:2] == "__"):
            return cls, definitions.parts_of(cls).attributes.get(name, _ABSENT), DEFINITIONS
        value = members.get(name, _ABSENT)
        self.check.watch_place(members, name)
        is_machinery = name[0] == "_" == name[-1] and not mutability.is_definition(value)
        if not is_machinery:
            self._watch_inside(value)
        return value, value, DEFINITIONS if is_machinery or mutability.is_definition(value) else CLASS_DATA

    def _read_global(self, owner: dict[str, Any], name: str, previous: Slot | None) -> tuple[Any, Any, int]:
        value = owner.get(name, _ABSENT)
        self.check.watch_place(owner, name)
        if type(value) in (list, dict) and (found := singletons.name_of(value)):
            return value, Reference(singletons.find, *found), DEFINITIONS
        if origin := _origin_of(name, value):
            # The object belongs to a module, so the slot only refers to it, and the actor's own import computes it.
            self.check.watch_place(vars(sys.modules[origin[0]]), origin[1])
            opaque = [(part, snapshots.fingerprint(part)) for part in self.check.watch_inside(value)]
            self._opaque = [(part, fingerprint) for part, fingerprint in opaque if fingerprint]
            self.is_exact = not self._opaque
            self.needs.add((MODULE, origin[0]))
            if previous:
                module_changes.history.catch_up(thorough=True)
            return value, Reference(namespaces.find_in_module, *origin), DATA
        self._watch_inside(value)
        return value, value, DEFINITIONS if mutability.is_definition(value) or type(value) in mutability.ATOMS else DATA

    def _watch_inside(self, value: Any) -> None:
        self._is_reference = False
        self.is_exact = all(map(singletons.name_of, self.check.watch_inside(value)))

    def has_same_content(self) -> bool:
        """Do the slow part of the check, which a slot needs unless it is exact."""
        if self._is_reference:
            return all(snapshots.fingerprint(part) == fingerprint for part, fingerprint in self._opaque)
        try:
            return _is_equal(self.payload, values.dump(_box([self]), StatePickler))
        except Exception:
            return False


def current(key: Key, skip_costly: bool = False) -> Slot:
    """Return the slot for the key's present value. With `skip_costly`, a slow comparison is taken to find no change."""
    slot = _latest.get(key)
    if slot and slot.check.holds() and (slot.is_exact or (skip_costly and slot.is_costly) or slot.has_same_content()):
        return slot
    _latest[key] = fresh = Slot(key, slot)
    return fresh


def _origin_of(name: str, value: Any) -> tuple[str, str] | None:
    """Return the module and the attribute that a global came from, if the actor can find the same object there."""
    if value is _ABSENT or (mutability.is_definition(value) and definitions.is_importable(value)):
        return None
    origin = script_imports.origin_of(name, value)
    if origin or mutability.is_constant(value):
        return origin
    assigned = set()
    for change in module_changes.history.changes:
        edits = (edit for edit in change.edits if edit.action == snapshots.SET and len(edit.steps) == 1)
        assigned |= {(change.module, edit.steps[0][1]) for edit in edits}
    for module in () if type(value) is tuple else list(module_changes.history.snapshots):
        for attribute, other in project.namespace_of(sys.modules.get(module)).copy().items():
            if other is value and (module, attribute) not in assigned:
                return module, attribute
    return None


def _box(slots: Iterable[Slot]) -> SimpleNamespace:
    return SimpleNamespace(found={slot.key: slot.value for slot in slots if slot.value is not _ABSENT})


def pickle_together(slots: list[Slot]) -> tuple[Payload, dict[int, Any]]:
    """Return the pickle, and its mutable objects by id. Another slot that holds one of those must join this pickle."""
    picklers: list[StatePickler] = []

    def make(*args: Any) -> StatePickler:
        picklers.append(StatePickler(*args))
        return picklers[-1]

    try:
        payload = values.captured(values.dump(_box(slots), make))
    except Exception as error:
        raise Unsendable(
            f"{slots[0].title} is used by code that runs in an actor, and cannot be sent there: "
            f"{errors.summary(error)}. Make it in the actor, or in connect(setup=...)"
        ) from error
    return payload, {identity: part for identity, (_, part) in picklers[-1].memo.copy().items() if _is_mutable(part)}


def _is_mutable(value: Any) -> bool:
    if type(value) is tuple or mutability.is_constant(value):
        return False
    if type(value).__name__ == "function":
        return not (definitions.is_stateless(value) or definitions.is_importable(value))
    return type(value) in (list, dict) or not singletons.name_of(value)


def _is_equal(kept: Payload, fresh: Payload) -> bool:
    """Compare with `startswith`, a memcmp, since `==` on views goes item by item. `kept` has views of whole `bytes`."""
    if kept[0] != fresh[0] or len(kept[1]) != len(fresh[1]):
        return False
    pairs = zip(kept[1], fresh[1], strict=True)
    return all(len(old) == len(new) and old.obj.startswith(new) for old, new in pairs)  # type: ignore[attr-defined]


class SlotGroup(NamedTuple):
    """Slots that share objects. They are sent in one pickle, so that they share those objects in the actor too."""

    slots: list[Slot]
    payload: Payload


def slot_groups_of(slots: Mapping[Key, Slot], earlier: Iterable[SlotGroup] = ()) -> list[SlotGroup]:
    """Group the slots, in the order of loading. An `earlier` group with the same slots is not pickled again."""
    groups: dict[Key, list[Slot]] = {key: [slot] for key, slot in slots.items()}
    holders: dict[int, Key] = {}
    for key, slot in slots.items():
        for other in {holders[identity] for identity in slot.mutables.keys() & holders.keys()}:
            if groups[other] is not groups[key]:
                merged = groups[other] + groups[key]
                groups.update((member.key, merged) for member in merged)
        holders.update(dict.fromkeys(slot.mutables, key))
    reusable = {frozenset(map(id, slot_group.slots)): slot_group for slot_group in earlier}
    slot_groups = []
    for group in {id(group): group for group in groups.values()}.values():
        slot_group = reusable.get(frozenset(map(id, group)))
        slot_groups.append(slot_group or SlotGroup(group, pickle_together(group)[0] if group[1:] else group[0].payload))
    tokens = {token for token, _ in slots} & namespaces.by_token.keys()
    defined = {(token, name): n for token in tokens for n, name in enumerate(list(namespaces.by_token[token]))}
    return sorted(slot_groups, key=lambda group: max((slot.rank, defined.get(slot.key, 0)) for slot in group.slots))
