"""Hints to add to an error that may be caused by where the actor runs, rather than by the user's code."""

from __future__ import annotations

import errno
import os
import sys
import traceback

from remote.shipping import project
from remote.shipping.environment import variables
from remote.shipping.state.pack_changes import Withheld
from remote.system import host

in_private_folder = True


def for_error(error: BaseException) -> str:
    return "".join(f"\n{hint}" for hint in (_about_files(error), _about_settings(error), _about_variables()) if hint)


def _about_files(error: BaseException) -> str:
    where = host.hostname()
    if isinstance(error, ModuleNotFoundError):
        return (
            f"Install {error.name} for {sys.executable} on {where} or, if it is your own code, "
            "name it in connect(distributed_files=...)."
        )
    if isinstance(error, FileNotFoundError) and error.filename and in_private_folder:
        return f"The actor runs on {where}, in a folder of its own. Ship files with connect(distributed_files=...)."
    if not project.mapping.is_mirrored:
        return ""
    if isinstance(error, FileNotFoundError) and os.path.isabs(str(error.filename)):
        return f"The actor runs on {where}, where an absolute path outside the project is that machine's own."
    if any(os.strerror(code) in str(error) for code in (errno.ENXIO, errno.ENOTDIR)):
        return (
            f"The actor runs on {where}, which does not share your folder. A file that C code or another program opens "
            "there may have to be named in connect(distributed_files=...)."
        )
    return ""


def _about_settings(error: BaseException) -> str:
    frames = list(traceback.walk_tb(error.__traceback__))
    withheld = frames[-1][0].f_globals.get("__getattr__") if frames else None
    if isinstance(error, NameError) and isinstance(withheld, Withheld) and error.name in withheld.names:
        return f"{withheld.module}.{error.name} is not available here, because {withheld.why}."
    return ""


def _about_variables() -> str:
    if not variables.missed:
        return ""
    name = variables.missed[-1]
    return (
        f"The actor asked for {', '.join(variables.missed[-5:])}, which a worker that does not share your folder "
        f"is not given. To pass one on, use the option env={{{name!r}: os.environ[{name!r}]}}."
    )
