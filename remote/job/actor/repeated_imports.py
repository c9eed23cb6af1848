"""Keeping a module's import from repeating, in the project's files, what it has already done in the client.

A module may empty a log or an output folder as it is imported, and each actor imports it again in the same folder. So
during such an import, whatever was in the project before is not written to, removed or replaced. A file that the module
keeps open, as a log handler does, is appended to after the import.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from remote.job.actor import builtin_wrappers
from remote.shipping import imports, project
from remote.shipping.code.modules import Catalog
from remote.shipping.state import run_folders
from remote.system.linux import memory_file

if TYPE_CHECKING:
    from remote.job.actor.mirror.local_copy import Mirror

_REMOVES = re.compile(r"(^|[;&|(]) *(rm|mv) ")
_shielding = threading.Lock()
mirror: Mirror | None = None
"""A far actor's mirror. It replaces files in order to fetch those that a module reads, and must be let through."""


@contextlib.contextmanager
def protect_files(roots: list[str], module: ModuleType) -> Iterator[None]:
    is_repeat = isinstance(imports.provider, Catalog) and module.__name__ in imports.provider.modules
    with contextlib.ExitStack() as stack:
        if is_repeat and _shielding.acquire(blocking=False):  # A nested import is under the outer one's shield.
            stack.callback(_shielding.release)
            stack.callback(_Shield(roots).lift)
        yield


class _Shield:
    """Wraps the file functions until it is lifted. It acts only on the thread that created it."""

    def __init__(self, roots: list[str]) -> None:
        self._roots, self._thread = roots, threading.get_ident()
        self._made: list[str] = []
        """The paths that this import has created, and so may change."""
        self._diverted: list[tuple[int, os.stat_result, str]] = []
        self._os_open, self._rmdir = os.open, os.rmdir
        functions: dict[Any, Callable[..., Any]] = {open: self._open, os.open: self._open_descriptor}
        functions |= {os.mkdir: self._mkdir, os.rename: self._rename, os.replace: self._rename, os.system: self._system}
        functions |= dict.fromkeys((os.remove, os.unlink, os.rmdir, os.truncate), self._remove)
        wrappers = {original: self._wrapped(original, guard) for original, guard in functions.items()}
        self._restore = builtin_wrappers.replace(wrappers, everywhere=False)
        self._rmtree = shutil.rmtree
        shutil.rmtree = self._wrapped(shutil.rmtree, self._remove)  # type: ignore[assignment]

    def _wrapped(self, original: Any, guard: Callable[..., Any]) -> Callable[..., Any]:
        """The wrapper checks that the shield still stands, since a module may keep what it imports from `os`."""

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            is_plain = args and isinstance(args[0], str | bytes | os.PathLike) and kwargs.get("dir_fd") is None
            if is_plain and threading.get_ident() == self._thread and not (mirror and mirror.is_busy):
                return guard(original, *args, **kwargs)
            return original(*args, **kwargs)

        return wrapper

    def _protects(self, path: Any) -> bool:
        """Whether the path was in the project before this import. A missing path is noted as the import's own."""
        absolute = project.mapping.home(os.path.abspath(os.fsdecode(path)))
        root = next((root for root in self._roots if project.is_inside(absolute, root)), None)
        if root is None or project.is_installed(absolute) or re.search(r"/\.|/__pycache__", absolute[len(root) :]):
            return False
        if absolute not in self._made and not os.path.lexists(path):
            self._made.append(absolute)
        return absolute not in self._made

    def _divert(self, path: Any) -> int:
        fd = memory_file("xparl-discarded")
        self._diverted.append((fd, os.fstat(fd), os.path.abspath(os.fsdecode(path))))
        return fd

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode).isdisjoint("wax") or not self._protects(file) or not os.path.isfile(file):
            return original(file, mode, *args, **kwargs)
        with mirror.working() if mirror else contextlib.nullcontext():  # The mirror must not expect a write either.
            return original(file, mode, *args[:5], **{**kwargs, "opener": lambda *_: self._divert(file)})

    def _open_descriptor(self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if flags & (os.O_TRUNC | os.O_APPEND) and flags & os.O_WRONLY and self._protects(path) and os.path.isfile(path):
            return self._divert(path)
        if flags & os.O_CREAT:
            self._protects(path)
        return original(path, flags, *args, **kwargs)

    def _mkdir(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not (self._protects(path) and os.path.isdir(path)):
            original(path, *args, **kwargs)

    def _remove(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not self._protects(path):
            original(path, *args, **kwargs)

    def _rename(self, original: Any, source: Any, target: Any, **kwargs: Any) -> None:
        if self._protects(source):
            return
        if self._protects(target) and os.path.isfile(source):
            os.unlink(source)
        else:
            original(source, target, **kwargs)

    def _system(self, original: Any, command: Any) -> Any:
        return 0 if _REMOVES.search(os.fsdecode(command)) else original(command)

    def lift(self) -> None:
        self._thread, shutil.rmtree = 0, self._rmtree
        self._restore()
        for fd, status, path in self._diverted:
            with contextlib.suppress(OSError):  # The module has closed the file.
                if os.path.samestat(os.fstat(fd), status):
                    self._reopen(fd, path)
        for path in reversed(self._made):
            if run_folders.is_abandoned(path):
                with contextlib.suppress(OSError):
                    self._rmdir(project.mapping.local(path))

    def _reopen(self, fd: int, path: str) -> None:
        real = self._os_open(path, os.O_WRONLY | os.O_APPEND)
        os.dup2(real, fd, inheritable=not fcntl.fcntl(fd, fcntl.F_GETFD) & fcntl.FD_CLOEXEC)
        os.close(real)
