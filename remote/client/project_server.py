"""What the creator of an actor can tell it: whether they share a folder, its variables, and the project's files."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from remote.calls.pickling import definitions
from remote.protocol.messages import Stamp
from remote.shipping import imports, project
from remote.shipping.code import script_imports
from remote.shipping.environment import variables
from remote.shipping.environment.context import Context, Identity
from remote.shipping.environment.variables import Variables
from remote.shipping.files import tree
from remote.shipping.files.selection import FileSelection
from remote.shipping.files.tree import Tree, TreeEntry


class TreeCache:
    """What one client knows of its folders. The lock is held while a tree is in use."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.verdicts: dict[tuple[Identity | None, Identity], bool] = {}
        """Whether one of our folders is the one that a worker knows by another identity."""
        self._trees: dict[tuple[Any, ...], Tree] = {}

    def of(self, roots: list[str], file_selection: FileSelection) -> Tree:
        key = *roots, file_selection
        if key not in self._trees:
            named = lambda: (project.mapping.home(str(path)) for path in file_selection.named().values())  # noqa: E731
            self._trees[key] = Tree(roots, named, file_selection.named_bundle().stamps)
        return self._trees[key]

    def close(self) -> None:
        with self.lock:
            for each in self._trees.values():
                each.close()


class ProjectServer:
    """The methods in `QUESTIONS` are an actor's to call, on the thread for answers.

    `job/actor/process_setup.py` asks most.
    """

    QUESTIONS = ("is_same_folder", "changes", "look_up", "list_folder", "read")

    def __init__(self, trees: TreeCache, file_selection: FileSelection, told: Context) -> None:
        self._trees, self._file_selection, self._told = trees, file_selection, told
        self.near_variables = variables.for_near()
        self._far_variables: tuple[Variables, list[bytes]] | None = None

    @property
    def is_embedded(self) -> bool:
        return self._told.near_variables is not None

    def unaided(self) -> tuple[Any, ...]:
        """As plain values, since the master stores them."""
        generation, entries = self.changes(list(self._told.roots), 0) if self._told.follows else (0, [])
        return *self.variables(False), generation, [tuple(entry) for entry in entries]

    def is_same_folder(self, root: str, theirs: Identity, marker: str) -> bool | None:
        """The actor has just made the file `marker` in its folder. Without one, None says that it must."""
        key = self._told.roots[root][0], theirs
        if marker:
            self._trees.verdicts[key] = os.path.lexists(os.path.join(root, marker))
        return self._trees.verdicts.get(key)

    def variables(self, is_near: bool) -> tuple[Variables, list[bytes]]:
        """Also gives the names of those that are held back."""
        if is_near:
            return self.near_variables, []
        if self._far_variables is None:
            self._far_variables = variables.for_far(self.near_variables, self._told.own_variables, self._texts())
        return self._far_variables

    def _texts(self) -> Iterator[bytes]:
        """The project's code and configuration."""
        for module in list(imports.running.values()):
            yield module.source
        for script in script_imports.script_codes():
            texts = (text for code in definitions.codes_in(script) for text in _texts_in(code.co_consts))
            yield from (os.fsencode(f'"{text}') for text in texts if text.isascii())
        with self._trees.lock:
            entries = self._trees.of(list(self._told.roots), self._file_selection).changes(0)[1]
        suffixes = (".py", ".sh", *tree.CONFIG_SUFFIXES)
        yield from (entry.content for entry in entries if entry.content and entry.path.endswith(suffixes))

    def changes(self, roots: list[str], since: int, also: Iterable[str] = ()) -> tuple[int, list[TreeEntry]]:
        with self._trees.lock:
            return self._trees.of(roots, self._file_selection).changes(since, also)

    def look_up(self, path: str) -> TreeEntry:
        return tree.entry_at(path)

    def list_folder(self, folder: str, most: int, known: Stamp | None) -> tuple[Stamp, list[TreeEntry] | None]:
        """No entries if it is as `known`, or has more than `most`."""
        stamp = tree.entry_at(folder).stamp
        names = None if stamp == known else tree.names_in(folder, most)
        return stamp, None if names is None else [tree.entry_at(os.path.join(folder, name)) for name in names]

    def read(self, roots: list[str], path: str, offset: int) -> tuple[Stamp, bytes] | None:
        with self._trees.lock:
            return self._trees.of(roots, self._file_selection).read(path, offset)


def _texts_in(constants: Any) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _texts_in(constant)
