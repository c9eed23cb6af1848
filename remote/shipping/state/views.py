"""Views: the program's state as one call must see it.

A call's pickle says what it needs (`pickling.py`). Those needs lead to slots, which have further needs. A view holds
all these slots, with the changes to modules and to variables. A tracker reuses a view until something in it has
changed. `updates.py` then sends each actor the difference from the view that it has.
"""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable, Iterable
from types import CodeType

from remote.calls.pickling import definitions
from remote.shipping import imports
from remote.shipping.code.namespaces import SHELL, Key
from remote.shipping.environment import variables
from remote.shipping.state import mutability, pack_changes, script_globals
from remote.shipping.state.change_check import ChangeCheck
from remote.shipping.state.module_changes import history
from remote.shipping.state.module_watch import ModuleWatch, names_in
from remote.shipping.state.pickling import MODULE, NO_NEEDS, Need, Needs, needs_of
from remote.shipping.state.script_globals import Slot, SlotGroup

_KEPT_VIEWS = 64
_NOTICEABLE_S = 2.0
_PASSIVE_BASES = ("builtins", "abc", "typing")


class View:
    """A view never changes. Unless `whole`, it has only slots, since only an actor's creator sends it settings."""

    def __init__(self, needs: Needs, whole: bool, earlier: View | None, skips: Callable[[Key], bool]) -> None:
        self.slots: dict[Key, Slot] = {}
        self._reached: set[Need] = set()
        self._add(needs, skips)
        self.check = ChangeCheck()
        self.modules: ModuleWatch | None = None
        if whole:
            self.modules = self._watch_modules(earlier.modules if earlier else None)
            self.check.extend(self.modules.check)
            self.changes = pack_changes.packed_changes()
            self.code, self.variables = dict(imports.running), variables.set_by_program()
            self._add([need for change in self.changes for need in needs_of(change.payload)], skips)
        for slot in self.slots.values():
            self.check.extend(slot.check)
        self.inexact = [slot for slot in self.slots.values() if not slot.is_exact]
        self.is_exact = not (self.inexact or (self.modules and (self.modules.opaque or self.modules.large)))
        earlier_groups = earlier.slot_groups if earlier else ()
        self.slot_groups: list[SlotGroup] = script_globals.slot_groups_of(self.slots, earlier_groups)

    @functools.cached_property
    def result_needs(self) -> Needs:
        """The classes and modules that the result of a call with this view may need."""
        return frozenset(
            need for need in self._reached if isinstance(need, tuple) and (need[0] == MODULE or need[1] == SHELL)
        )

    def lacking(self, needs: Needs) -> Needs:
        """Return those of the needs that are slots, and are not in this view."""
        keys = (need for need in needs if isinstance(need, tuple) and need[0] != MODULE)
        return frozenset(key for key in keys if key not in self.slots)

    def extended(self, other: View, needs: Needs) -> View:
        """Return this view together with the slots that the needs lead to in `other`. Nothing is pickled again."""
        view, waiting = copy.copy(self), list(needs)
        view.slots = dict(self.slots)
        while waiting:
            need = waiting.pop()
            if isinstance(need, tuple) and need not in view.slots and need in other.slots:
                view.slots[need] = other.slots[need]
                waiting += other.slots[need].needs
        added = view.slots.keys() - self.slots.keys()
        groups = [group for group in other.slot_groups if any(slot.key in added for slot in group.slots)]
        view.slot_groups = [*groups, *self.slot_groups]
        return view

    def _add(self, needs: Iterable[Need], skips: Callable[[Key], bool]) -> None:
        waiting = list(needs)
        while waiting:
            need = waiting.pop()
            if need not in self._reached:
                self._reached.add(need)
                if isinstance(need, tuple) and need[0] != MODULE:
                    self.slots[need] = slot = script_globals.current(need, skips(need))
                    waiting += slot.needs

    def _watch_modules(self, earlier: ModuleWatch | None) -> ModuleWatch:
        modules = frozenset(need[1] for need in self._reached if isinstance(need, tuple) and need[0] == MODULE)
        names = frozenset().union(*(names_in(need) for need in self._reached if isinstance(need, CodeType)))
        if earlier and earlier.roots == (modules, names) and earlier.check.holds() and earlier.has_same_content():
            return earlier
        history.catch_up(thorough=False)
        watch = ModuleWatch(modules, names)
        return watch if not watch.large or watch.has_same_content() else ModuleWatch(modules, names)


class Tracker:
    """Finds the view for each call of one handle, pool or executor. It is safe to use from any thread.

    With `keeps`, what one call needs is kept for all later calls, since the actor's object may hold on to it. An
    executor's calls have no such object, so each has only its own needs.
    """

    def __init__(self, cls: type | None, whole: bool, say: Callable[[str], object], keeps: bool = True) -> None:
        self._bases = cls.__mro__ if cls else ()
        self._whole, self._say, self._keeps = whole, say, keeps
        self._needs = NO_NEEDS
        self._views: dict[Needs, View] = {}
        self.latest: View | None = None
        self._reach: dict[tuple[str, bool], set[Key]] = {}
        self._comparing_s = 0.0

    def view(self, method: str, needs: Needs = NO_NEEDS) -> View:
        """Return the view for a call that is made now. Raises `Unsendable`."""
        if self._keeps and needs <= self._needs:
            needs, view = self._needs, self.latest
        else:
            needs |= self._needs
            view = self._views.get(needs)
        if view and view.check.holds() and (view.is_exact or self._has_same_content(view, method)):
            return view
        with history.lock:
            earlier = view or self.latest
            reach = self.reach(method) if view and self._keeps else None
            view = View(needs | self._needs, self._whole, earlier, lambda key: reach is not None and key not in reach)
            if self._keeps:
                self._needs, self._reach = needs | self._needs, {}
            else:
                self._views = dict([*self._views.items()][-_KEPT_VIEWS:]) | {needs: view}
            self.latest = view
        return view

    def keep(self, needs: Needs) -> None:
        """Note needs that a call turned out to have after its view was made."""
        if self._keeps:
            with history.lock:
                self._needs, self.latest = self._needs | needs, None

    def result_needs(self) -> Needs:
        """Return what the results of the calls so far may need. The object's own class is too seldom among that."""
        own = {(definitions.token_of(cls), SHELL) for cls in self._bases if not definitions.is_importable(cls)}
        latest = self.latest
        return (latest.result_needs if latest else self._needs) - own

    def _has_same_content(self, view: View, method: str) -> bool:
        for slot in view.inexact:
            if not slot.is_costly:
                if not slot.has_same_content():
                    return False
            elif (not self._keeps or slot.key in self.reach(method)) and not self._compare_costly(slot):
                return False
        return view.modules is None or view.modules.has_same_content()

    def _compare_costly(self, slot: Slot) -> bool:
        began = time.perf_counter()
        same = slot.has_same_content()
        before, self._comparing_s = self._comparing_s, self._comparing_s + time.perf_counter() - began
        if before < _NOTICEABLE_S <= self._comparing_s:
            self._say(
                f"{slot.title} is compared with the actor's copy before each call, which has taken "
                f"{self._comparing_s:.0f} s so far. If it does not change, pass it to the constructor instead or, "
                "for an array, set its flags.writeable to False"
            )
        return same

    def reach(self, method: str, generous: bool = True) -> set[Key]:
        """Return the slots that a method may use. `generous` adds all that the object may have been given and kept."""
        if (method, generous) not in self._reach and self.latest:
            self._reach[method, generous] = self._find_reach(self.latest, method, generous)
        return self._reach.get((method, generous), set())

    def _find_reach(self, view: View, method: str, generous: bool) -> set[Key]:
        """Follow the needs, but enter a method only if reached code names it, or Python or a base class may call it."""
        own = [cls for cls in self._bases if not definitions.is_importable(cls)]
        tokens = {definitions.token_of(cls) for cls in own}
        has_library_base = any(cls not in own and cls.__module__ not in _PASSIVE_BASES for cls in self._bases)
        methods = {key for key, slot in view.slots.items() if key[0] in tokens and _is_method(slot)}
        waiting: list[Need] = list(self._needs)
        if generous:
            waiting += (key for key, slot in view.slots.items() if slot.rank <= script_globals.DEFINITIONS)
        names = {method.partition(".")[0]}
        reached: set[Need] = set()
        while waiting:
            need = waiting.pop()
            if isinstance(need, tuple) and need in methods and need[1] not in names:
                may_run_unnamed = need[1][:2] == "__" or has_library_base or "getattr" in names
                if need[1] == "__init__" or not may_run_unnamed:
                    continue
            if need not in reached:
                reached.add(need)
                if isinstance(need, CodeType):
                    names |= names_in(need) - {"__init__"}
                    waiting += methods - reached
                elif need in view.slots:
                    waiting += view.slots[need].needs
        return view.slots.keys() & reached

    def conflicts(self, method: str, methods: Iterable[str], changed: set[Key]) -> list[str]:
        """Return the methods whose running calls must end before `method` can be shown the changed slots."""
        uses = functools.partial(self.reach, generous=False)
        return [] if changed.isdisjoint(uses(method)) else [name for name in methods if changed & uses(name)]


def _is_method(slot: Slot) -> bool:
    return slot.key[1] != SHELL and not mutability.is_constant(slot.value) and mutability.is_definition(slot.value)
