"""Updates, which bring one actor from the view that it has to the view that a call needs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from remote.calls.pickling.values import Payload, size_of
from remote.resources import format_size
from remote.shipping.code.modules import Module, module_of
from remote.shipping.code.namespaces import Key
from remote.shipping.environment import variables
from remote.shipping.environment.variables import Variables
from remote.shipping.imports import Imported
from remote.shipping.state import mutability
from remote.shipping.state.module_changes import history
from remote.shipping.state.pickling import MODULE, needs_of
from remote.shipping.state.script_globals import Slot
from remote.shipping.state.views import View

ALL_CALLS = "*"
_NOTICEABLE_BYTES = 100 * 1024 * 1024
_warned_about: set[Key] = set()


class Pickle(msgspec.Struct):
    body: bytes
    buffers: tuple[int, int]
    """The start and the end of this pickle's buffers in the record's list of buffers."""

    @classmethod
    def of(cls, payload: Payload, buffers: list[memoryview]) -> Pickle:
        buffers += payload[1]
        return cls(payload[0], (len(buffers) - len(payload[1]), len(buffers)))

    def payload(self, buffers: Sequence[Any]) -> Payload:
        return self.body, buffers[slice(*self.buffers)]


class SlotValues(msgspec.Struct):
    versions: list[tuple[Key, str]]
    pickle: Pickle


class Setting(msgspec.Struct):
    id: str
    module: str
    epoch: int
    error: str
    needs: list[Key]
    pickle: Pickle | None
    """None if the actor already has this change."""


class Update(msgspec.Struct, omit_defaults=True):
    """The master stores one with a restartable actor's constructor, so a new field needs a default."""

    overrides: bool = True
    """If false, the update only adds what the actor lacks, since one actor must not overwrite another's globals."""
    values: list[SlotValues] = []
    settings: list[Setting] | None = None
    """All the changes to modules that hold now, or None if they are as before."""
    epochs: dict[str, int] = {}
    registrars: dict[str, list[str]] = {}
    modules: dict[str, Module] = {}
    variables: list[tuple[bytes, bytes | None]] = []
    earlier_variables: dict[str, Variables] | None = None
    """The variables that each module saw as it was imported."""
    waits_for: list[str] = []
    """The methods whose running calls must end first."""


class Sent:
    """What one actor has been sent. The lock of the actor's call queue guards it."""

    def __init__(self, overrides: bool, say: Callable[[str], object], modules: dict[str, Imported]) -> None:
        self._overrides, self._say, self._first_modules = overrides, say, modules
        self.is_near = False
        """Whether the actor shares the client's folder, and so may be told secrets."""
        self._slots: dict[Key, Slot] = {}
        self._variables: Variables | None = None
        self.forget()

    def forget(self) -> None:
        """Send everything again, since updates in transit may be lost. The actor skips the versions that it has."""
        self.view: View | None = None
        self._sure: set[Key] = set()  # These keys were sent since the last `forget`, and so cannot be lost.
        self._changes: list[str] | None = None
        self._modules: dict[str, Imported] = self._first_modules
        self._variables = self._variables and dict.fromkeys(self._variables, b"\0")  # No real value has a NUL.

    def copy(self) -> Sent:
        twin = copy.copy(self)
        twin._slots, twin._sure = dict(self._slots), set(self._sure)
        for slot in self._slots.values():
            self._count_receiver(slot)
        return twin

    def advance(self, view: View, buffers: list[memoryview], counts: bool = True) -> tuple[Update, set[Key]]:
        """Return the update that leads to the view, and the keys of the slots that it changes rather than adds."""
        update, changed = Update(self._overrides), set()
        for slots, payload in view.slot_groups:
            stale = [slot for slot in slots if self._is_stale(slot)]
            if stale:
                versions = [(slot.key, slot.version) for slot in slots]
                update.values.append(SlotValues(versions, Pickle.of(payload, buffers)))
            for slot in stale:
                if slot.key in self._slots and self._slots[slot.key].version != slot.version:
                    changed.add(slot.key)
                if counts:
                    self._count_receiver(slot)
                self._slots[slot.key] = slot
                self._sure.add(slot.key)
        if view.modules:
            self._advance_modules(view, update, buffers)
            self._advance_variables(view, update)
        self.view = view
        return update, changed

    def _is_stale(self, slot: Slot) -> bool:
        had = self._slots.get(slot.key)
        if had is None:
            return not slot.is_absent
        return had.version != slot.version or slot.key not in self._sure

    def _advance_modules(self, view: View, update: Update, buffers: list[memoryview]) -> None:
        update.modules = {
            name: module_of(module) for name, module in view.code.items() if self._modules.get(name) is not module
        }
        ids = [change.id for change in view.changes]
        if ids != self._changes or update.modules:
            update.epochs, update.registrars = dict(history.epochs), dict(history.registrars)
            update.settings = []
            for change in view.changes:
                pickle = None if change.id in (self._changes or ()) else Pickle.of(change.payload, buffers)
                if pickle and (size := size_of(change.payload)) > _NOTICEABLE_BYTES:
                    self._warn_once(
                        (MODULE, change.module),
                        f"the program has put {format_size(size)} into the globals of {change.module}, and each actor "
                        "gets a copy. If that is a cache, empty it before you make actors",
                    )
                needs = [need for need in needs_of(change.payload) if isinstance(need, tuple)]
                update.settings.append(Setting(change.id, change.module, change.epoch, change.error, needs, pickle))
        self._changes, self._modules = ids, view.code

    def _advance_variables(self, view: View, update: Update) -> None:
        """Add the variables that have changed. Those of the first view reach the actor at its start instead."""
        before, now = self._variables, view.variables
        for name in () if before is None else before.keys() | now.keys():
            value = now[name] if name in now else variables.initial.get(name)
            if before is not None and before.get(name, b"\0") != now.get(name, b"\0"):
                may_know = self.is_near or value is None or variables.may_go_far(name, value)
                update.variables.append((name, value if may_know else None))
        if update.variables or update.settings is not None:
            update.earlier_variables = variables.earlier_values(dict(history.variables), now)
        self._variables = now

    def _count_receiver(self, slot: Slot) -> None:
        slot.receivers += 1
        if slot.receivers == 2 and any(map(mutability.is_random_generator, slot.mutables.values())):
            self._warn_once(
                slot.key,
                f"{slot.title} holds a random generator. Each actor gets a copy, so all draw the same numbers. "
                "For different ones, make a generator in each actor",
            )

    def _warn_once(self, key: Key, text: str) -> None:
        if key not in _warned_about:
            _warned_about.add(key)
            self._say(text)
