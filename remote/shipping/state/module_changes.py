"""Recording the changes that a program makes to its own modules after importing them.

The modules are compared with their snapshots before and after each import, and before a call. What changes during an
import happens again when the actor imports that module. What changes between imports is a setting, and is sent. Each
import has a number, its *epoch*, so that the actor can show each module the settings that it saw in the client.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

from remote.shipping import imports, project
from remote.shipping.environment import variables
from remote.shipping.state import mutability, run_folders, snapshots
from remote.shipping.state.snapshots import ATTRIBUTE, Edit, Node, Survey

_ALWAYS_COMPARED_BYTES = 1024 * 1024
_PAUSES_PER_COMPARISON = 20


class Change:
    """Edits of one module that were made before the import numbered `epoch`. They arrive together or not at all."""

    def __init__(self, module: str, epoch: int, edits: list[Edit]) -> None:
        self.id, self.module, self.epoch, self.edits = os.urandom(8).hex(), module, epoch, edits
        self.packed: Any = None
        """The pickled form, which `pack_changes.py` makes when an actor first needs it."""


class ChangeHistory:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.changes: list[Change] = []
        self.epoch = self.version = 0
        """`version` rises with each change that is recorded."""
        self.epochs: dict[str, int] = {}
        """For each module, the epoch of its import."""
        self.registrars: dict[str, list[str]] = {}
        """For each module, the other modules whose import changed it, as a plugin changes a registry."""
        self.variables: dict[str, variables.Variables] = {}
        """For each module, the variables that the program had set when it was imported."""
        self.snapshots: dict[str, Node] = {}
        self._next_checks: dict[tuple[str, str], float] = {}
        self._unread: list[str] = []
        """Modules that were adopted, and whose source has not yet been searched for their first values."""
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
        if imports.provider is None and (edits := run_folders.run_paths(sys.modules[name], name, began_ns)):
            self._record(Change(name, self.epochs[name], edits))

    @contextlib.contextmanager
    def ignoring_changes(self) -> Iterator[None]:
        """Do not record what changes in this block, in which an actor applies its creator's changes."""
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
                from remote.shipping.state import earlier_imports

                namespace = project.namespace_of(sys.modules[name])
                if found := earlier_imports.recover(namespace):
                    imports.note_running(name, found)
                    self.epochs[name], self.variables[name] = 0, variables.set_by_program()
                    if not getattr(namespace.get("__spec__"), "_initializing", False):
                        self.snapshots[name] = Survey(thorough=True).of_module(name)
                    self._unread.append(name)
            self._modules_seen = len(sys.modules)

    @contextlib.contextmanager
    def caught_up(self) -> Iterator[None]:
        """Compare all modules thoroughly once, and skip the comparisons that the block would ask for."""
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
                from remote.shipping.state import earlier_imports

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
        """Look inside these large globals. One of over a megabyte is skipped if it has been compared too recently."""
        with self.lock:
            for module, name in () if self._is_caught_up else places:
                value = project.namespace_of(sys.modules.get(module)).get(name)
                node, began = self.nodes_of(module).get((ATTRIBUTE, name)), time.monotonic()
                if not node or node.identity != id(value) or began < self._next_checks.get((module, name), 0):
                    continue
                if edits := list(Survey(thorough=True).edits_inside(node, value, module, ((ATTRIBUTE, name),))):
                    self._record(Change(module, self.epoch + 1, edits))
                elif snapshots.large_bytes(node) > _ALWAYS_COMPARED_BYTES:
                    self._next_checks[module, name] = began + _PAUSES_PER_COMPARISON * (time.monotonic() - began)

    def nodes_of(self, module: str) -> dict[snapshots.Step, Node]:
        snapshot = self.snapshots.get(module)
        return (snapshot and snapshot.parts) or {}

    def _edits(self, thorough: bool) -> list[tuple[str, list[Edit]]]:
        survey, found = Survey(thorough), []
        for name, node in list(self.snapshots.items()):
            if id(sys.modules.get(name)) != node.identity:
                self._forget(name)
            elif edits := list(survey.edits(node, sys.modules[name], name)):
                found.append((name, edits))
        return found

    def _record(self, change: Change) -> None:
        """Drop the edits that the change replaces. A number or text of an earlier epoch stays, as imports saw it."""
        replaced = {edit.steps for edit in change.edits if edit.action != snapshots.REFILL}
        refilled = {edit.steps for edit in change.edits if edit.action == snapshots.REFILL}

        def stays(edit: Edit, epoch: int) -> bool:
            if epoch < change.epoch and type(edit.value) in mutability.ATOMS:
                return True
            above = {edit.steps[:length] for length in range(1, len(edit.steps))}
            same = edit.steps in replaced or (edit.steps in refilled and edit.action == snapshots.REFILL)
            return not same and replaced.isdisjoint(above) and refilled.isdisjoint(above)

        self.keep_edits(change.module, stays)
        self.changes.append(change)
        self.version += 1

    def keep_edits(self, module: str, stays: Callable[[Edit, int], bool]) -> None:
        """Drop each of the module's edits for which `stays(edit, epoch)` is false."""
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
        """Put the source's values into the snapshot, since the program may have changed them before xparl looked."""
        from remote.shipping.state import earlier_imports

        if name not in sys.modules:
            return
        survey = Survey(thorough=True)
        if name not in self.snapshots:  # This module imported `remote`, and so was unfinished when it was adopted.
            self.snapshots[name] = survey.of_module(name)
        namespace = project.namespace_of(sys.modules[name])
        self._note_run_paths(name, earlier_imports.process_start_ns())
        for steps, value in earlier_imports.literal_settings(imports.running[name].source, namespace):
            if parts := self._parts_with(name, steps):
                parts[steps[-1]] = snapshots.forget_identities(survey.of(value, name))
        for steps in earlier_imports.assigned_by_script(name):
            parts = self._parts_with(name, steps)
            if parts and _is_plain(parts[steps[-1]]):
                parts[steps[-1]] = Node(object())  # No value matches this node, so the present one counts as a change.

    def _parts_with(self, module: str, steps: snapshots.Steps) -> dict[snapshots.Step, Node]:
        """Return the parts of the snapshot among which the steps end, or none if the steps lead nowhere."""
        parts = self.nodes_of(module)
        for step in steps[:-1]:
            parts = (parts[step].parts or {}) if step in parts else {}
        return parts if steps[-1] in parts else {}

    def after_fork(self) -> None:
        self.lock, self._is_caught_up = threading.RLock(), False


def _is_plain(node: Node) -> bool:
    """Whether the value can surely be sent. It is sent even if the script's assignment to it has not run yet."""
    if node.parts is None:
        return node.kind in mutability.ATOMS or node.content is not None
    return all(map(_is_plain, node.parts.values()))


history = ChangeHistory()
os.register_at_fork(after_in_child=history.after_fork)
