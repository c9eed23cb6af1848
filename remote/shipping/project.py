"""Where the program's own code lies, as opposed to installed libraries."""

from __future__ import annotations

import functools
import os
import site
import sys
from collections.abc import Iterable
from typing import Any

OWN_PACKAGE = __name__.partition(".")[0]


class PathMapping:
    """Translates between the client's paths (`home`) and this process's (`local`). They differ only with a mirror."""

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
    """Return the folders of the standard library and of installed packages, each with a slash at its end."""
    library = os.path.dirname(os.__file__)
    paths = [library, os.path.join(sys.prefix, "bin"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple({os.path.join(variant, "") for path in paths for variant in (path, os.path.realpath(path))})


def is_installed(path: str) -> bool:
    inside = os.path.join(path, "")
    return inside.startswith(installed_folders()) or "/site-packages/" in inside or "/dist-packages/" in inside


def is_own(name: str, file: object) -> bool:
    """Whether the module of this name and file belongs to the program."""
    if not isinstance(file, str) or name.partition(".")[0] in (OWN_PACKAGE, "__main__", "__mp_main__"):
        return False
    return not is_installed(file)


def namespace_of(module: object) -> dict[str, Any]:
    """Return a module's globals without loading a lazy module. `sys.modules` may also hold objects that have none."""
    try:
        namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return namespace


def main_namespace() -> dict[str, Any]:
    return namespace_of(sys.modules.get("__main__"))


def script_file() -> str | None:
    """Return the script's path, or None in a notebook and in an installed program such as a test runner."""
    file = main_namespace().get("__file__")
    if not isinstance(file, str) or not os.path.isfile(file) or is_installed(os.path.abspath(file)):
        return None
    return os.path.abspath(file)


def working_folder() -> str:
    """Return the working folder or, if it has been removed, a path that cannot exist."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return os.path.join(os.devnull, "removed")


def project_root() -> str:
    """Return the folder that the program imports its own modules from: without a script, the working folder."""
    file, spec = script_file(), main_namespace().get("__spec__")
    if file is None:
        return working_folder()
    folder = os.path.dirname(file if spec else os.path.realpath(file))
    for _ in range(spec.name.count(".") if spec else 0):
        folder = os.path.dirname(folder)
    return folder


def is_inside(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def is_in_any(path: str, folders: Iterable[str]) -> bool:
    return any(is_inside(path, folder) for folder in folders)
