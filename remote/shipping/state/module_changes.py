"""The changes that a program makes to its own modules after importing them.

A module is looked at before and after each import, and when an actor needs to know. What changes during an import is
the import's doing, and happens again in the actor. What changes between imports is a setting, which travels. Imports
are numbered, so that the actor can show each module the settings that it saw at home (`apply_changes.py`).
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator
from types import ModuleType
from typing import Any

from remote.shipping import imports, project
from remote.shipping.code import import_effects
from remote.shipping.environment import variables
from remote.shipping.state import mutability, snapshots
from remote.shipping.state.snapshots import ATTRIBUTE, Edit, Node, Survey

_ALWAYS_COMPARED_BYTES = 1024 * 1024
_PAUSES_PER_COMPARISON = 20


class Change:
    """Edits of one module, made before the import of number `epoch`. They arrive together or not at all."""

    def __init__(self, module: str, epoch: int, edits: list[Edit]) -> None:
        self.id, self.module, self.epoch, self.edits = os.urandom(8).hex(), module, epoch, edits
        self.packed: Any = None
        """Left to `packing.py`, which pickles it when an actor first needs it."""


class ChangeHistory:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.changes: list[Change] = []
        self.epoch = self.version = 0
        """`version` counts the changes."""
        self.epochs: dict[str, int] = {}
        """The number of the import that brought each module."""
        self.registrars: dict[str, list[str]] = {}
        """For a module, the others whose import changed it."""
        self.variables: dict[str, variables.Variables] = {}
        """For a module, the variables that the program had set when it was imported."""
        self.snapshots: dict[str, Node] = {}
        self._next_checks: dict[tuple[str, str], float] = {}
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
            self.epochs[name], self.variables[name] = self.epoch, variables.set_by_program()
        self._thread.importing, began_ns = True, time.time_ns()
        try:
            yield
        finally:
            self._thread.importing = not outermost
        with self.lock:
            for changed, _ in self._edits(thorough=False) if outermost else ():
                self.registrars.setdefault(changed, []).append(name)
            if sys.modules.get(name) is module:
                self.snapshots[name] = Survey(thorough=True).of_module(name)
                self._note_run_paths(name, began_ns)

    def _note_run_paths(self, name: str, began_ns: int) -> None:
        if imports.provider is None and (edits := import_effects.run_paths(sys.modules[name], name, began_ns)):
            self._record(Change(name, self.epochs[name], edits))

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
                from remote.shipping.code import earlier_imports

                if found := earlier_imports.recover(project.namespace_of(sys.modules[name])):
                    imports.running[name], self.epochs[name] = found, 0
                    self.variables[name] = variables.set_by_program()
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
            if "IPython.extensions.autoreload" in sys.modules:
                from remote.shipping.code import earlier_imports

                earlier_imports.follow_patched_code()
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

    def check_large(self, places: Iterable[tuple[str, str]]) -> None:
        """Look inside these globals. One of several megabytes is passed over if it would take much of the time."""
        with self.lock:
            for module, name in () if self._is_caught_up else places:
                snapshot, value = self.snapshots.get(module), project.namespace_of(sys.modules.get(module)).get(name)
                node = ((snapshot and snapshot.parts) or {}).get((ATTRIBUTE, name))
                began = time.monotonic()
                if not node or node.identity != id(value) or began < self._next_checks.get((module, name), 0):
                    continue
                if edits := list(Survey(thorough=True).edits_inside(node, value, module, ((ATTRIBUTE, name),))):
                    self._record(Change(module, self.epoch + 1, edits))
                elif snapshots.large_bytes(node) > _ALWAYS_COMPARED_BYTES:
                    self._next_checks[module, name] = began + _PAUSES_PER_COMPARISON * (time.monotonic() - began)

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
            if epoch < change.epoch and type(edit.value) in mutability.ATOMS:
                return True
            above = {edit.steps[:length] for length in range(1, len(edit.steps))}
            same = edit.steps in replaced or (edit.steps in refilled and edit.action == snapshots.REFILL)
            return not same and replaced.isdisjoint(above) and refilled.isdisjoint(above)

        self._keep(change.module, stays)
        self.changes.append(change)
        self.version += 1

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
        from remote.shipping.code import earlier_imports

        if name not in sys.modules:
            return
        survey = Survey(thorough=True)
        if name not in self.snapshots:  # it was the one that imported `remote`
            self.snapshots[name] = survey.of_module(name)
        namespace = project.namespace_of(sys.modules[name])
        self._note_run_paths(name, earlier_imports.process_start_ns())
        for steps, value in earlier_imports.literal_settings(imports.running[name].source, namespace):
            if (parts := self._parts_around(name, steps)) and steps[-1] in parts:
                parts[steps[-1]] = snapshots.forget_identities(survey.of(value, name))
        for steps in earlier_imports.assigned_by_script(name):
            if (parts := self._parts_around(name, steps)) and steps[-1] in parts and _is_plain(parts[steps[-1]]):
                parts[steps[-1]] = Node(object())

    def _parts_around(self, module: str, steps: snapshots.Steps) -> dict[snapshots.Step, Node] | None:
        parts = self.snapshots[module].parts
        for step in steps[:-1]:
            parts = parts[step].parts if parts and step in parts else None
        return parts

    def after_fork(self) -> None:
        self.lock, self._is_caught_up = threading.RLock(), False


def _is_plain(node: Node) -> bool:
    """It can surely be sent, should the script's assignment not have run yet."""
    if node.parts is None:
        return node.kind in mutability.ATOMS or node.content is not None
    return all(map(_is_plain, node.parts.values()))


history = ChangeHistory()
os.register_at_fork(after_in_child=history.after_fork)
