"""Memory for received buffers."""

from __future__ import annotations

import sys
from typing import Any


def allocate(size: int) -> Any:
    """A private, writable buffer of unspecified content.

    NumPy's allocator skips the zeroing and asks for huge pages, which together cost more than the copy that follows.
    """
    empty = getattr(sys.modules.get("numpy"), "empty", None)
    return empty(size, "u1") if size and empty else bytearray(size)
