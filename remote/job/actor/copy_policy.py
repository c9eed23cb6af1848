"""Whether the rest of a caller's expression needs the actor's own object, or can run on a copy in the caller.

A copy is preferred where it is enough, since `.cuda()`, `.plot()` and `out=` are meant to act in the caller.
"""

from __future__ import annotations

import datetime
import enum
import numbers
import re
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import PurePath
from types import ModuleType
from typing import Any

from remote.calls import chains as c
from remote.client.handle import is_handle

_CONSTANTS = (
    type(None), str, bytes, frozenset, range, type, ModuleType, PurePath, numbers.Number, enum.Enum, re.Pattern,
    uuid.UUID, datetime.date, datetime.time, datetime.timedelta,
)  # fmt: skip
_CONTAINERS = (list, tuple, set, deque, dict, OrderedDict, defaultdict, Counter)
_CONTAINER_READS = frozenset({"copy", "count", "get", "index", "items", "keys", "values"})

_ARRAY_CLASSES = {("numpy", "ndarray"): "numpy", ("numpy", "generic"): "numpy", ("torch", "Tensor"): "torch"}
_IN_PLACE = {
    "numpy": {"fill", "itemset", "partition", "put", "resize", "setfield", "setflags", "sort"},
    "torch": {"backward", "register_hook", "retain_grad"},
    "pandas": {"insert", "pop", "update"},
    "pyarrow": set[str](),
}
_IN_PLACE_SPECIAL = re.compile(r"__(set(item|attr)|del(item|attr)|i(add|sub|mul|truediv|floordiv|mod|pow|and|x?or))__")
_MAY_GIVE_VIEWS = frozenset({
    "as_strided", "chunk", "contiguous", "cpu", "detach", "diagonal", "double", "expand", "expand_as", "flatten",
    "float", "half", "movedim", "narrow", "numpy", "permute", "ravel", "reshape", "reshape_as", "select", "split",
    "squeeze", "swapaxes", "t", "to", "to_numpy", "transpose", "unbind", "unflatten", "unfold", "unsqueeze", "view",
    "view_as",
})  # fmt: skip


def is_needed(value: Any, rest: c.Chain) -> bool:
    kind, first = type(value), rest[0]
    if is_handle(value):
        return False
    if issubclass(kind, _CONSTANTS):
        return rest[-1].kind in c.STORES
    if library := _array_library(kind):
        holds_objects = library == "numpy" and first.kind == c.ITEM and value.dtype.hasobject
        return holds_objects or _changes_array(library, rest)
    if kind in _CONTAINERS and len(rest) == 2 and rest[1].kind == c.CALL:
        return first.name not in _CONTAINER_READS
    return True


def holds_its_items(value: Any) -> bool:
    """Whether a loop over the value yields its own items. A data loader, for example, makes new ones each time."""
    kind = type(value)
    is_list_of_layers = kind.__module__ == "torch.nn.modules.container"
    return issubclass(kind, _CONTAINERS) or is_list_of_layers or _array_library(kind) in ("numpy", "torch")


def _array_library(kind: type) -> str | None:
    for base in kind.__mro__:
        package = str(base.__module__).partition(".")[0]
        if package in ("pandas", "pyarrow"):
            return package
        if library := _ARRAY_CLASSES.get((package, base.__name__)):
            return library
    return None


def _changes_array(library: str, rest: c.Chain) -> bool:
    for step in rest:
        if step.kind != c.CALL:
            continue
        name = step.name
        if step.inplace or c.is_in_place_name(name) or name in _IN_PLACE[library] or _IN_PLACE_SPECIAL.match(name):
            return True
        if not name:  # The method comes from `getattr`, and may be any.
            return True
        if name not in _MAY_GIVE_VIEWS:
            return False
        if name in ("numpy", "to_numpy"):
            library = "numpy"
    return rest[-1].kind in c.CHANGES
