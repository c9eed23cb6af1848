"""Runs at each start of an environment's interpreter. `layering.py` copies this file there, and adds a call of `start`.

The interpreter may be an old one without xparl, so this uses only the standard library.
"""

from __future__ import annotations

import fcntl
import os
import site
import sys
from importlib.machinery import ModuleSpec, PathFinder

python = ""
"""The interpreter that the environment is built on."""
requirements: tuple[str, ...] = ()
index_variables: tuple[str, ...] = ()
"""The names of the job's variables that told uv where to find packages."""
modules: tuple[str, ...] = ()
"""The main modules of the packages that the job named."""


class _PinnedFinder:
    """Finds the named packages ahead of any copy in `PYTHONPATH` or in the program's folders."""

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, self._folders) if name in modules else None
        return spec if spec and spec.origin else None  # A namespace package has parts in other folders too.


def start(lock_path: str, site_folders: list[str], facts: dict[str, object]) -> None:
    globals().update(facts)
    try:  # The lock lasts as long as this process, so that the cache also spares a template's environment.
        fcntl.flock(os.open(lock_path, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        pass
    inherited_from = len(sys.path)
    for folder in site_folders:
        site.addsitedir(folder)
    sys.meta_path.insert(0, _PinnedFinder([os.path.dirname(__file__), *sys.path[inherited_from:]]))
