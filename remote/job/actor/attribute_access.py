"""Taking one step of a caller's expression, such as `learner.history.append(1)`, on the actor's own objects."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import CoroutineType
from typing import Any

from remote.calls import chains as c
from remote.calls import stream as s
from remote.client.handle import is_handle
from remote.job.actor import context_exit, copy_policy

_EXHAUSTED = object()
ACTIONS: dict[str, Callable[..., Any]] = {
    c.ITEM: operator.getitem,
    c.CALL: lambda method, /, *args, **kwargs: method(*args, **kwargs),
    c.NEXT: lambda iterator: next(iterator, _EXHAUSTED),
    c.SET_ATTRIBUTE: setattr,
    c.DELETE_ATTRIBUTE: delattr,
    c.SET_ITEM: operator.setitem,
    c.DELETE_ITEM: operator.delitem,
    c.ENTER: lambda context: context.__enter__(),
    c.EXIT: context_exit.leave,
    c.AWAIT: lambda coroutine: coroutine,
    c.COPY: lambda value: value,
}


def stays_to_be_called(value: Any) -> bool:
    return callable(value) and not (isinstance(value, type) or is_handle(value))


def answer(request: c.ChainRequest, path: str, value: Any, kept: dict[str, Any]) -> tuple[int, Any]:
    """Return the kind of reply to a step that produced `value`, and what the reply carries if it is a VALUE."""
    following = request.rest[0].kind if request.rest else None
    called = request.action == c.CALL
    if called and type(value) is CoroutineType:
        if following == c.DISCARD:
            return s.VALUE, value  # The call loop runs the coroutine.
        kept[request.target] = value
        return s.AWAITABLE, None
    if following is None:
        return (s.END, None) if value is _EXHAUSTED else (s.VALUE, value)
    if following == c.DISCARD:
        return s.VALUE, None
    is_own_attribute = request.action == c.ATTRIBUTE and not request.source
    if is_own_attribute and following not in (c.ITEM, c.STORE_ITEM) and stays_to_be_called(value):
        return s.CALLABLE, None
    if following == c.CHANGING_LOOP:
        has_own_items = c.gives_own_parts(path.rpartition(".")[2]) if called else copy_policy.holds_its_items(value)
        if has_own_items:
            raise c.changing_loop_error(path)
    elif following == c.CHANGING_FUNCTION:
        if not called and copy_policy.holds_its_items(value):
            raise TypeError(
                f"{request.rest[0].name} would change a copy of {path}, and leave the actor's as it is. Call it in a "
                "method of the actor, or put the copy in a variable, change that, and assign it back"
            )
    elif copy_policy.is_needed(value, request.rest):
        kept[request.target] = value
        return s.KEPT, None
    return s.VALUE, value
