"""Which paths in a far actor mean the client's files, and where those lie in the mirror."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from remote.shipping import project
from remote.shipping.environment.context import Context

_OF_A_MACHINE = tuple(
    f"/{name}/"
    for name in ("bin", "boot", "dev", "etc", "lib", "lib64", "nix", "opt", "proc", "run", "sbin", "snap", "sys", "usr")
)


class MirrorPaths(project.PathMapping):
    is_mirrored = True

    def __init__(self, top: str, told: Context, roots: list[str]) -> None:
        self.top, self._roots, self._is_all_far = top, roots, told.cwd in roots
        # A program that runs in `/` or in `/tmp` does not mean the client's files by every path in there.
        self._clients = {root for root in roots if not project.is_inside("/tmp", root)}
        near = [root for root in told.roots if root not in roots]
        self._workers = {*near, sys.prefix, os.path.dirname(os.path.dirname(os.path.dirname(top)))}
        self._hidden_in_home = os.path.expanduser("~/.")
        self._lstat = os.lstat

    def locate(self, path: str) -> str:
        """Where a folder or a module of the program is, here."""
        is_far = self._is_all_far or any(project.is_inside(path, root) for root in self._roots)
        return (self.top + path).rstrip(os.sep) if is_far else path

    def home(self, path: str) -> str:
        return path[len(self.top) :] or os.sep if project.is_inside(path, self.top) else path

    def local(self, path: str) -> str:
        return path if project.is_inside(path, self.top) else self.locate(path)

    def claim(self, path: str) -> None:
        """From now on this path, and all beneath it, is the client's."""
        self._clients.add(path)

    def is_plainly_workers(self, absolute: str) -> bool:
        """A quick answer for most of what libraries touch."""
        if project.is_inside(absolute, self.top) or any(project.is_inside(absolute, root) for root in self._roots):
            return project.is_installed(absolute) and not project.is_inside(absolute, self.top)
        return absolute.startswith(_OF_A_MACHINE) or project.is_installed(absolute)

    def client_path(self, absolute: str, client_has: Callable[[str], bool]) -> str | None:
        """None for a path that is the worker's own.

        Outside the project, a path is the worker's if the worker has it. Otherwise it is the client's if the client
        has more of it, as of a temporary folder that it made, or if it is beside the project, as `../results` is.
        """
        if project.is_inside(absolute, self.top):
            return self.home(absolute)
        path = absolute
        while path != os.sep:
            if path in self._clients:
                is_private = absolute.startswith(self._hidden_in_home) and not path.startswith(self._hidden_in_home)
                return None if is_private else absolute
            if path in self._workers:
                return None
            path = os.path.dirname(path)
        missing = self._first_missing(absolute)
        if missing is None or not self._is_all_far or f"{os.sep}." in absolute[len(os.path.dirname(missing)) :]:
            return None
        parent = os.path.dirname(missing)
        is_beside = parent.count(os.sep) > 1 and any(project.is_inside(root, parent) for root in self._roots)
        if absolute.startswith(self._hidden_in_home) or not (is_beside or client_has(missing)):
            return None
        self.claim(missing)
        return absolute

    def _first_missing(self, path: str) -> str | None:
        """The shortest start of the path that this machine lacks."""
        missing = None
        while True:
            try:
                self._lstat(path)
            except FileNotFoundError:
                missing, path = path, os.path.dirname(path)
            except OSError:
                return None
            else:
                return missing
