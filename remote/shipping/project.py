"""Telling the program's own code from what is installed."""

from __future__ import annotations

import functools
import os
import site
import sys
from typing import Any

_OWN_PACKAGE = __name__.partition(".")[0]


class PathMapping:
    """Between the paths of the first client and those of this process. They differ in an actor that has a mirror."""

    is_mirrored = False
    top = ""
    """The mirror's folder."""

    def home(self, path: str) -> str:
        return path

    def local(self, path: str) -> str:
        return path


mapping = PathMapping()


@functools.cache
def installed_folders() -> tuple[str, ...]:
    """Each ends with a slash."""
    library = os.path.dirname(os.__file__)
    paths = [library, os.path.join(sys.prefix, "bin"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple({os.path.join(variant, "") for path in paths for variant in (path, os.path.realpath(path))})


def is_installed(path: str) -> bool:
    inside = os.path.join(path, "")
    return inside.startswith(installed_folders()) or "/site-packages/" in inside or "/dist-packages/" in inside


def is_own(name: str, file: object) -> bool:
    """Whether the module of this name and file belongs to the program."""
    if not isinstance(file, str) or name.partition(".")[0] in (_OWN_PACKAGE, "__main__", "__mp_main__"):
        return False
    return not is_installed(file)


def namespace_of(module: object) -> dict[str, Any]:
    """A module's globals, without waking a lazy module. Libraries put other things in `sys.modules` too."""
    try:
        namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return namespace


def script_file() -> str | None:
    """None for a notebook, and for an installed program such as a test runner."""
    file = namespace_of(sys.modules.get("__main__")).get("__file__")
    if not isinstance(file, str) or not os.path.isfile(file) or is_installed(os.path.abspath(file)):
        return None
    return os.path.abspath(file)


def working_folder() -> str:
    """If it has been removed, a path at which there is nothing."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return os.path.join(os.devnull, "removed")


def project_root() -> str:
    """The folder that the program imports its own modules from. Without a script, that is the working folder."""
    file, spec = script_file(), namespace_of(sys.modules.get("__main__")).get("__spec__")
    if file is None:
        return working_folder()
    folder = os.path.dirname(file if spec else os.path.realpath(file))
    for _ in range(spec.name.count(".") if spec else 0):
        folder = os.path.dirname(folder)
    return folder


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))
