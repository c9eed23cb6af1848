"""What a program goes on to do with an actor's attribute, as in `learner.history.append(1)`: a chain of steps."""

from __future__ import annotations

from typing import NamedTuple

ATTRIBUTE, ITEM, CALL = "attribute", "item", "call"
# Each of these ends a chain. A store is an assignment, an augmented assignment or a deletion.
STORE_ATTRIBUTE, STORE_ITEM = "store attribute", "store item"
CHANGING_LOOP = "changing loop"
"""A `for` loop over the value, whose body changes the items."""
CHANGING_FUNCTION = "changing function"
"""The value is handed to a function that is known to change it, such as `random.shuffle`."""
NEXT = "next"
WITH, DISCARD = "with", "discard"
"""The result of a call is entered as a context, or is not used at all."""
STORES = (STORE_ATTRIBUTE, STORE_ITEM)
CHANGES = (*STORES, CHANGING_LOOP, CHANGING_FUNCTION)

# What a caller asks of a kept object, besides ATTRIBUTE, ITEM, CALL and NEXT.
SET_ATTRIBUTE, DELETE_ATTRIBUTE, SET_ITEM, DELETE_ITEM = "set attribute", "delete attribute", "set item", "delete item"
ENTER, EXIT, AWAIT, COPY = "enter", "exit", "await", "copy"

_GIVING_PARTS = frozenset(
    {"values", "items", "parameters", "buffers", "modules", "children"}
    | {"named_parameters", "named_buffers", "named_modules", "named_children"}
)


class Step(NamedTuple):
    kind: str
    name: str = ""
    """Of the attribute, the method or the function, where the program spells it out."""
    inplace: bool = False
    """Whether the call has an argument of that name."""


Chain = tuple[Step, ...]


class ChainRequest(NamedTuple):
    """One action in the actor. The caller chooses the keys, so that it can release what it never heard back about."""

    action: str
    source: str
    """The key of the kept object to act on. It is empty for the actor's own object."""
    last_use: bool
    target: str
    """The key under which to keep the outcome, if `rest` needs it kept."""
    rest: Chain


def is_in_place_name(method: str) -> bool:
    """By torch's convention, as in `zero_`."""
    return method.endswith("_") and not method.endswith("__")


def gives_own_parts(method: str) -> bool:
    """Whether a method of this name yields what its object holds, where another may well make new items."""
    return method in _GIVING_PARTS


def changing_loop_error(path: str) -> TypeError:
    return TypeError(
        f"this loop would change a copy of each item of {path}, and leave the actor's as they are. Move the loop "
        "into a method of the actor, or change each item through the handle, as in `actor.groups[i]['lr'] = x`. "
        "If copies are what you want, put them in a variable first and loop over that"
    )
