"""A folder that a module makes for this run as it is imported, such as `runs/2027-01-05_1210`, is the actors' too.

An actor computes a module's values again, and would come to another name. So the paths in such a folder travel.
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
"""A file system's clock may be this far behind."""

_abandoned: set[str] = set()


class RunPath:
    """In an edit, a path that replaces the actor's own only if the two differ."""

    def __init__(self, path: str | PurePath) -> None:
        self.path = type(path)(project.mapping.home(str(path)))

    def instead_of(self, own: Any) -> Any:
        if not isinstance(own, str | PurePath) or project.mapping.home(str(own)) == str(self.path):
            return own
        _abandoned.add(project.mapping.home(os.path.abspath(own)))
        return type(self.path)(project.mapping.local(str(self.path))) if os.path.isabs(self.path) else self.path


def is_abandoned(folder: str) -> bool:
    """Whether it is, or lies in, a folder that this actor named for itself and then gave up for its client's."""
    return any(project.is_inside(folder, own) for own in _abandoned)


def run_paths(module: Any, name: str, began_ns: int) -> list[Edit]:
    """For a module that has just been imported."""
    paths = [(steps, path) for steps, path in _paths(module, name, (), 2) if "\0" not in str(path)]
    fresh = [os.path.abspath(path) for _, path in paths if _is_new_folder(path, began_ns)]
    inside = ((steps, path) for steps, path in paths if any(project.is_inside(os.path.abspath(path), f) for f in fresh))
    return [Edit(steps, SET, RunPath(path)) for steps, path in inside]


def _paths(value: Any, module: str, steps: Steps, depth: int) -> Iterator[tuple[Steps, Any]]:
    parts = {} if isinstance(value, list | tuple) else parts_of(value, module) or {}
    for step, part in parts.items():
        if isinstance(part, PurePath) or (type(part) is str and 0 < len(part) < 1024):
            yield (*steps, step), part
        elif depth:
            yield from _paths(part, module, (*steps, step), depth - 1)


def _is_new_folder(path: Any, began_ns: int) -> bool:
    """Only a name with a digit in it can be one that is made for each run, from the time or by chance."""
    if not any(map(str.isdigit, os.path.basename(os.path.normpath(path)))):
        return False
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return False
    is_project = project.is_inside(os.getcwd(), os.path.abspath(path))
    return stat.S_ISDIR(status.st_mode) and status.st_ctime_ns >= began_ns - _TICK_NS and not is_project
