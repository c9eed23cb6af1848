"""Applying the client's changes to its modules (`module_changes.py`) in an actor, once each module is imported there.

While a module is imported, the other modules are as they were when the client imported that one. So a default that it
takes from `settings.LR` is the same as in the client, whether the program changed `LR` before that import or after it.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import math
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from remote.calls.pickling import definitions, values
from remote.shipping.environment import variables
from remote.shipping.state import snapshots
from remote.shipping.state.pack_changes import PackedChange
from remote.shipping.state.run_folders import RunPath
from remote.shipping.state.snapshots import ATTRIBUTE, CELL, Step, Steps

_ABSENT = object()


def import_for_effect(name: str) -> None:
    """Import a module for its side effects. The actor may not need those, so a missing module does not stop it."""
    try:
        importlib.import_module(name)
    except ImportError as error:
        print(f"xparl: the program imports {name}, and this actor goes on without it: {error}", file=sys.stderr)


class _Swap:
    """One edit in the actor. `swap` applies it, and a second `swap` takes it back."""

    def __init__(self, module: str, steps: Steps, action: str, value: Any) -> None:
        self._module, self._steps, self._refills = module, steps, action == snapshots.REFILL
        self._other = _ABSENT if action == snapshots.DELETE else value

    def swap(self) -> None:
        holder: Any = sys.modules[self._module]
        for step in self._steps[:-1]:
            holder = _get(holder, step)
            if holder is _ABSENT:
                raise LookupError(f"{self._module} has no {step[1]!r} in the actor, and the program changed that")
        step = self._steps[-1]
        present = _get(holder, step)
        if type(self._other) is RunPath:
            self._other = self._other.instead_of(present)
        before = _refill(present, self._other) if self._refills else None
        if before is None:
            _put(holder, step, self._other)
        self._other = present if before is None else before


def _get(holder: Any, step: Step) -> Any:
    kind, key = step
    if kind == ATTRIBUTE:
        return vars(holder).get(key, _ABSENT)
    if kind == CELL:
        return definitions.cell_values(holder).get(key, _ABSENT)
    return holder[key] if key in (holder if isinstance(holder, dict) else range(len(holder))) else _ABSENT


def _put(holder: Any, step: Step, value: Any) -> None:
    kind, key = step
    if kind == ATTRIBUTE and isinstance(holder, type):
        delattr(holder, key) if value is _ABSENT else setattr(holder, key, value)
        return
    if kind == CELL:
        holder.__closure__[key].cell_contents = None if value is _ABSENT else value
        return
    container = vars(holder) if kind == ATTRIBUTE else holder
    if value is not _ABSENT:
        container[key] = value
    elif key in container:
        del container[key]


def _refill(target: Any, source: Any) -> Any:
    """Give `target` the content of `source`, and return a copy of the old content, or None if that is impossible."""
    if type(target) is not type(source):
        return None
    if hasattr(target, "shape") and type(target).__module__.partition(".")[0] in ("numpy", "torch"):
        if hasattr(target, "grad"):  # Autograd refuses a write to a parameter, but not to its data.
            target, source = getattr(target, "data", target), getattr(source, "data", source)
        if (target.shape, target.dtype) != (source.shape, source.dtype):
            return None
        before = copy.deepcopy(target)
        target[...] = source
    elif isinstance(target, list | bytearray):
        before, target[:] = copy.copy(target), source
    elif isinstance(target, dict | set):
        before = copy.copy(target)
        target.clear()
        target.update(source)
    elif id(type(target).__new__) == id(object.__new__) and getattr(target, "__dict__", None):
        before = object.__new__(type(target))
        vars(before).update(vars(target))
        vars(target).clear()
        vars(target).update(vars(source))
    else:
        return None
    return before


class ChangeApplier:
    def __init__(self) -> None:
        self.changes: list[PackedChange] = []
        self.epochs: dict[str, int] = {}
        self.registrars: dict[str, list[str]] = {}
        self.variables: dict[str, variables.Variables] = {}
        self.error: Exception | None = None
        """Why an imported module differs from the client's. No call may run while this is set."""
        self._lock = threading.RLock()
        self._swaps: dict[str, list[_Swap] | None] = {}
        """The edits of each change, by its id. The value is None during loading, which may import further modules."""
        self._applied: list[PackedChange] = []
        self._importing: list[str] = []

    @contextlib.contextmanager
    def importing(self, module: ModuleType) -> Iterator[None]:
        name = module.__name__
        self._take_back([change for change in self._applied if change.module == name])  # This may be a reload.
        self._importing.append(name)
        try:
            with variables.as_they_were(self.variables.get(name, {}), keeps_changes=len(self._importing) > 1):
                self.align()
                yield
        finally:
            self._importing.remove(name)
        self.align()

    def align(self) -> None:
        """Apply the changes that hold at this point to the modules that are imported, and take back all the others."""
        if not (self.changes or self._applied or self.registrars):
            return
        if not self._importing:
            for module in [module for module in self.registrars if module in sys.modules]:
                for registrar in self.registrars.pop(module, ()):
                    import_for_effect(registrar)
        try:
            for change in self._wanted():
                self._load(change)
            with self._lock:
                wanted = [change for change in self._wanted() if self._swaps.get(change.id) is not None]
                ids = {change.id for change in wanted}
                self._take_back([change for change in self._applied if change.id not in ids])
                ids = {change.id for change in self._applied}
                for change in wanted:
                    if change.id not in ids:
                        for swap in self._swaps[change.id] or ():
                            swap.swap()
                        self._applied.append(change)
        except Exception as error:
            self.error = error
            raise

    def replace(self, changes: list[PackedChange]) -> None:
        """Adopt the client's new list. Order matters, so all from the first difference on is to be applied anew."""
        with self._lock:
            same = 0
            while same < min(len(self.changes), len(changes)) and self.changes[same].id == changes[same].id:
                same += 1
            later = {change.id for change in self.changes[same:]}
            self._take_back([change for change in self._applied if change.id in later])
            self._swaps = {change.id: self._swaps[change.id] for change in changes if change.id in self._swaps}
            self.changes, self.error = changes, None

    def _wanted(self) -> list[PackedChange]:
        epoch = self.epochs.get(self._importing[-1], math.inf) if self._importing else math.inf
        here = (change for change in self.changes if change.module in sys.modules)
        return [change for change in here if change.epoch <= epoch and change.module not in self._importing]

    def _load(self, change: PackedChange) -> None:
        if change.error:
            raise RuntimeError(change.error)
        if change.id not in self._swaps:
            self._swaps[change.id] = None
            try:
                self._swaps[change.id] = [_Swap(change.module, *edit) for edit in values.load(*change.payload)]
            except BaseException:
                del self._swaps[change.id]
                raise

    def _take_back(self, changes: list[PackedChange]) -> None:
        for change in reversed(changes):
            for swap in reversed(self._swaps[change.id] or ()):
                swap.swap()
            self._applied = [other for other in self._applied if other is not change]
