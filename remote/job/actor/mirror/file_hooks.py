"""Wrapping Python's file functions in a far actor, so that each path is prepared before it is used.

The wrappers also translate the absolute paths of the client's project into the mirror's. C code and other programs are
helped only through the arguments of the functions listed here. Any other access fails on a placeholder, as it should.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import posix
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any

from remote.job.actor import builtin_wrappers
from remote.job.actor.mirror.command_hooks import CommandHooks
from remote.job.actor.mirror.local_copy import Mirror
from remote.job.actor.mirror.on_demand import APPEND, LIST, LOOK, READ, REWRITE, TREE, UPDATE, PathPreparer
from remote.shipping import imports, project
from remote.shipping.files.tree import FILE, TreeEntry

_Parameter = tuple[int, str, int]
"""A path's position and keyword among a function's arguments, and what the function does with the path."""

_OS_FUNCTIONS: dict[str, list[_Parameter]] = {
    **{name: [(0, "path", LOOK)] for name in ("mkdir", "remove", "unlink", "readlink", "statvfs")},
    **{name: [(0, "path", LIST)] for name in ("chdir", "rmdir")},
    **{name: [(0, "path", READ)] for name in ("chmod", "chown", "utime")},
    **{name: [(0, "src", TREE), (1, "dst", LOOK)] for name in ("rename", "replace", "link")},
    **{name: [(0, "path", LOOK)] for name in ("listxattr", "getxattr", "setxattr")},
    "truncate": [(0, "path", UPDATE)],
}
_LIBRARY_FUNCTIONS: dict[str, dict[str, _Parameter]] = {
    "ctypes": {"_dlopen": (0, "", READ)},
    "cv2": {"imread": (0, "filename", READ), "imwrite": (0, "filename", REWRITE)},
    "h5py._hl.files": {"File.__init__": (1, "name", UPDATE)},
    "pyarrow.csv": {"read_csv": (0, "input_file", READ), "write_csv": (1, "output_file", REWRITE)},
    "pyarrow.dataset": {"dataset": (0, "source", TREE), "write_dataset": (1, "base_dir", LIST)},
    "pyarrow.feather": {"read_table": (0, "source", READ), "write_feather": (1, "dest", REWRITE)},
    "pyarrow.parquet.core": {
        "read_table": (0, "source", TREE),
        "ParquetDataset.__init__": (1, "path_or_paths", TREE),
        "ParquetFile.__init__": (1, "source", READ),
        "ParquetWriter.__init__": (1, "where", REWRITE),
    },
    "safetensors": {"safe_open": (0, "filename", READ), "serialize_file": (1, "filename", REWRITE)},
    "sqlite3": {"connect": (0, "database", UPDATE)},
    "torch.jit._serialization": {"load": (0, "f", READ), "save": (1, "f", REWRITE)},
    "torch.serialization": {"_open_zipfile_writer": (0, "name_or_buffer", REWRITE)},
}


class _DirEntry:
    """An `os.DirEntry` in the mirror, under the path by which the caller named its folder."""

    def __init__(self, real: os.DirEntry[Any], path: Any) -> None:
        self._real, self.path = real, path

    def __fspath__(self) -> Any:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _PlaceholderEntry(_DirEntry):
    """Shows a placeholder as the client's file or folder that it stands for."""

    def __init__(self, real: os.DirEntry[Any], path: Any, entry: TreeEntry) -> None:
        self._real, self.path, self._entry = real, path, entry

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._entry.kind != FILE

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._entry.kind == FILE

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return _status_at_home(self._real.stat(), self._entry)


class _Listing(contextlib.closing):  # type: ignore[type-arg]
    """The result of `os.scandir`, which is both an iterator and a context manager."""

    def __iter__(self) -> _Listing:
        return self

    def __next__(self) -> Any:
        return next(self.thing)  # type: ignore[attr-defined]

    def close(self) -> None:
        self.thing.close()  # type: ignore[attr-defined]


def _status_at_home(status: os.stat_result, entry: TreeEntry) -> os.stat_result:
    (size, changed_ns), fields = entry.stamp, list(status)
    fields[stat.ST_MODE] = entry.mode | (stat.S_IFREG if entry.kind == FILE else stat.S_IFDIR)
    fields[stat.ST_SIZE], fields[stat.ST_MTIME], fields[stat.ST_CTIME] = size, *[changed_ns // 10**9] * 2
    reduction: Any = status.__reduce__()
    extra = reduction[1][1] | {"st_blocks": -(-size // 512)}
    times = {"st_mtime": changed_ns / 1e9, "st_ctime": changed_ns / 1e9}
    return os.stat_result(fields, extra | times | {"st_mtime_ns": changed_ns, "st_ctime_ns": changed_ns})


class _Hooks:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror, self._preparer = mirror, PathPreparer(mirror)
        self.resolve: Callable[[str, int], tuple[str | None, TreeEntry | None]] = self._preparer.resolve

    def route(self, path: Any, intent: int) -> tuple[Any, TreeEntry | None]:
        """Prepare a path. Return the path to use, and the client's entry if a placeholder is there."""
        mirror = self._mirror
        if not isinstance(path, str | bytes | os.PathLike) or mirror.is_busy:
            return path, None
        given = os.fspath(path)
        text = os.fsdecode(given)
        try:
            absolute = os.path.abspath(text)
        except OSError:  # The working folder has been removed.
            return path, None
        if not text or "\0" in text or mirror.paths.is_plainly_workers(absolute):
            return path, None
        home, entry = self.resolve(absolute, intent)
        local = None if home is None else (mirror.top + home).rstrip(os.sep)
        if local is None or (local == absolute and ".." not in text):
            return path, entry
        local += os.sep if text.endswith(os.sep) else ""
        return os.fsencode(local) if isinstance(given, bytes) else local, entry

    def with_paths(self, original: Any, *parameters: _Parameter) -> Callable[..., Any]:
        @functools.wraps(original, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not any(name.endswith("dir_fd") and value is not None for name, value in kwargs.items()):
                for position, keyword, intent in parameters:
                    if position < len(args):
                        args = *args[:position], self._route_each(args[position], intent), *args[position + 1 :]
                    elif keyword in kwargs:
                        kwargs[keyword] = self._route_each(kwargs[keyword], intent)
            return original(*args, **kwargs)

        return wrapper

    def _route_each(self, paths: Any, intent: int) -> Any:
        if isinstance(paths, list):
            return [self.route(path, intent)[0] for path in paths]
        return self.route(paths, intent)[0]

    def open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        intents = ("x", LOOK), ("w", REWRITE), ("a", APPEND), ("+", UPDATE), ("", READ)
        intent = next(intent for letter, intent in intents if letter in str(mode))
        return original(self.route(file, intent)[0], mode, *args, **kwargs)

    def os_open(self, original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        if dir_fd is not None:
            return original(path, flags, mode, dir_fd=dir_fd)
        intents = (os.O_EXCL, LOOK), (os.O_TRUNC, REWRITE), (os.O_APPEND, APPEND), (os.O_WRONLY | os.O_RDWR, UPDATE)
        intent = next((intent for flag, intent in intents if flags & flag), READ)
        if intent == REWRITE and not flags & os.O_CREAT:
            intent = UPDATE
        if intent == READ:
            self.route(path, LIST)  # A folder is opened in order to list it.
        return original(self.route(path, intent)[0], flags, mode)

    def stat(self, original: Any, path: Any, **options: Any) -> Any:
        local, entry = (path, None) if options.get("dir_fd") is not None else self.route(path, LOOK)
        status = original(local, **options)
        return _status_at_home(status, entry) if entry and stat.S_ISSOCK(status.st_mode) else status

    def access(self, original: Any, path: Any, mode: int, **options: Any) -> Any:
        local, entry = (path, None) if options.get("dir_fd") is not None else self.route(path, LOOK)
        return entry.mode >> 6 & mode == mode if entry else original(local, mode, **options)

    def listdir(self, original: Any, path: Any = None) -> Any:
        return original(self.route("." if path is None else path, LIST)[0])

    def scandir(self, original: Any, path: Any = None) -> Any:
        path = "." if path is None else path
        local = self.route(path, LIST)[0]
        if isinstance(path, int) or self._mirror.is_busy:
            return original(path)
        if not project.is_inside(os.fsdecode(os.path.abspath(local)), self._mirror.top):
            return original(path)
        return _Listing(self._entries(list(original(local)), os.fspath(path), is_moved=local is not path))

    def _entries(self, entries: list[os.DirEntry[Any]], folder: Any, is_moved: bool) -> Iterator[Any]:
        for real in entries:
            path = os.path.join(folder, real.name)
            if not (real.is_file() or real.is_dir() or real.is_symlink()) and (entry := self._known(real)):
                yield _PlaceholderEntry(real, path, entry)
            else:
                yield _DirEntry(real, path) if is_moved else real

    def _known(self, real: os.DirEntry[Any]) -> TreeEntry | None:
        known = self._mirror.known.get(self._mirror.paths.home(os.fsdecode(os.path.abspath(real.path))))
        if known or self.resolve == self._preparer.resolve:
            return known.entry if known else None
        return self.route(real.path, LOOK)[1]  # This is a forked child, whose parent may have learnt of the path since.

    def create_dynamic(self, original: Any, spec: Any, *args: Any) -> Any:
        self.route(spec.origin, READ)
        return original(spec, *args)

    def symlink(self, original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        self._mirror.has_links = True
        if kwargs.get("dir_fd") is None:
            src, dst = self.route(src, LOOK)[0] if os.path.isabs(src) else src, self.route(dst, LOOK)[0]
        original(src, dst, *args, **kwargs)


def install(mirror: Mirror) -> None:
    hooks = _Hooks(mirror)
    commands = CommandHooks(lambda path, intent: hooks.route(path, intent)[0], mirror.top)
    wrappers = {
        getattr(posix, name): hooks.with_paths(getattr(posix, name), *parameters)
        for name, parameters in _OS_FUNCTIONS.items()
    }
    wrappers[io.open_code] = hooks.with_paths(io.open_code, (0, "path", READ))
    special: dict[Any, Callable[..., Any]] = {
        open: hooks.open,
        os.open: hooks.os_open,
        os.stat: hooks.stat,
        os.lstat: hooks.stat,
        os.access: hooks.access,
        os.listdir: hooks.listdir,
        os.scandir: hooks.scandir,
        os.symlink: hooks.symlink,
        os.system: commands.system,
    }
    wrappers |= {original: functools.partial(hook, original) for original, hook in special.items()}
    builtin_wrappers.replace(wrappers, everywhere=True)
    dynamic: Any = sys.modules["_imp"]
    dynamic.create_dynamic = functools.partial(hooks.create_dynamic, dynamic.create_dynamic)
    commands.wrap_popen()
    for module, functions in _LIBRARY_FUNCTIONS.items():
        imports.when_imported(module, functools.partial(_wrap_library, hooks, functions))
    imports.when_imported("numpy.lib._datasource", lambda numpy: numpy._file_openers._file_openers.update({None: open}))
    _serve_forked_children(hooks)


def _wrap_library(hooks: _Hooks, functions: dict[str, _Parameter], module: Any) -> None:
    for path, parameter in functions.items():
        owner, _, name = path.rpartition(".")
        holder = getattr(module, owner, None) if owner else module
        if original := getattr(holder, name, None):
            setattr(holder, name, hooks.with_paths(original, parameter))


def _serve_forked_children(hooks: _Hooks) -> None:
    """Have each forked child, such as a DataLoader's, ask its parent to prepare paths, since it has no connection."""
    forking = threading.local()

    def before() -> None:
        forking.ends = Pipe()

    def in_parent() -> None:
        ours, theirs = forking.ends
        theirs.close()
        threading.Thread(target=_answer_child, args=(hooks, ours), name="xparl-child", daemon=True).start()

    def in_child() -> None:
        theirs, ours = forking.ends
        theirs.close()
        lock = threading.Lock()

        def resolve(path: str, intent: int) -> tuple[str | None, TreeEntry | None]:
            with lock:
                ours.send((path, intent))
                outcome = ours.recv()
            if isinstance(outcome, Exception):
                raise outcome
            return outcome  # type: ignore[no-any-return]

        hooks.resolve = resolve

    os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


def _answer_child(hooks: _Hooks, child: Connection) -> None:
    with child, contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = child.recv()
            try:
                outcome: object = hooks.resolve(*request)
            except Exception as error:
                outcome = error
            child.send(outcome)
