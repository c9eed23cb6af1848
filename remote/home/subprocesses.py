"""Says how to start one of xparl's modules as a process that uses this installation and this home."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from remote.home.locations import root


def own_command(module: str) -> tuple[list[str], Path]:
    """Return the command that runs `module` from this installation, and the folder to start it in."""
    return [sys.executable, "-m", module], Path(__file__).absolute().parents[2]


def own_environment() -> dict[str, str]:
    """Return this process's environment with its paths made absolute, for a process that starts in another folder."""
    env = dict(os.environ, XPARL_HOME=str(root()))
    if env.get("PYTHONPATH"):
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, env["PYTHONPATH"].split(os.pathsep)))
    if os.sep in env.get("XPARL_PYTHON", ""):
        env["XPARL_PYTHON"] = os.path.abspath(os.path.expanduser(env["XPARL_PYTHON"]))
    return env
