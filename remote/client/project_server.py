"""Answer an actor's questions about its creator: whether they share a folder, the variables, and the files."""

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
    """One client's listings of its folders. Hold the lock while using a tree."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.verdicts: dict[tuple[Identity | None, Identity], bool] = {}
        """Whether a folder of the client's is the one that a worker knows by another identity."""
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
    """An actor calls the methods in `QUESTIONS`, mostly from `job/actor/process_setup.py`. They run on one thread."""

    QUESTIONS = ("is_same_folder", "changes", "look_up", "list_folder", "read")

    def __init__(self, trees: TreeCache, file_selection: FileSelection, context: Context) -> None:
        self._trees, self._file_selection, self._context = trees, file_selection, context
        self.near_variables = variables.for_near()
        self._far_variables: tuple[Variables, list[bytes]] | None = None

    @property
    def is_embedded(self) -> bool:
        return self._context.near_variables is not None

    def unaided(self) -> tuple[Any, ...]:
        """Return what a detached actor needs to start without its creator, as plain values for the master to store."""
        generation, entries = self.changes(list(self._context.roots), 0) if self._context.follows else (0, [])
        return *self.variables(False), generation, [tuple(entry) for entry in entries]

    def is_same_folder(self, root: str, theirs: Identity, marker: str) -> bool | None:
        """Look for the file `marker` that the actor has just made. With no marker, None asks the actor to make one."""
        key = self._context.roots[root][0], theirs
        if marker:
            self._trees.verdicts[key] = os.path.lexists(os.path.join(root, marker))
        return self._trees.verdicts.get(key)

    def variables(self, is_near: bool) -> tuple[Variables, list[bytes]]:
        """Return the environment variables for the actor, and the names of those that are held back."""
        if is_near:
            return self.near_variables, []
        if self._far_variables is None:
            self._far_variables = variables.for_far(self.near_variables, self._context.own_variables, self._texts())
        return self._far_variables

    def _texts(self) -> Iterator[bytes]:
        """Yield the project's code and configuration, which show what variables the program reads."""
        for module in list(imports.running.values()):
            yield module.source
        for script in script_imports.script_codes():
            texts = (text for code in definitions.codes_in(script) for text in _texts_in(code.co_consts))
            yield from (os.fsencode(f'"{text}') for text in texts if text.isascii())
        with self._trees.lock:
            entries = self._trees.of(list(self._context.roots), self._file_selection).changes(0)[1]
        suffixes = (".py", ".sh", *tree.CONFIG_SUFFIXES)
        yield from (entry.content for entry in entries if entry.content and entry.path.endswith(suffixes))

    def changes(self, roots: list[str], since: int, also: Iterable[str] = ()) -> tuple[int, list[TreeEntry]]:
        with self._trees.lock:
            return self._trees.of(roots, self._file_selection).changes(since, also)

    def look_up(self, path: str) -> TreeEntry:
        return tree.entry_at(path)

    def list_folder(self, folder: str, most: int, known: Stamp | None) -> tuple[Stamp, list[TreeEntry] | None]:
        """Return the folder's stamp, and its entries unless the stamp is `known` or there are more than `most`."""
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
