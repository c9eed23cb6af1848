"""How a job's processes enter the environment that holds its `packages`, and what they know of it."""

from __future__ import annotations

import os
import re
import sys
from typing import NamedTuple

STARTUP_MODULE = "_xparl_packages"
"""Such an environment imports `remote/worker/packages/startup.py` under this name when Python starts."""


class PackageEnvironment(NamedTuple):
    """The startup module explains the fields."""

    python: str
    requirements: tuple[str, ...] = ()
    index_variables: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()


def current() -> PackageEnvironment:
    """Describe this process's environment. A process outside one has its own interpreter and no requirements."""
    startup = sys.modules.get(STARTUP_MODULE)
    if startup is None:
        return PackageEnvironment(sys.executable)
    return PackageEnvironment(*(getattr(startup, field) for field in PackageEnvironment._fields))


def index_variables() -> dict[bytes, bytes]:
    """Return the variables that another job needs in order to install this process's packages."""
    names = map(os.fsencode, current().index_variables)
    return {name: os.environb[name] for name in names if name in os.environb}


def is_python(program: bytes) -> bool:
    """Whether a command's program is an interpreter. Its environment is then built on that one, and replaces it."""
    return re.fullmatch(rb"python(3(\.\d+)?t?)?", os.path.basename(program)) is not None


def activated(environment: bytes, search_path: bytes | None) -> dict[bytes, bytes]:
    """Return the variables that make a shell find the environment's `python` and scripts first."""
    scripts = os.path.join(environment, b"bin")
    rest = [folder for folder in (search_path or os.defpath.encode()).split(b":") if folder != scripts]
    return {b"PATH": b":".join([scripts, *rest]), b"VIRTUAL_ENV": environment}


def own_variables(search_path: bytes | None) -> dict[bytes, bytes]:
    """Return `activated` for this process's environment, if it runs in one."""
    return activated(os.fsencode(sys.prefix), search_path) if STARTUP_MODULE in sys.modules else {}
