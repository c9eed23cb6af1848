"""Preparing a path in the mirror just before the actor uses it: listing its folders, and fetching its file.

The mirror is compared with the client's folders when a call first touches it, and each second from then on. A call that
touches no file asks the client nothing.
"""

from __future__ import annotations

import contextlib
import os
import time

from remote.job.actor.mirror.local_copy import Known, Mirror
from remote.job.actor.questions import Absent
from remote.shipping import project
from remote.shipping.files import tree
from remote.shipping.files.tree import FILE, GONE, TreeEntry

LOOK, READ, REWRITE, APPEND, UPDATE, LIST, TREE = range(7)
"""What is about to be done with a path. UPDATE reads and writes. TREE needs all that is beneath it, as a move does."""

_FRESH_S = 1.0
_SHOWN_ENTRIES = 20_000
"""A folder with more entries gets its placeholders only when it is listed."""
_MOST_LINKS = 8


class PathPreparer:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._checked: set[tuple[str, bool]] = set()
        """The paths that have been looked up (False) or listed (True) since the last comparison."""

    def resolve(self, absolute: str, intent: int) -> tuple[str | None, TreeEntry | None]:
        """Prepare a path. Return the client's name for it (None if it is the worker's), and its placeholder's entry."""
        mirror = self._mirror
        with mirror.working():
            path = mirror.paths.client_path(absolute, self._client_has)
            if path is None:
                if intent in (REWRITE, APPEND):
                    mirror.written_here.add(absolute)
                return None, None
            entry = self._prepare(path, intent)
            # If the path leads through links, their targets must be prepared too.
            for _ in range(_MOST_LINKS if mirror.has_links else 0):
                target = os.path.realpath(mirror.top + path)
                home_target = mirror.paths.home(target)
                if home_target in (path, target):
                    break
                entry = self._prepare(home_target, intent)
                if os.path.realpath(mirror.top + path) == target:
                    break
            return path, entry

    def _client_has(self, path: str) -> bool:
        self._refresh()
        if (path, False) in self._checked:
            return path in self._mirror.known
        try:
            entry = self._mirror.questions.ask("look_up", path)
        except Absent:
            return False
        if entry.kind == GONE:
            self._checked.add((path, False))
        return bool(entry.kind != GONE)

    def _prepare(self, path: str, intent: int) -> TreeEntry | None:
        """Return the client's entry if a placeholder is left. Raises `RuntimeError` if a file cannot be fetched."""
        mirror = self._mirror
        self._refresh()
        self._look_up_parts(path)
        if path in mirror.postponed:
            mirror.apply(mirror.postponed.pop(path))
        known = mirror.known.get(path)
        if known and known.entry.kind != FILE:
            self._prepare_folder(path, intent)
        elif known and intent != LOOK and intent != LIST:
            self._prepare_file(path, known, intent)
        if intent == APPEND:
            self._note_appending(path, known)
        elif intent in (REWRITE, UPDATE) and path in mirror.appending:
            mirror.appending.remove(path)
            mirror.note(path, known)
        return known.entry if known and mirror.is_placeholder(path) else None

    def _refresh(self) -> None:
        mirror = self._mirror
        if time.monotonic() >= mirror.fresh_until:
            self._checked.clear()
            mirror.fresh_until = time.monotonic() + _FRESH_S
            with contextlib.suppress(Absent):
                since, also = mirror.generation, [*mirror.unconfirmed]
                mirror.generation, entries = mirror.questions.ask("changes", mirror.roots, since, also)
                mirror.unconfirmed.clear()
                for entry in entries:
                    mirror.apply(entry)
            if mirror.fresh_until:  # A slow answer must not be followed by another question at once.
                mirror.fresh_until = time.monotonic() + _FRESH_S

    def _look_up_parts(self, path: str) -> None:
        """Look up each part of the path that lies in a folder which the client does not watch."""
        mirror = self._mirror
        folder = os.sep
        for name in filter(None, path.split(os.sep)):
            child = os.path.join(folder, name)
            known = mirror.known.get(child)
            is_folder = known is not None and known.entry.kind != FILE
            if folder in mirror.unwatched and not is_folder and (child, False) not in self._checked:
                self._checked.add((child, False))
                try:
                    mirror.apply(mirror.questions.ask("look_up", child))
                except Absent:
                    if not known and self._is_unknown(child):
                        raise mirror.fetch_error(child, "lies in a folder that was not sent to this worker") from None
                known = mirror.known.get(child)
            if known and known.entry.kind != FILE and mirror.is_placeholder(child):
                self._list(child, _SHOWN_ENTRIES)
            folder = child

    def _is_unknown(self, path: str) -> bool:
        is_unlisted = self._mirror.unwatched[os.path.dirname(path)] is None
        return is_unlisted and project.is_in_any(path, self._mirror.roots) and self._mirror.status(path) is None

    def _list(self, folder: str, most: int) -> bool:
        """Make a real folder with a placeholder for each of its entries. Return False if those are not known."""
        mirror = self._mirror
        try:
            stamp, entries = mirror.questions.ask("list_folder", folder, most, mirror.unwatched.get(folder))
        except Absent:
            stamp, entries = mirror.unwatched.get(folder), None
        mirror.make_folder(folder)
        if entries is not None:
            mirror.unwatched[folder] = stamp
            present = {entry.path for entry in entries}
            earlier = (os.path.join(folder, name) for name in os.listdir(mirror.top + folder))
            for entry in [*entries, *(TreeEntry(path, GONE) for path in earlier if path not in present)]:
                mirror.apply(entry)
        return stamp is not None and mirror.unwatched.get(folder) == stamp

    def _prepare_folder(self, path: str, intent: int) -> None:
        mirror = self._mirror
        may_be_stale = path in mirror.unwatched and (path, True) not in self._checked
        if intent in (LIST, TREE) and may_be_stale and mirror.status(path):
            if not self._list(path, tree.LISTED_ENTRIES) and project.is_in_any(path, mirror.roots):
                why = f"cannot be listed: it has over {tree.LISTED_ENTRIES:,} entries, or its client has gone"
                raise mirror.fetch_error(path, why)
            self._checked.add((path, True))
        if intent == TREE and mirror.status(path):
            for name in os.listdir(mirror.top + path):
                self._prepare(os.path.join(path, name), TREE)

    def _prepare_file(self, path: str, known: Known, intent: int) -> None:
        mirror = self._mirror
        if mirror.is_placeholder(path):
            if intent == REWRITE:
                os.unlink(mirror.top + path)
            else:
                mirror.fetch(path, known)
        if intent != REWRITE and known.copy and known.base != known.entry.stamp and not mirror.is_modified(path):
            known.base = known.entry.stamp
            mirror.note(path, known)

    def _note_appending(self, path: str, known: Known | None) -> None:
        mirror = self._mirror
        if path not in mirror.appending and not mirror.is_modified(path):
            if known and mirror.status(path) is None:  # The actor has removed the file, so this is a new one.
                return
            mirror.appending.add(path)
            mirror.note(path, known)
