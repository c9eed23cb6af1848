"""Fetching the files that a subprocess's arguments name, since the subprocess cannot ask for them itself."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
import subprocess
from collections.abc import Callable
from typing import Any

from remote.job.actor.mirror.on_demand import LIST, LOOK, READ
from remote.resources import MIB
from remote.shipping import project

_WORD = re.compile(r"""[^\s'"`=<>|;&(),]+""")
_SCRIPT_BYTES = 64 * 1024
_FOLDER_BYTES, _FOLDER_FILES = 256 * MIB, 5000
"""A command may name a folder only to list it, so a folder that holds more than this is not fetched."""


class CommandHooks:
    """`route` prepares a path and returns the one to use. `top` is the mirror's folder."""

    def __init__(self, route: Callable[[Any, int], Any], top: str) -> None:
        self._route, self._top = route, top

    def system(self, original: Any, command: Any) -> Any:
        return original(self._routed(command, ""))

    def wrap_popen(self) -> None:
        start = subprocess.Popen.__init__

        @functools.wraps(start)
        def __init__(process: Any, args: Any, *rest: Any, **options: Any) -> None:
            if options.get("cwd"):
                options["cwd"] = self._route(options["cwd"], LIST)
            start(process, self._routed(args, os.fsdecode(options.get("cwd") or "")), *rest, **options)
            process.args = args

        subprocess.Popen.__init__ = __init__  # type: ignore[method-assign, assignment]

    def _routed(self, command: Any, folder: str) -> Any:
        """Return the command or argument, with the client's absolute paths translated into the mirror's."""
        if isinstance(command, list | tuple):
            return [self._routed(argument, folder) for argument in command]
        if not isinstance(command, str | bytes | os.PathLike):
            return command
        text = os.fsdecode(command)
        if " " in text and "\n" not in text and os.path.lexists(os.path.join(folder, os.path.dirname(text) or text)):
            return self._routed_word(text, folder)  # The text is one path with spaces in it.
        return _WORD.sub(lambda word: self._routed_word(word[0], folder), text)

    def _routed_word(self, word: str, folder: str, reads_scripts: bool = True) -> str:
        local = word
        with contextlib.suppress(RuntimeError, OSError):  # A command that needs the file fails on the placeholder.
            local = self._route(os.path.join(folder, word), LOOK)
            if project.is_inside(os.path.abspath(local), self._top):
                for path in glob.glob(local) if glob.has_magic(word) else [local]:
                    self._fetch(path)
                    for inner in _words_in_script(path) if reads_scripts and os.path.isfile(path) else ():
                        self._routed_word(inner, folder, reads_scripts=False)
        return local if os.path.isabs(word) else word

    def _fetch(self, path: str) -> None:
        if is_folder := os.path.isdir(path):
            self._route(path, LIST)
        for file in _files_in(path) if is_folder else [path]:
            with contextlib.suppress(RuntimeError, OSError):
                self._route(file, READ)


def _files_in(folder: str) -> list[str]:
    files: list[str] = []
    size = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "."]
        paths = [os.path.join(parent, name) for name in names if name[0] != "."]
        files, size = files + paths, size + sum(os.lstat(path).st_size for path in paths)
        if size > _FOLDER_BYTES or len(files) > _FOLDER_FILES:
            return []
    return files


def _words_in_script(path: str) -> set[str]:
    with open(path, "rb") as file:
        text = file.read(_SCRIPT_BYTES)
    is_script = text.startswith(b"#!") or path.endswith((".sh", ".py"))
    return set(_WORD.findall(os.fsdecode(text))) if is_script and b"\0" not in text else set()
