"""Tell whether nothing in this process can go on by itself. When in doubt, the answer is no."""

from __future__ import annotations

import math
import os
import sys
import threading
from collections.abc import Collection
from types import FrameType
from typing import Any

from remote.client.threads.activity import Wait

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(threading.__file__) + os.sep
_HELPERS = ("ipykernel", "IPython", "tqdm", "debugpy", "_pydevd_bundle", "pydevd")
"""These packages keep threads of their own, which never touch the program's actors."""


def is_stuck(waits: Collection[Wait], is_actor: bool) -> bool:
    """Whether each thread is in one of these waits, with no timeout, or runs nothing of the program's."""
    if any(deadline < math.inf or (loop and not _is_at_rest(loop)) for _, deadline, _, loop in waits):
        return False
    waiting = {thread for _, _, thread, _ in waits}
    for thread in threading.enumerate():
        if thread.ident in waiting or _is_helper(thread):
            continue
        is_ours = thread.name.startswith("xparl-") or (is_actor and thread is threading.main_thread())
        if not (is_ours and _is_all_ours(thread)):
            return False
    return True


def _is_at_rest(loop: Any) -> bool:
    """Whether an event loop has no timer, nothing to run, and no socket but the one that wakes it."""
    try:
        parts = vars(loop)
        return not (parts["_scheduled"] or parts["_ready"]) and len(parts["_selector"].get_map()) == 1
    except (AttributeError, KeyError, TypeError):  # It is not asyncio's own kind of loop, or it is closed.
        return False


def _is_helper(thread: threading.Thread) -> bool:
    owners = type(thread), getattr(thread, "_target", None)
    return any(str(getattr(owner, "__module__", "")).partition(".")[0] in _HELPERS for owner in owners)


def _is_all_ours(thread: threading.Thread) -> bool:
    # A variable for all the frames would hold this one too, in a circle that kept every thread's variables alive.
    frame: FrameType | None = sys._current_frames().get(thread.ident or 0)
    while frame:
        path = frame.f_code.co_filename
        is_standard = path.startswith(("<frozen ", _STANDARD_LIBRARY)) and "site-packages" not in path
        if not (is_standard or path.startswith(_PACKAGE)):
            return False
        frame = frame.f_back
    return True
