"""The client's project folders, as they are described to a far actor. A `Tree` is for one thread at a time.

The folders are walked and then watched, so that an actor can ask what has changed since it last asked. The walk stops
after a fixed number of entries. Whatever lies beyond is looked up path by path, when an actor needs it.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from remote.files.receipts import stamp_of
from remote.protocol.messages import Stamp
from remote.resources import MIB
from remote.shipping import project
from remote.shipping.files import gitignore
from remote.system.folder_watch import FolderWatch

FILE, FOLDER, UNLISTED, GONE = "file", "folder", "unlisted", "gone"
"""The kinds of entry. Everything in a FOLDER has an entry too, whereas an UNLISTED folder was not walked."""
ON_DEMAND, LINK, SHIPPED, NAMED, PACKED = range(5)
"""How a file reaches the actor: when it is read, as a link, inside its entry, by a fetch at once, or in the bundle."""
CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg")
ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
SMALL_BYTES = MIB
WALKED_ENTRIES = 10_000
LISTED_ENTRIES = 200_000

_FOLDER_ENTRIES = 2_000
_SHIPPED_BYTES = 32 * MIB
_CHUNK_BYTES = 4 * MIB
_TRUSTED_S = 1.0
"""A new actor gets a fresh walk after this long, since a watch misses what other machines write to a shared disk."""


class TreeEntry(NamedTuple):
    path: str
    kind: str
    stamp: Stamp = (0, 0)
    mode: int = 0
    delivery: int = ON_DEMAND
    content: bytes | None = None


def entry_at(path: str) -> TreeEntry:
    """Describe a path, following links. Anything that is neither a file nor a folder counts as absent."""
    try:
        status = os.stat(project.mapping.local(path))
    except (OSError, ValueError):
        return TreeEntry(path, GONE)
    kind = FILE if stat.S_ISREG(status.st_mode) else UNLISTED if stat.S_ISDIR(status.st_mode) else GONE
    return TreeEntry(path, kind, stamp_of(status), stat.S_IMODE(status.st_mode))


def names_in(folder: str, most: int) -> list[str] | None:
    """Return the names in a folder, or None if it has more than `most` or cannot be read."""
    try:
        with os.scandir(project.mapping.local(folder)) as entries:
            names = [entry.name for entry in itertools.islice(entries, most + 1)]
    except OSError:
        return None
    return None if len(names) > most else sorted(name for name in names if _is_shown(name))


def _is_shown(name: str) -> bool:
    return name != "__pycache__" and not name.startswith(".xparl-")


class Tree:
    """`named` returns the paths that `distributed_files` matches now. `packed` has the versions in their bundle."""

    def __init__(self, roots: Iterable[str], named: Callable[[], Iterable[str]], packed: Mapping[str, Stamp]) -> None:
        self._roots, self._find_named, self._packed = list(roots), named, packed
        self._watch = FolderWatch(wanted=not project.mapping.is_mirrored)  # A watch misses a mirror's changes.
        self._entries: dict[str, TreeEntry] = {}
        self._changed: dict[str, int] = {}
        """The generation in which each path last changed, in rising order."""
        self._generation = 0
        self._walked_at = -_TRUSTED_S
        self._rules: dict[str, gitignore.Rules] = {}
        self._tracked: set[str] = set()
        self._named: set[str] = set()

    def changes(self, since: int, also: Iterable[str] = ()) -> tuple[int, list[TreeEntry]]:
        """Return the present generation, and the entries that changed after `since`, which is 0 for a new actor.

        Each path in `also` that no longer exists is reported too.
        """
        self._refresh(thorough=not since and time.monotonic() - self._walked_at >= _TRUSTED_S)
        paths = list(itertools.takewhile(lambda path: self._changed[path] > since, reversed(self._changed)))
        unknown = (path for path in also if path not in self._entries)
        paths += (path for path in unknown if not os.path.lexists(project.mapping.local(path)))
        entries, room = [], _SHIPPED_BYTES
        for path in sorted(paths, key=lambda path: (path.count(os.sep), path)):
            entry = self._entries.get(path) or entry_at(path)
            if entry.delivery == SHIPPED and entry.stamp[0] <= room:
                room -= entry.stamp[0]
                entry = _with_content(entry)
            if since or entry.kind != GONE:
                entries.append(entry)
        return self._generation, entries

    def read(self, path: str, offset: int) -> tuple[Stamp, bytes] | None:
        """Return a file's stamp and one chunk, or None for a hidden file that `distributed_files` does not name."""
        if path not in self._named and self._is_hidden(path):
            return None
        with open(project.mapping.local(path), "rb") as file:
            status = os.fstat(file.fileno())
            return stamp_of(status), os.pread(file.fileno(), min(_CHUNK_BYTES, max(status.st_size - offset, 0)), offset)

    def close(self) -> None:
        self._watch.close()

    def _is_hidden(self, path: str) -> bool:
        """Only the part below the project counts, since the project itself may lie in a hidden folder."""
        shared = max((os.path.commonpath([root, path]) for root in self._roots), key=len)
        return any(part.startswith(".") for part in path[len(shared) :].split(os.sep))

    def _refresh(self, thorough: bool) -> None:
        """Update the entries one by one if the watch saw only files change, and otherwise walk the folders again."""
        touched = self._watch.changes()
        self._generation += 1
        if touched is not None and not thorough:
            found = {path: self._entry_at(path) for path in touched if _is_shown(os.path.basename(path))}
            kinds = {entry.kind for path in found for entry in (found[path], self._entries.get(path)) if entry}
            if kinds <= {FILE, GONE} and len(self._entries) + len(found) <= 2 * WALKED_ENTRIES + len(self._named):
                if any(path not in self._entries for path in found):
                    self._named = set(self._find_named())
                for path, entry in found.items():
                    if entry.kind == FILE or path in self._entries:
                        self._note(self._with_delivery(entry))
                return
        walked = self._walk()
        for path in self._entries.keys() - walked.keys():
            self._note(TreeEntry(path, GONE))  # The path may only be beyond the walk now, so `changes` looks again.
        for path, entry in walked.items():
            if entry != self._entries.get(path) or path in (touched or ()):
                self._note(entry)

    def _note(self, entry: TreeEntry) -> None:
        if entry.kind == GONE:
            self._entries.pop(entry.path, None)
        else:
            self._entries[entry.path] = entry
        self._changed.pop(entry.path, None)
        self._changed[entry.path] = self._generation

    def _walk(self) -> dict[str, TreeEntry]:
        """Walk breadth first, and the folders that git ignores last."""
        self._walked_at, self._named = time.monotonic(), set(self._find_named())
        self._tracked = {path for root in self._roots for path in _tracked(root)}
        found = {root: entry_at(root) for root in self._roots}
        waiting = deque((root, gitignore.rules_above(Path(root))) for root in self._roots)
        ignored: deque[tuple[str, gitignore.Rules]] = deque()
        while (waiting or ignored) and len(found) < WALKED_ENTRIES:
            queue = waiting or ignored
            folder, rules = queue.popleft()
            self._watch.add(folder)  # Watch before listing, so that no change falls between the two.
            names = None if found[folder].kind != UNLISTED else names_in(folder, _FOLDER_ENTRIES)
            if names is None or (folder not in self._roots and any(name in names for name in ENVIRONMENT_MARKERS)):
                continue
            found[folder] = found[folder]._replace(kind=FOLDER)
            self._rules[folder] = rules = rules + (gitignore.rules_in(Path(folder)) if ".gitignore" in names else [])
            for name in names:
                path = os.path.join(folder, name)
                entry = self._entry_at(path)
                if entry.kind == GONE or path in found:
                    continue
                found[path] = entry
                if entry.kind == UNLISTED and name[0] != "." and name != "node_modules" and not os.path.islink(path):
                    is_ignored = queue is ignored or gitignore.is_ignored(Path(path), "/", rules)
                    (ignored if is_ignored else waiting).append((path, rules))
        for path in {*itertools.islice(sorted(self._tracked), WALKED_ENTRIES), *self._named} - found.keys():
            entry = self._with_delivery(self._entry_at(path))
            if entry.delivery != ON_DEMAND:
                found[path] = entry
                self._watch.add(os.path.dirname(path))
        return {path: self._with_delivery(entry) for path, entry in found.items()}

    def _entry_at(self, path: str) -> TreeEntry:
        """Describe a link within the project as a link, and one that leads out of the project as its target."""
        if os.path.islink(path) and not project.mapping.is_mirrored:
            with contextlib.suppress(OSError):
                target = os.path.realpath(path)
                is_within = project.is_in_any(target, self._roots) and not self._is_hidden(target)
                if is_within and not any(project.is_inside(named, path) for named in self._named):
                    return TreeEntry(path, FILE, stamp_of(os.lstat(path)), 0o777, LINK, os.fsencode(os.readlink(path)))
        return entry_at(path)

    def _with_delivery(self, entry: TreeEntry) -> TreeEntry:
        path = entry.path
        if entry.kind != FILE or entry.delivery == LINK:
            return entry._replace(stamp=(0, 0)) if entry.kind == FOLDER else entry
        if path in self._named:
            return entry._replace(delivery=PACKED if self._packed.get(path[1:]) == entry.stamp else NAMED)
        wanted = path in self._tracked or (
            path.endswith((*CONFIG_SUFFIXES, ".py"))
            and not gitignore.is_ignored(Path(path), "", self._rules.get(os.path.dirname(path), []))
        )
        small = wanted and entry.stamp[0] <= SMALL_BYTES and not self._is_hidden(path)
        return entry._replace(delivery=SHIPPED) if small else entry


def _with_content(entry: TreeEntry) -> TreeEntry:
    try:
        with open(project.mapping.local(entry.path), "rb") as file:
            return entry._replace(stamp=stamp_of(os.fstat(file.fileno())), content=file.read())
    except OSError:  # The actor gets the error if it reads the file.
        return entry


def _tracked(root: str) -> list[str]:
    if project.mapping.is_mirrored or not any((folder / ".git").exists() for folder in Path(root, "file").parents):
        return []
    try:
        command = "git", "ls-files", "-z", "--recurse-submodules"
        listed = subprocess.run(command, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):  # Without git, a file is still fetched when it is read.
        return []
    return [os.path.join(root, os.fsdecode(name)) for name in listed.split(b"\0") if name]
