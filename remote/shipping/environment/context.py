"""What a new actor is told about the program that creates it, apart from the program's code and globals."""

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
from remote.shipping.code import modules, namespaces, script_imports
from remote.shipping.environment import libraries, random_streams, variables, warning_filters
from remote.system import host

Identity = tuple[str, int, int]
"""Identifies a folder by the boot id of the machine that looks at it, its device and its inode."""

lineage = ""
"""In an actor, its own `Context.number`, which is the prefix of the numbers of the actors that it creates."""
_numbers = itertools.count()


@dataclasses.dataclass
class Context:
    """The master stores one with a restartable actor's constructor, so a new field needs a default."""

    client: str
    number: str
    """Tells this definition from the program's others, for seeding. It is the same in each run of the program."""
    made_at_ns: int
    follows: bool
    """Whether the actor runs in the client's folder or a mirror of it, rather than in a private folder."""
    roots: dict[str, tuple[Identity | None, bool]]
    """The working folder, then the other folders with the program's code, each with whether the client can write."""
    user_id: int
    patterns: list[str]
    """The client's `distributed_files`."""
    script: str
    """The token of the script's namespace."""
    script_file: str | None
    script_package: str
    script_module: str | None
    """The module that a process spawned by the actor imports as its script. Empty means the script's file."""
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
    """The names of the variables that the program has set."""
    shows_logs: bool
    near_variables: variables.Variables | None = None
    """Set only for an embedded cluster. Other actors ask once they know where they are, so that no secret goes far."""
    unaided: tuple[Any, ...] | None = None
    """The answers that a far actor would get, for a detached actor, which may start without its creator."""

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
        script_package=project.main_namespace().get("__package__") or "",
        script_module=_script_module() if script_file and follows else None,
        search_path=[home(path) for path in _search_path() if os.path.exists(path) and not project.is_installed(path)],
        compiled=modules.compiled_packages(len(sys.modules)),
        registering=script_imports.registering_modules(),
        argv=list(map(str, getattr(sys, "argv", ()))),
        umask=_umask(),
        recursion_limit=sys.getrecursionlimit(),
        warning_filters=warning_filters.capture(),
        seeds=random_streams.seeds(),
        switches=libraries.switches(),
        fixed_variables=fixed,
        own_variables=list(variables.set_by_program()),
        shows_logs=shows_logs,
    )


def _roots(follows: bool) -> list[str]:
    home = project.mapping.home
    roots = [home(project.working_folder())]
    for folder in sorted({home(project.project_root()), *modules.places()}) if follows else ():
        if not project.is_in_any(folder, roots) and os.path.isdir(project.mapping.local(folder)):
            roots.append(folder)
    return roots


def _describe(root: str) -> tuple[Identity | None, bool]:
    """A mirrored folder gets no identity. No actor may share it, since only this process can fill its placeholders."""
    is_mirrored = project.mapping.local(root) != root
    return (None, True) if is_mirrored else (identity_of(root), os.access(root, os.W_OK))


def _search_path() -> list[str]:
    cwd = project.working_folder()
    return [os.path.normpath(os.path.join(cwd, entry)) for entry in sys.path if isinstance(entry, str)]


def _script_module() -> str | None:
    """Return None for a script that does not test `__name__`, since importing it would run the whole program again."""
    if not any("__main__" in code.co_consts and "__name__" in code.co_names for code in script_imports.script_codes()):
        return None
    spec = project.main_namespace().get("__spec__")
    return spec.name if spec else ""


def _umask() -> int:
    """Read the umask from /proc if possible, since `os.umask` changes it for a moment, which other threads see."""
    try:
        return int(re.findall(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text(errors="replace"))[0], 8)
    except (OSError, IndexError):
        os.umask(mask := os.umask(0o077))
        return mask
