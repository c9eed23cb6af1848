"""Pickling the changes to the program's modules. The changes to one module are sent together or not at all.

If one cannot be pickled, an actor must not go on with the old values, but it may still use the rest of the module. So
the changed names are removed in the actor, and using one raises an error that gives the reason. A cache that the module
fills by itself is left for the actor to fill again.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import NamedTuple

from remote.calls.pickling import definitions, errors, values
from remote.calls.pickling.values import Payload
from remote.shipping import imports
from remote.shipping.state import snapshots
from remote.shipping.state.module_changes import Change, history
from remote.shipping.state.pickling import StatePickler
from remote.shipping.state.snapshots import ATTRIBUTE, Edit


class PackedChange(NamedTuple):
    id: str
    module: str
    epoch: int
    payload: Payload
    error: str = ""
    """If set, the reason why an actor cannot import the module at all."""


class Withheld:
    """In an actor, the `__getattr__` of a module whose changed names were removed."""

    def __init__(self, module: str, names: list[str], why: str) -> None:
        self.module, self.names, self.why = module, names, why

    def __call__(self, name: str) -> None:
        if name in self.names:
            raise RuntimeError(f"{self.module}.{name} is not available here, because {self.why}")
        raise AttributeError(f"module {self.module!r} has no attribute {name!r}")


inherited: list[PackedChange] = []
"""In an actor, the changes that came from its creator, and that its own actors get too."""


def packed_changes() -> list[PackedChange]:
    for module in _pack_new_changes():
        _drop_caches(module)
    failed, changes = _pack_new_changes(), history.changes
    packed = [*inherited, *(change.packed for change in changes if change.module not in failed)]
    for module, why in failed.items():
        packed.append(_in_place_of([change for change in changes if change.module == module], why))
    return packed


def _pack_new_changes() -> dict[str, str]:
    """Return the modules that have a change that cannot be pickled, each with the reason."""
    for change in history.changes:
        change.packed = change.packed or PackedChange(change.id, change.module, change.epoch, *_pack(change))
    return {change.module: change.packed.error for change in history.changes if change.packed.error}


def _drop_caches(module: str) -> None:
    names = _cache_names(module)
    history.keep_edits(module, lambda edit, _: edit.steps[0][1] not in names)


def _dump(edits: Iterable[Edit]) -> Payload:
    return values.dump([tuple(edit) for edit in edits], StatePickler)


def _pack(change: Change) -> tuple[Payload, str]:
    try:
        return values.captured(_dump(change.edits)), ""
    except Exception as error:
        why = errors.summary(error)
    edit = next((edit for edit in change.edits if not _can_travel(edit)), change.edits[0])
    name = "".join(f".{key}" if kind == ATTRIBUTE else f"[{key!r}]" for kind, key in edit.steps)
    return (b"", ()), (
        f"the program changed {change.module}{name} after importing it, and the new value cannot be sent to an actor "
        f"({why}). Keep it out of the module's globals, or let each actor make its own in connect(setup=...)"
    )


def _can_travel(edit: Edit) -> bool:
    try:
        _dump([edit])
    except Exception:
        return False
    return True


def _in_place_of(changes: list[Change], why: str) -> PackedChange:
    module, epoch = changes[0].module, changes[0].epoch
    names = sorted({edit.steps[0][1] for change in changes for edit in change.edits})
    code = imports.running[module].code
    identity = " ".join([module, *names])
    if not code or not _are_reached_only_by_name(names, code):
        return PackedChange(identity, module, epoch, (b"", ()), why)
    removals = [Edit(((ATTRIBUTE, name),), snapshots.DELETE) for name in names]
    explanation = Edit(((ATTRIBUTE, "__getattr__"),), snapshots.SET, Withheld(module, names, why))
    return PackedChange(identity, module, epoch, _dump([*removals, explanation]))


def _names(code: CodeType, *operations: str) -> Iterator[str]:
    return (each.argval for each in dis.get_instructions(code) if each.opname in operations)


def _are_reached_only_by_name(names: list[str], module: CodeType) -> bool:
    """Return False if one of the names is a class, or if the import passed its object on, as to a default argument."""
    bodies = [code for code in definitions.codes_in(module) if not code.co_flags & inspect.CO_OPTIMIZED]
    loaded = (name for code in bodies for name in _names(code, "LOAD_NAME", "LOAD_GLOBAL", "IMPORT_FROM"))
    taken = {*loaded, *(code.co_name for code in bodies)}
    return taken.isdisjoint(names) and "__getattr__" not in module.co_names


def _cache_names(module: str) -> set[str]:
    """Return the unsendable globals that a function creates when it finds them missing, and the flags set with them."""
    changes, source = [change for change in history.changes if change.module == module], imports.running[module].code
    stuck = [edit for change in changes if change.packed.error for edit in change.edits if not _can_travel(edit)]
    names = {edit.steps[0][1] for edit in stuck}
    if source is None or all(name.startswith("_") and "cache" in name.lower() for name in names):
        return names if source else set()
    functions = [code for code in definitions.codes_in(source) if code.co_flags & inspect.CO_OPTIMIZED]
    writers = [code for code in functions if not names.isdisjoint(_names(code, "STORE_GLOBAL"))]
    written = {name for code in writers for name in _names(code, "STORE_GLOBAL")}
    if not names <= written or any(edit.steps[1:] for edit in stuck):
        return set()
    names = written  # A function that creates the cache may set flags too, such as `_is_ready`.
    readers = [code for code in functions if not names.isdisjoint(_names(code, "LOAD_GLOBAL"))]

    def is_lazy(writer: CodeType) -> bool:
        called_on_demand = any(writer.co_name in reader.co_names for reader in readers)
        takes_nothing = not (writer.co_argcount or writer.co_kwonlyargcount)
        return (writer in readers or (called_on_demand and takes_nothing)) and not _stores_from_arguments(writer, names)

    return names if all(map(is_lazy, writers)) else set()


def _stores_from_arguments(function: CodeType, names: set[str]) -> bool:
    """Whether a parameter is read before the last of these globals is stored, so that the caller may have chosen it."""
    parameters = set(function.co_varnames[: function.co_argcount + function.co_kwonlyargcount])
    is_read = False
    for instruction in dis.get_instructions(function):
        arguments = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and not parameters.isdisjoint(arguments):
            is_read = True
        elif is_read and instruction.opname == "STORE_GLOBAL" and instruction.argval in names:
            return True
    return False
