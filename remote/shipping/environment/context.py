"""What a new actor is told of the program that makes it, besides the script's globals."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from remote.shipping import project
from remote.shipping.code import modules, script_imports
from remote.shipping.environment import libraries, logging_setup, variables
from remote.shipping.environment.variables import Variables
from remote.shipping.state import namespaces
from remote.system import host

Identity = tuple[str, int, int]
"""Of a folder: the boot of the machine that looks at it, its device and its inode."""

lineage = ""
"""In an actor, its own number, with which those of its actors begin."""
_numbers = itertools.count()


@dataclasses.dataclass
class Context:
    """The master stores one with a restartable actor's constructor, so a new field needs a default."""

    client: str
    number: str
    """The same in each run of the program."""
    made_at_ns: int
    follows: bool
    """The actor runs in the client's folder or in a mirror of it."""
    roots: dict[str, tuple[Identity | None, bool]]
    """The working folder and then the others that hold the program's code, and whether the client can write there."""
    user_id: int
    patterns: list[str]
    """Its `distributed_files`."""
    script: str
    """The token of its main namespace."""
    script_file: str | None
    script_package: str
    script_module: str | None
    """What a process that the actor spawns imports to get the script's functions. Empty for the script's file."""
    search_path: list[str]
    compiled: list[str]
    registering: list[str]
    argv: list[str]
    umask: int
    recursion_limit: int
    warning_filters: list[tuple[Any, ...]]
    seeds: dict[str, bytes]
    switches: dict[str, Any]
    fixed_variables: list[bytes]
    own_variables: list[bytes]
    """The names of those that the program has set."""
    shows_logs: bool
    near_variables: Variables | None = None
    """Only for an embedded cluster. Elsewhere an actor asks once it knows where it is, so that no secret goes far."""
    unaided: tuple[Any, ...] | None = None
    """For a detached actor, which may start without its creator: what a far one would be told."""

    @property
    def cwd(self) -> str:
        return next(iter(self.roots))


def identity_of(folder: str) -> Identity | None:
    try:
        status = os.stat(folder)
    except OSError:
        return None
    return host.boot_id() or host.hostname(), status.st_dev, status.st_ino


def capture(client: str, follows: bool, patterns: list[str], fixed: list[bytes], shows_logs: bool) -> Context:
    home, script_file = project.mapping.home, project.script_file()
    return Context(
        client=client,
        number=f"{lineage}/{next(_numbers)}",
        made_at_ns=time.time_ns(),
        follows=follows,
        roots={root: _describe(root) for root in _roots(follows)},
        user_id=os.geteuid(),
        patterns=patterns,
        script=namespaces.main_token(),
        script_file=script_file and home(script_file),
        script_package=project.namespace_of(sys.modules["__main__"]).get("__package__") or "",
        script_module=_script_module() if script_file and follows else None,
        search_path=[home(path) for path in _search_path() if os.path.exists(path) and not project.is_installed(path)],
        compiled=modules.compiled_packages(),
        registering=script_imports.registering_modules(),
        argv=list(map(str, getattr(sys, "argv", ()))),
        umask=_umask(),
        recursion_limit=sys.getrecursionlimit(),
        warning_filters=logging_setup.warning_filters(),
        seeds=libraries.seeds(),
        switches=libraries.switches(),
        fixed_variables=fixed,
        own_variables=list(variables.set_by_program()),
        shows_logs=shows_logs,
    )


def _roots(follows: bool) -> list[str]:
    home = project.mapping.home
    roots = [home(project.working_folder())]
    for folder in sorted({home(project.project_root()), *modules.places()}) if follows else ():
        if not any(project.is_inside(folder, root) for root in roots) and os.path.isdir(project.mapping.local(folder)):
            roots.append(folder)
    return roots


def _describe(root: str) -> tuple[Identity | None, bool]:
    """A mirror is nobody else's folder, since only this process knows which of its files are real."""
    is_mirrored = project.mapping.local(root) != root
    return (None, True) if is_mirrored else (identity_of(root), os.access(root, os.W_OK))


def _search_path() -> list[str]:
    cwd = project.working_folder()
    return [os.path.normpath(os.path.join(cwd, entry)) for entry in sys.path if isinstance(entry, str)]


def _script_module() -> str | None:
    """None for a script that does not test `__name__`, since importing it would run the whole program again."""
    if not any("__main__" in code.co_consts and "__name__" in code.co_names for code in script_imports.script_codes()):
        return None
    spec = project.namespace_of(sys.modules["__main__"]).get("__spec__")
    return spec.name if spec else ""


def _umask() -> int:
    """`os.umask` tells it only by changing it, which another thread could see."""
    try:
        return int(re.findall(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text(errors="replace"))[0], 8)
    except (OSError, IndexError):
        os.umask(mask := os.umask(0o077))
        return mask
