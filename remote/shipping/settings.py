"""The changes that a program makes to its own modules after importing them.

A module is looked at before and after each import, and when an actor needs to know. What changes during an import is
the import's doing, and happens again in the actor. What changes between imports is a setting, which travels. Imports
are numbered, so that the actor can show each module the settings that it saw at home (`replay.py`).
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Container, Iterator
from types import ModuleType
from typing import Any

from remote.shipping import imports, project, snapshots, structure
from remote.shipping.snapshots import Edit, Node, Survey


class Change:
    """Edits of one module, made before the import of number `epoch`. They arrive together or not at all."""

    def __init__(self, module: str, epoch: int, edits: list[Edit]) -> None:
        self.id, self.module, self.epoch, self.edits = os.urandom(8).hex(), module, epoch, edits
        self.packed: Any = None
        """Left to `packing.py`, which pickles it when an actor first needs it."""


class History:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.changes: list[Change] = []
        self.epoch = 0
        self.epochs: dict[str, int] = {}
        """The number of the import that brought each module."""
        self.registrars: dict[str, list[str]] = {}
        """For a module, the others whose import changed it."""
        self.snapshots: dict[str, Node] = {}
        self._unread: list[str] = []
        """Modules that were adopted, and whose source has not yet been searched for what they began with."""
        self._modules_seen = 0
        self._is_caught_up = False
        self._thread = threading.local()

    @contextlib.contextmanager
    def importing(self, module: ModuleType) -> Iterator[None]:
        name, outermost = module.__name__, not getattr(self._thread, "importing", False)
        with self.lock:
            if outermost:
                self.note_changes(thorough=False)
                self.epoch += 1
            self._forget(name)
            self.epochs[name] = self.epoch
        self._thread.importing = True
        try:
            yield
        finally:
            self._thread.importing = not outermost
        with self.lock:
            for changed, _ in self._edits(thorough=False) if outermost else ():
                self.registrars.setdefault(changed, []).append(name)
            if sys.modules.get(name) is module:
                self.snapshots[name] = Survey(thorough=True).of_module(name)

    @contextlib.contextmanager
    def overlooking(self) -> Iterator[None]:
        """What changes in this block is not this process's doing."""
        self.note_changes(thorough=False)
        try:
            yield
        finally:
            with self.lock:
                self._edits(thorough=False)

    def adopt_unseen(self) -> None:
        """Take in the modules that were imported before `remote`, or by another loader."""
        with self.lock:
            if self._modules_seen == len(sys.modules):
                return
            for name in imports.unseen_modules():
                from remote.shipping import earlier_imports

                if found := earlier_imports.recover(project.namespace_of(sys.modules[name])):
                    imports.running[name], self.epochs[name] = found, 0
                    imports.counts["imports"] += 1
                    if not getattr(project.namespace_of(sys.modules[name]).get("__spec__"), "_initializing", False):
                        self.snapshots[name] = Survey(thorough=True).of_module(name)
                    self._unread.append(name)
            self._modules_seen = len(sys.modules)

    @contextlib.contextmanager
    def caught_up(self) -> Iterator[None]:
        """One thorough look, which holds for all that the block does."""
        with self.lock:
            self.catch_up(thorough=True)
            self._is_caught_up = True
            try:
                yield
            finally:
                self._is_caught_up = False

    def catch_up(self, thorough: bool) -> None:
        with self.lock:
            if self._is_caught_up:
                return
            self.adopt_unseen()
            self.note_changes(thorough)
            unread, self._unread = self._unread, []
            for name in unread:
                self._rewind_to_source(name)
            if unread:
                self.note_changes(thorough=False)

    def note_changes(self, thorough: bool) -> None:
        with self.lock:
            for module, edits in self._edits(thorough):
                self._record(Change(module, self.epoch + 1, edits))

    def _edits(self, thorough: bool) -> list[tuple[str, list[Edit]]]:
        survey, found = Survey(thorough), []
        for name, node in list(self.snapshots.items()):
            if id(sys.modules.get(name)) != node.identity:
                self._forget(name)
            elif edits := list(survey.edits(node, sys.modules[name], name)):
                found.append((name, edits))
        return found

    def _record(self, change: Change) -> None:
        """Drop what it replaces. A number or a text of an earlier epoch stays, for the modules that were shown it."""
        replaced = {edit.steps for edit in change.edits if edit.action != snapshots.REFILL}
        refilled = {edit.steps for edit in change.edits if edit.action == snapshots.REFILL}

        def stays(edit: Edit, epoch: int) -> bool:
            if epoch < change.epoch and type(edit.value) in structure.ATOMS:
                return True
            above = {edit.steps[:length] for length in range(1, len(edit.steps))}
            same = edit.steps in replaced or (edit.steps in refilled and edit.action == snapshots.REFILL)
            return not same and replaced.isdisjoint(above) and refilled.isdisjoint(above)

        self._keep(change.module, stays)
        self.changes.append(change)

    def drop(self, module: str, names: Container[str]) -> None:
        """The changes to these globals do not travel."""
        self._keep(module, lambda edit, _: edit.steps[0][1] not in names)

    def _keep(self, module: str, stays: Callable[[Edit, int], bool]) -> None:
        kept = []
        for old in self.changes:
            edits = [edit for edit in old.edits if old.module != module or stays(edit, old.epoch)]
            if len(edits) == len(old.edits):
                kept.append(old)
            elif edits:
                kept.append(Change(old.module, old.epoch, edits))
        self.changes = kept

    def _forget(self, name: str) -> None:
        self.snapshots.pop(name, None)
        self.changes = [change for change in self.changes if change.module != name]

    def _rewind_to_source(self, name: str) -> None:
        """The program may have changed the module before we saw it. Its source tells what some values were."""
        from remote.shipping import earlier_imports

        if name not in sys.modules:
            return
        survey = Survey(thorough=True)
        if name not in self.snapshots:  # it was the one that imported `remote`
            self.snapshots[name] = survey.of_module(name)
        namespace = project.namespace_of(sys.modules[name])
        for steps, value in earlier_imports.literal_settings(imports.running[name].source, namespace):
            parts = self.snapshots[name].parts
            for step in steps[:-1]:
                parts = parts[step].parts if parts and step in parts else None
            if parts and steps[-1] in parts:
                parts[steps[-1]] = snapshots.forget_identities(survey.of(value, name))

    def after_fork(self) -> None:
        self.lock, self._is_caught_up = threading.RLock(), False


history = History()
os.register_at_fork(after_in_child=history.after_fork)
