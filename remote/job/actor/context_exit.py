"""Ending a caller's `with` block on an object in the actor."""

from __future__ import annotations

from typing import Any


def leave(context: Any, error: BaseException | None) -> bool:
    """Call `__exit__`, and return whether it suppresses the error.

    The error is raised first, so that `__exit__` gets a traceback and can raise it again, as in a real `with`.
    """
    if error is None:
        context.__exit__(None, None, None)
        return False
    try:
        try:
            raise error
        except BaseException:
            return bool(context.__exit__(type(error), error, error.__traceback__))
    except BaseException as raised:
        if raised is not error:
            raise
        return False


async def leave_async(context: Any, error: BaseException | None) -> bool:
    """Do for `__aexit__` what `leave` does for `__exit__`."""
    if error is None:
        await context.__aexit__(None, None, None)
        return False
    try:
        try:
            raise error
        except BaseException:
            return bool(await context.__aexit__(type(error), error, error.__traceback__))
    except BaseException as raised:
        if raised is not error:
            raise
        return False
