"""Keeps Ctrl-C out of the moments between using a socket and noting what was done, where it would lose a reply."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found] # `signal` wraps these in enum conversions, at ten times the cost
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_SIGINT = _signal.SIGINT
_main_thread = threading.main_thread().ident
_interrupted = False
_installed_handler = ctypes.pythonapi["PyOS_getsig"]
"""Returns the lower half of a handler's address. That tells handlers apart, and a call without types is quickest."""


def _note(*_: object) -> None:
    global _interrupted
    _interrupted = True


@functools.cache
def _pythons_handler() -> int:
    """Find the C function through which Python calls its own handlers, by installing one on an unused signal."""
    spare = (_signal.SIGVTALRM, _signal.SIGXCPU, _signal.SIGPROF, _signal.SIGURG)
    for number in (number for number in spare if not _installed_handler(number)):
        _signal.signal(number, _note)
        address: int = _installed_handler(number)
        _signal.signal(number, _signal.SIG_DFL)
        return address
    return -1


def can_defer() -> bool:
    """Whether Ctrl-C can be put off here. It cannot if C code has set the handler, which Python could not restore."""
    return threading.get_ident() == _main_thread and _installed_handler(_SIGINT) == _pythons_handler()


def uninterrupted(action: Callable[[T], None], argument: T, defers: bool | None = None) -> None:
    """Run `action`, which must not block. An interrupt that comes meanwhile is delivered after it.

    `defers` is what `can_defer` has said, if the user's code has not run since.
    """
    global _interrupted
    if not (can_defer() if defers is None else defers):
        action(argument)
        return
    handler = _signal.signal(_SIGINT, _note)
    try:
        action(argument)
    finally:
        _signal.signal(_SIGINT, handler)
        if _interrupted:
            _interrupted = False
            _signal.raise_signal(_SIGINT)


def _after_fork() -> None:
    global _main_thread, _interrupted
    _main_thread, _interrupted = threading.get_ident(), False


os.register_at_fork(after_in_child=_after_fork)
