"""What runs in a function's process. Each such process imports this module, so it imports little."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


class Keywords(dict[str, Any]):
    """A call's keyword arguments. They travel as its last argument, since a batch's items have no others."""


class Functions:
    """The class of the actors. Any name is a method, so that errors and listings show the function's own name."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return _run


def method_for(function: object) -> str:
    """Return the name under which `Functions` is asked to run the function."""
    name = getattr(function, "__name__", None) or type(function).__name__
    return "call" if name.startswith("__") else name.replace(".", "_")


def _run(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args[:-1], **args[-1]) if args and type(args[-1]) is Keywords else function(*args)
    except BaseException as error:
        frames = sys.exc_info()[2]
        BaseException.with_traceback(error, frames and frames.tb_next)  # the user has no use for this frame
        raise
