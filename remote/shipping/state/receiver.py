"""In an actor: applying an `Update`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from remote.calls.pickling import definitions, values
from remote.shipping import imports
from remote.shipping.code.modules import Catalog
from remote.shipping.environment import variables
from remote.shipping.state import namespaces, packing
from remote.shipping.state.apply_changes import ChangeApplier
from remote.shipping.state.module_changes import history
from remote.shipping.state.namespaces import SHELL, Key
from remote.shipping.state.packing import PackedChange
from remote.shipping.state.updates import Update, Values


class Receiver:
    def __init__(self) -> None:
        self.replay = ChangeApplier()
        imports.around_import.append(self.replay.importing)
        self._versions: dict[Key, str] = {}
        self._classes: list[type] = []
        """A caller sends a class once, so it must stay though no object of it does."""

    def apply(self, update: Update, buffers: Sequence[Any], callers_classes: set[str]) -> None:
        """Applies all that it can, and then raises the first error. A global that failed is removed, not left stale."""
        errors: list[Exception] = []
        for slot_group in update.values:
            callers_classes.update(token for (token, name), _ in slot_group.versions if name == SHELL)
            if keys := self._wanted(slot_group, update.overrides):
                load = functools.partial(self._load, slot_group, keys, buffers, errors)
                namespaces.arriving.update(dict.fromkeys(keys, load))
        variables.apply(update.variables)
        if update.earlier_variables is not None:
            self.replay.variables = update.earlier_variables
        if update.settings is not None:
            try:
                self._apply_to_modules(update, buffers)
            except Exception as error:
                errors.append(error)
        while namespaces.arriving:
            next(iter(namespaces.arriving.values()))()
        if errors:
            raise errors[0]

    def _wanted(self, slot_group: Values, overrides: bool) -> list[Key]:
        if not overrides:
            return [key for key, _ in slot_group.versions if key not in self._versions and not _is_there(key)]
        stale = any(self._versions.get(key) != version for key, version in slot_group.versions)
        return [key for key, _ in slot_group.versions] if stale else []

    def _load(self, slot_group: Values, keys: list[Key], buffers: Sequence[Any], errors: list[Exception]) -> None:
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
        replay, had = self.replay, {change.id: change for change in self.replay.changes}
        changes = []
        for setting in update.settings or ():
            if setting.id not in had and setting.pickle:
                body, pieces = setting.pickle.payload(buffers)
                attached = values.Attached([memoryview(bytes(piece)) for piece in pieces], needs=set(setting.needs))
                had[setting.id] = PackedChange(
                    setting.id, setting.module, setting.epoch, (body, attached), setting.error
                )
            changes.append(had[setting.id])
        replay.epochs, replay.registrars = update.epochs, update.registrars
        history.epoch = max(history.epoch, *update.epochs.values(), 0)
        packing.inherited[:] = changes
        if not (changes or replay.changes or update.modules or history.snapshots):
            return
        with history.overlooking():
            replay.replace(changes)
            if isinstance(imports.provider, Catalog):
                imports.provider.update(update.modules)
            replay.align()


def _is_there(key: Key) -> bool:
    token, name = key
    cls = definitions.known(token)
    return name in (namespaces.by_token.get(token, ()) if cls is None else vars(cls))
