"""Describes what a program does with an actor's attribute as a chain of steps.

`learner.history.append(1)` is two ATTRIBUTE steps and a CALL. The caller finds the steps in its own bytecode, and the
actor uses them to decide whether to send a copy of the attribute or to keep the object for the next step.
"""

from __future__ import annotations

from typing import NamedTuple

ATTRIBUTE, ITEM, CALL = "attribute", "item", "call"
# Each of the following kinds ends a chain. A store is an assignment, an augmented assignment or a deletion.
STORE_ATTRIBUTE, STORE_ITEM = "store attribute", "store item"
CHANGING_LOOP = "changing loop"  # A `for` loop runs over the value, and its body changes the items.
CHANGING_FUNCTION = "changing function"  # The value goes to a function that changes it, such as `random.shuffle`.
NEXT = "next"
WITH, DISCARD = "with", "discard"  # The result of a call is entered as a context, or is not used at all.
STORES = (STORE_ATTRIBUTE, STORE_ITEM)
CHANGES = (*STORES, CHANGING_LOOP, CHANGING_FUNCTION)

# These are the actions that a caller asks of a kept object, besides ATTRIBUTE, ITEM, CALL and NEXT.
SET_ATTRIBUTE, DELETE_ATTRIBUTE, SET_ITEM, DELETE_ITEM = "set attribute", "delete attribute", "set item", "delete item"
ENTER, EXIT, AWAIT, COPY = "enter", "exit", "await", "copy"

_GIVING_PARTS = frozenset(
    {"values", "items", "parameters", "buffers", "modules", "children"}
    | {"named_parameters", "named_buffers", "named_modules", "named_children"}
)


class Step(NamedTuple):
    kind: str
    name: str = ""  # The name of the attribute, method or function, if the program spells it out.
    inplace: bool = False  # Whether the call has an argument named `inplace`.


Chain = tuple[Step, ...]


class ChainRequest(NamedTuple):
    """One action in the actor. The caller chooses the keys, so it can release an object even if no reply comes."""

    action: str
    source: str  # The key of the kept object to act on, or "" for the actor's own object.
    last_use: bool
    target: str  # The key under which the actor keeps the outcome, if the steps in `rest` need that.
    rest: Chain


def is_in_place_name(method: str) -> bool:
    """Whether torch's naming convention marks the method as one that changes its object, as in `zero_`."""
    return method.endswith("_") and not method.endswith("__")


def gives_own_parts(method: str) -> bool:
    """Whether a method of this name yields the items that its object holds, rather than new ones."""
    return method in _GIVING_PARTS


def changing_loop_error(path: str) -> TypeError:
    return TypeError(
        f"this loop would change a copy of each item of {path}, and leave the actor's as they are. Move the loop "
        "into a method of the actor, or change each item through the handle, as in `actor.groups[i]['lr'] = x`. "
        "If copies are what you want, put them in a variable first and loop over that"
    )
