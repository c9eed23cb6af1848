"""Give `remote.VectorEnv` a value even without Gymnasium, so that `from remote import *` and `help(remote)` work."""

from __future__ import annotations

from typing import Any, NoReturn

VectorEnv: Any

try:
    from gymnasium.vector import AutoresetMode  # noqa: F401
except ImportError as error:
    _cause = error

    def _refuse(*_: object, **__: object) -> NoReturn:
        """Needs Gymnasium 1.1 or newer."""
        raise ImportError("remote.VectorEnv needs Gymnasium 1.1 or newer: pip install -U gymnasium") from _cause

    VectorEnv = _refuse
else:
    from remote.parallel.vector import vector_env

    VectorEnv = vector_env.VectorEnv
