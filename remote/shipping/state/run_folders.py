"""Giving actors the folder that a module creates for this run as it is imported, such as `runs/2027-01-05_1210`.

An actor imports the module again, and would come up with another name. So the client sends the module's paths that lie
in such a folder, as edits.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from remote.shipping import project
from remote.shipping.state.snapshots import SET, Edit, Steps, parts_of

_TICK_NS = 10_000_000
"""A file system's clock may lag this far behind the system's."""

_abandoned: set[str] = set()


class RunPath:
    """The value of an edit that replaces the actor's own path only if the two paths differ."""

    def __init__(self, path: str | PurePath) -> None:
        self.path = type(path)(project.mapping.home(str(path)))

    def instead_of(self, own: Any) -> Any:
        if not isinstance(own, str | PurePath) or project.mapping.home(str(own)) == str(self.path):
            return own
        _abandoned.add(project.mapping.home(os.path.abspath(own)))
        return type(self.path)(project.mapping.local(str(self.path))) if os.path.isabs(self.path) else self.path


def is_abandoned(folder: str) -> bool:
    """Whether the folder lies in one that this actor created on import and then gave up for its client's."""
    return project.is_in_any(folder, _abandoned)


def run_paths(module: Any, name: str, began_ns: int) -> list[Edit]:
    """Return an edit for each of the module's paths that lies in a folder that was created since `began_ns`."""
    paths = [(steps, path) for steps, path in _paths(module, name, (), 2) if "\0" not in str(path)]
    new = [os.path.abspath(path) for _, path in paths if _is_new_folder(path, began_ns)]
    inside = [(steps, path) for steps, path in paths if new and project.is_in_any(os.path.abspath(path), new)]
    return [Edit(steps, SET, RunPath(path)) for steps, path in inside]


def _paths(value: Any, module: str, steps: Steps, depth: int) -> Iterator[tuple[Steps, Any]]:
    parts = {} if isinstance(value, list | tuple) else parts_of(value, module) or {}
    for step, part in parts.items():
        if isinstance(part, PurePath) or (type(part) is str and 0 < len(part) < 1024):
            yield (*steps, step), part
        elif depth:
            yield from _paths(part, module, (*steps, step), depth - 1)


def _is_new_folder(path: Any, began_ns: int) -> bool:
    """A name that differs in each run comes from the time or from a random number, and so has a digit."""
    if not any(map(str.isdigit, os.path.basename(os.path.normpath(path)))):
        return False
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return False
    is_project = project.is_inside(os.getcwd(), os.path.abspath(path))
    return stat.S_ISDIR(status.st_mode) and status.st_ctime_ns >= began_ns - _TICK_NS and not is_project
