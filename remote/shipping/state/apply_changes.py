"""In an actor: applying the client's changes to its modules (`module_changes.py`), once each is imported here.

While a module is imported, the others are as they were when the client imported it. So a default that a module took
from `settings.LR` is the same as at home, whether the program changed `LR` before that import or after it.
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
from remote.shipping.code.import_effects import RunPath
from remote.shipping.environment import variables
from remote.shipping.state import snapshots
from remote.shipping.state.packing import PackedChange
from remote.shipping.state.snapshots import ATTRIBUTE, CELL, Step, Steps

_ABSENT = object()


def import_for_effect(name: str) -> None:
    """The actor may not need it, so its absence on this worker does not stop it."""
    try:
        importlib.import_module(name)
    except ImportError as error:
        print(f"xparl: the program imports {name}, and this actor goes on without it: {error}", file=sys.stderr)


class _Swap:
    """One edit. Swapping applies it, and swapping again takes it back."""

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
        if self._refills and (before := _refill(present, self._other)) is not None:
            self._other = before
        else:
            _put(holder, step, self._other)
            self._other = present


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
    """Give `target` the content of `source`, and return a copy of what it had. None if it must be replaced instead."""
    if type(target) is not type(source):
        return None
    if hasattr(target, "shape") and type(target).__module__.partition(".")[0] in ("numpy", "torch"):
        target, source = (
            getattr(array, "data", array) if hasattr(array, "grad") else array for array in (target, source)
        )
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
        """Why an imported module is not as it is at home. No call may run meanwhile."""
        self._lock = threading.RLock()
        self._swaps: dict[str, list[_Swap] | None] = {}
        """None while a change is being loaded, which may import modules."""
        self._applied: list[PackedChange] = []
        self._importing: list[str] = []

    @contextlib.contextmanager
    def importing(self, module: ModuleType) -> Iterator[None]:
        name = module.__name__
        self._take_back([change for change in self._applied if change.module == name])  # it is being reloaded
        self._importing.append(name)
        try:
            with variables.as_they_were(self.variables.get(name, {}), keeps_changes=len(self._importing) > 1):
                self.align()
                yield
        finally:
            self._importing.remove(name)
        self.align()

    def align(self) -> None:
        """Apply the changes that hold at this point, to the modules that are here, and take back all others."""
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
                self._apply([change for change in wanted if change.id not in ids])
        except Exception as error:
            self.error = error
            raise

    def replace(self, changes: list[PackedChange]) -> None:
        """A change that replaces part of an older one comes in that one's place, so all after it are applied anew."""
        with self._lock:
            pairs = zip(self.changes, changes, strict=False)
            same = next(
                (n for n, (old, new) in enumerate(pairs) if old.id != new.id), min(len(self.changes), len(changes))
            )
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

    def _apply(self, changes: list[PackedChange]) -> None:
        for change in changes:
            for swap in self._swaps[change.id] or ():
                swap.swap()
            self._applied.append(change)

    def _take_back(self, changes: list[PackedChange]) -> None:
        for change in reversed(changes):
            for swap in reversed(self._swaps[change.id] or ()):
                swap.swap()
            self._applied = [other for other in self._applied if other is not change]
