"""Finds the files that a job has written in its folder on the worker, and which of them nobody has fetched.

A file's name says where it lies:

    a/b         ID/files/a/b, in the job's private folder
    /a/b        ID/mirror/a/b, which stands for the client's own /a/b
    ../a/b      ID/a/b, beside the private folder: an earlier attempt's file, or one that the job wrote above it
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path

from remote.files import receipts
from remote.files.receipts import stamp_of
from remote.protocol.messages import FileEntry, Receipt

EARLIER = "_before_attempt_"
"""Followed by an attempt's number, this names the folder with what was in `files/` when that attempt began."""

_RESERVED = re.compile(rb"files|mirror|cwd|user|receipts|oom|discarded(\.\d+)?|(claim|log)\.\d+")
"""The names that xparl uses in a job's folder, and `oom`, which Podman leaves. All else is the job's output."""
_CACHE = b"__pycache__"
_MISSING = (FileNotFoundError, NotADirectoryError)


def cwd_of(folder: Path) -> bytes:
    """Return the client's working folder if the job has a mirror, and otherwise an empty path."""
    try:
        return (folder / "cwd").read_bytes()
    except _MISSING:
        return b""


def beside(folder: Path) -> list[bytes]:
    """Return the names of the outputs that lie beside the private folder."""
    try:
        return sorted(name for name in os.listdir(os.fsencode(folder)) if not _RESERVED.fullmatch(name))
    except _MISSING:
        return []


def entries(folder: Path, shipped: Container[bytes] = (), with_beside: bool = True) -> Iterator[FileEntry]:
    """Yield the job's outputs in a fixed order. Fetched files count, but not those written back to their client."""
    known, top = receipts.read(folder), os.fsencode(folder)
    private = [(top + b"/files", b"")]
    private += [(top + b"/" + name, b"../" + name) for name in (beside(folder) if with_beside else ())]
    for start, prefix in private:
        for name, status, _ in _walk(start, prefix):
            if stat.S_ISLNK(status.st_mode):  # Here a symbolic link to one of the job's own files counts as a copy.
                with contextlib.suppress(OSError):
                    status = real_path(folder, name).stat()
            if stat.S_ISREG(status.st_mode) and name and name not in shipped:
                yield FileEntry(name, stamp_of(status), status.st_mode, receipt=known.get(name))
    cwd = cwd_of(folder)
    for name, status, is_leaf in _walk(top + b"/mirror", b"/"):
        if is_leaf and _is_output(name, status, known, cwd):
            with contextlib.suppress(*_MISSING):
                link = os.readlink(top + b"/mirror" + name) if stat.S_ISLNK(status.st_mode) else b""
                yield FileEntry(name, stamp_of(status), status.st_mode, link, known.get(name))


def is_fetched(entry: FileEntry) -> bool:
    return entry.receipt is not None and (stat.S_ISDIR(entry.mode) or entry.receipt.stamp == entry.stamp)


def unfetched(folder: Path) -> list[FileEntry]:
    return [entry for entry in entries(folder) if not is_fetched(entry)]


def size_of(files: Iterable[FileEntry]) -> int:
    return sum(entry.stamp[0] for entry in files if stat.S_ISREG(entry.mode))


def _is_output(name: bytes, status: os.stat_result, known: Mapping[bytes, Receipt], cwd: bytes) -> bool:
    """Return whether a file or empty folder in the mirror is output. Placeholders, which are sockets, are not."""
    receipt = known.get(name)
    if stat.S_ISDIR(status.st_mode):
        leads_to_cwd = (cwd + b"/").startswith(name.rstrip(b"/") + b"/")
        return not leads_to_cwd and (receipt is None or (receipt.stamp is not None and not receipt.synced))
    if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
        return not (receipt and receipt.synced and receipt.stamp == stamp_of(status))
    return False


def _walk(top: bytes, prefix: bytes, with_caches: bool = False) -> Iterator[tuple[bytes, os.stat_result, bool]]:
    """Yield each name, parents first, with its status and whether it is a leaf. Symbolic links are not followed.

    An entry that cannot be examined counts as a regular file, so that it is kept and a fetch of it reports the error.
    """
    pending = [(top, prefix)]
    while pending:
        path, name = pending.pop()
        try:
            status = os.lstat(path)
            is_folder = stat.S_ISDIR(status.st_mode)
            if is_folder and not with_caches and path.endswith(b"/" + _CACHE):
                continue
            inside = sorted(os.listdir(path), reverse=True) if is_folder else []
        except _MISSING:
            continue
        except OSError:
            status, inside = os.stat_result((stat.S_IFREG, *[0] * 9), {"st_mtime_ns": 0}), []
        yield name, status, not inside
        pending += [(os.path.join(path, each), os.path.join(name, each)) for each in inside]


def path_of(folder: Path, name: bytes) -> Path:
    part, rest = _split(name)
    return folder / part / rest


def real_path(folder: Path, name: bytes) -> Path:
    """Resolve the name. Raise `PermissionError` if it, or a symbolic link in it, leads out of the job's files."""
    real = Path(os.path.realpath(path_of(folder, name)))
    if not real.is_relative_to(Path(os.path.realpath(folder), _split(name)[0])):
        raise PermissionError(f"{os.fsdecode(name)} is outside the job's folder")
    return real


def _split(name: bytes) -> tuple[str, str]:
    """Return the entry of the job's folder that holds `name`, and the path below that entry."""
    part, rest = b"mirror" if name.startswith(b"/") else b"files", name
    if name.startswith(b"../"):
        first, _, after = name[3:].partition(b"/")
        if first not in (b"", b".", b"..") and not _RESERVED.fullmatch(first):
            part, rest = first, after
    return os.fsdecode(part), os.fsdecode(rest.lstrip(b"/"))


def places(files: Iterable[FileEntry], cwd: bytes) -> Iterator[tuple[FileEntry, Path]]:
    """Yield each file with its path in a folder of results. No two files get the same path."""
    home, taken = Path(os.fsdecode(cwd)), set()
    for entry in files:
        place = Path(os.fsdecode(entry.name))
        if place.is_absolute() and cwd and place.is_relative_to(home):
            place = place.relative_to(home)
        elif place.is_absolute():
            place = Path("_outside", *place.parts[1:])
        elif entry.name.startswith(b"../"):
            place = Path("" if entry.name.startswith(b"../" + EARLIER.encode()) else "_above", *place.parts[1:])
        while place in taken:
            place = Path(f"{place}~")
        taken.add(place)
        yield entry, place


def prune_mirror(folder: Path, may_go_on: Callable[[], bool]) -> None:
    """Leave only outputs in the mirror. `may_go_on` is asked before each removal, as a new attempt may begin."""
    top = os.fsencode(folder / "mirror")
    if not os.path.isdir(top):
        return
    known, cwd = receipts.read(folder), cwd_of(folder)
    for name, status, is_leaf in reversed(list(_walk(top, b"/", with_caches=True))):
        is_folder = stat.S_ISDIR(status.st_mode)
        is_cached = _CACHE in name.split(b"/")[: None if is_folder else -1]
        if is_cached or not (is_leaf and _is_output(name, status, known, cwd)):
            if not may_go_on():
                return
            with contextlib.suppress(OSError):  # A folder may not be empty.
                (os.rmdir if is_folder else os.unlink)(top + name)


def remove_tree(path: Path) -> None:
    """Remove a tree, even where the job has made a folder read-only. Raise `OSError` if something is left."""
    pending, folders = [os.fsencode(path)], []
    while pending:
        each = pending.pop()
        with contextlib.suppress(*_MISSING):
            mode = os.lstat(each).st_mode
            if stat.S_ISDIR(mode):
                if ~mode & stat.S_IRWXU:
                    os.chmod(each, stat.S_IRWXU)
                folders.append(each)
                pending += [os.path.join(each, name) for name in os.listdir(each)]
            else:
                os.unlink(each)
    for each in reversed(folders):
        with contextlib.suppress(*_MISSING):
            os.rmdir(each)
