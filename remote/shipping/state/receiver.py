"""Applying an `Update` in an actor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from remote.calls.pickling import definitions, values
from remote.shipping import imports
from remote.shipping.code import namespaces
from remote.shipping.code.modules import Catalog
from remote.shipping.code.namespaces import SHELL, Key
from remote.shipping.environment import variables
from remote.shipping.state import pack_changes
from remote.shipping.state.apply_changes import ChangeApplier
from remote.shipping.state.module_changes import history
from remote.shipping.state.updates import SlotValues, Update


class Receiver:
    def __init__(self) -> None:
        self.applier = ChangeApplier()
        imports.around_import.append(self.applier.importing)
        self._versions: dict[Key, str] = {}
        self._classes: list[type] = []
        """Keeps the classes alive even when they have no instance, since a caller sends each class only once."""

    def apply(self, update: Update, buffers: Sequence[Any], callers_classes: set[str]) -> None:
        """Apply as much as possible, then raise the first error. A global that fails is removed, not left stale."""
        errors: list[Exception] = []
        for slot_group in update.values:
            callers_classes.update(token for (token, name), _ in slot_group.versions if name == SHELL)
            if keys := self._wanted(slot_group, update.overrides):
                load = functools.partial(self._load, slot_group, keys, buffers, errors)
                namespaces.arriving.update(dict.fromkeys(keys, load))
        variables.apply(update.variables)
        if update.earlier_variables is not None:
            self.applier.variables = update.earlier_variables
        if update.settings is not None:
            try:
                self._apply_to_modules(update, buffers)
            except Exception as error:
                errors.append(error)
        while namespaces.arriving:
            next(iter(namespaces.arriving.values()))()
        if errors:
            raise errors[0]

    def _wanted(self, slot_group: SlotValues, overrides: bool) -> list[Key]:
        if not overrides:
            return [key for key, _ in slot_group.versions if key not in self._versions and not _is_there(key)]
        stale = any(self._versions.get(key) != version for key, version in slot_group.versions)
        return [key for key, _ in slot_group.versions] if stale else []

    def _load(self, slot_group: SlotValues, keys: list[Key], buffers: Sequence[Any], errors: list[Exception]) -> None:
        for key in keys:
            del namespaces.arriving[key]
        self._versions.update((key, version) for key, version in slot_group.versions if key in keys)
        found = {}
        try:
            found = values.load(*slot_group.pickle.payload(buffers)).found
        except Exception as error:
            errors.append(error)
        for key in keys:
            try:
                self._assign(key, found)
            except Exception as error:
                errors.append(error)

    def _assign(self, key: Key, found: dict[Key, Any]) -> None:
        token, name = key
        if name == SHELL:
            self._classes.append(found[key])
            definitions.mark_complete(found[key])
        elif (token, SHELL) in self._versions or (token, SHELL) in namespaces.arriving or definitions.known(token):
            cls = namespaces.find_class(token)
            if key in found:
                definitions.set_attribute(cls, name, found[key])
            elif name in vars(cls):
                delattr(cls, name)
        elif key in found:
            namespaces.find_namespace(token)[name] = found[key]
        else:
            namespaces.find_namespace(token).pop(name, None)

    def _apply_to_modules(self, update: Update, buffers: Sequence[Any]) -> None:
        applier, had = self.applier, {change.id: change for change in self.applier.changes}
        changes = []
        for new in update.settings or ():
            if new.id not in had and new.pickle:
                body, pieces = new.pickle.payload(buffers)
                attached = values.Attached([memoryview(bytes(piece)) for piece in pieces], needs=set(new.needs))
                had[new.id] = pack_changes.PackedChange(new.id, new.module, new.epoch, (body, attached), new.error)
            changes.append(had[new.id])
        applier.epochs, applier.registrars = update.epochs, update.registrars
        history.epoch = max(history.epoch, *update.epochs.values(), 0)
        pack_changes.inherited[:] = changes
        if not (changes or applier.changes or update.modules or history.snapshots):
            return
        with history.ignoring_changes():
            applier.replace(changes)
            if isinstance(imports.provider, Catalog):
                imports.provider.update(update.modules)
            applier.align()


def _is_there(key: Key) -> bool:
    token, name = key
    cls = definitions.known(token)
    return name in (namespaces.by_token.get(token, ()) if cls is None else vars(cls))
