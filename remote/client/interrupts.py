"""Keeps Ctrl-C out of the moments between using a socket and noting what was done, where it would lose a reply."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found] # `signal` wraps these in enum conversions, at ten times the cost
import os
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_SIGINT = _signal.SIGINT
_main_thread = threading.main_thread().ident
_interrupted = False


def _note(*_: object) -> None:
    global _interrupted
    _interrupted = True


def uninterrupted(action: Callable[[T], None], argument: T) -> None:
    """Run `action`, which must not block. An interrupt that comes meanwhile is delivered after it."""
    global _interrupted
    if threading.get_ident() != _main_thread or not callable(_signal.getsignal(_SIGINT)):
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
