"""Which paths in a far actor mean the client's files, and where those files lie in the mirror."""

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

    def __init__(self, top: str, context: Context, roots: list[str]) -> None:
        self.top, self._roots, self._is_all_far = top, roots, context.cwd in roots
        # If the project is `/` or `/tmp`, most paths in it still mean the worker's own files.
        self._clients = {root for root in roots if not project.is_inside("/tmp", root)}
        near = [root for root in context.roots if root not in roots]
        self._workers = {*near, sys.prefix, os.path.dirname(os.path.dirname(os.path.dirname(top)))}
        self._hidden_in_home = os.path.expanduser("~/.")
        self._lstat = os.lstat  # This is the real function, since the file hooks are installed later.

    def locate(self, path: str) -> str:
        """Return where one of the program's folders or modules is in this actor."""
        is_far = self._is_all_far or project.is_in_any(path, self._roots)
        return (self.top + path).rstrip(os.sep) if is_far else path

    def home(self, path: str) -> str:
        return path[len(self.top) :] or os.sep if project.is_inside(path, self.top) else path

    def local(self, path: str) -> str:
        return path if project.is_inside(path, self.top) else self.locate(path)

    def claim(self, path: str) -> None:
        """Treat this path, and all beneath it, as the client's from now on."""
        self._clients.add(path)

    def is_plainly_workers(self, absolute: str) -> bool:
        """Whether the path is surely the worker's own. This is a quick answer for most of what libraries touch."""
        if project.is_inside(absolute, self.top) or project.is_in_any(absolute, self._roots):
            return project.is_installed(absolute) and not project.is_inside(absolute, self.top)
        return absolute.startswith(_OF_A_MACHINE) or project.is_installed(absolute)

    def client_path(self, absolute: str, client_has: Callable[[str], bool]) -> str | None:
        """Return the client's name for a path, or None if the path is the worker's own.

        Outside the project, a path is the worker's if the worker has it. Otherwise it is the client's if the client has
        the first part that the worker lacks, or if it lies beside the project, as `../results` does.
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
        """Return the shortest prefix of the path that this machine lacks."""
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
