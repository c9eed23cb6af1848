"""Finds the interpreter that an environment is built on, and asks it where its packages are."""

from __future__ import annotations

import ast
import os
import shutil
import subprocess
from typing import NamedTuple

from remote.exceptions import ClusterError
from remote.shipping.packages import STARTUP_MODULE
from remote.worker.packages.request import BuildRequest

_PROBE = f"""
import os, site, sys
folders = [path for path in sys.path if os.path.isabs(path) and os.path.isdir(path)]
sites = [path for path in folders if path in site.getsitepackages() + [site.getusersitepackages()]]
base = getattr(sys.modules.get({STARTUP_MODULE!r}), "python", "")
print("\\n" + ascii((base, sys.executable, sys.version, sites, folders)))
"""
"""The interpreter need not have xparl. The result is on a line of its own, since `sitecustomize` may print too."""


class Interpreter(NamedTuple):
    path: str
    version: str
    site_folders: list[str]
    search_path: list[str]
    """All the folders that it imports from, among them those that `.pth` files add."""

    def installed(self) -> list[str]:
        """Return the names of its packages' metadata folders, which have the versions in them."""
        names = [name for folder in self.search_path for name in os.listdir(folder)]
        return sorted(name for name in names if name.endswith((".dist-info", ".egg-info")))


def find(request: BuildRequest) -> Interpreter:
    """The job's folder and variables apply, since a launcher such as pyenv's chooses an interpreter by them."""
    env = dict(os.environb) | dict(request.variables)
    env.pop(b"PYTHONPATH", None)
    os.chdir(request.cwd if os.path.isdir(request.cwd) else b"/")
    search_path = os.fsdecode(env.get(b"PATH", os.defpath.encode()))
    for name in map(os.fsdecode, request.pythons):
        if path := shutil.which(name, path=search_path):
            return _probe(os.path.abspath(path), env)
    raise ClusterError(f"the interpreter {os.fsdecode(request.pythons[0])} was not found")


def _probe(python: str, env: dict[bytes, bytes]) -> Interpreter:
    done = subprocess.run([python, "-c", _PROBE], env=env, stdin=subprocess.DEVNULL, capture_output=True)
    try:
        base, *facts = ast.literal_eval(done.stdout.splitlines()[-1].decode())
    except (IndexError, SyntaxError, ValueError):
        why = done.stderr.decode(errors="replace").strip()[-300:]
        raise ClusterError(f"{python} does not run as Python 3: {why}") from None
    # No environment is built on another, which the cache might remove from under it.
    return _probe(base, env) if base else Interpreter(*facts)
