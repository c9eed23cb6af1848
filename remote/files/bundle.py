"""A program's shipped files as one archive, named by its SHA-256.

For each file the archive holds a header (the name's length, the mode, the size), the name, and the content. It is not a
zip file, because every job unpacks one and `zipfile` would cost each over a mebibyte of copied pages.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

from remote.system.atomic import PartialFile

_HEADER = struct.Struct(">HHQ")
_SHIPPED_MTIME = 1_000_000_000
"""Unpacked files get this modification time, so a file that still has it has not been changed by the job."""


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def pack(files: Mapping[str, Path], onto: bytes = b"") -> bytes:
    """Return the archive `onto` with `files` added. Equal files always give equal bytes."""
    parts = [onto]
    for text, path in sorted(files.items()):
        name, content = os.fsencode(text), path.read_bytes()
        parts += _HEADER.pack(len(name), 0o755 if path.stat().st_mode & 0o100 else 0o644, len(content)), name, content
    return b"".join(parts)


def _entries(archive: Path) -> Iterator[tuple[bytes, int, int, int, int]]:
    """Yield each file's name, mode, size, and descriptor and offset for reading. Damage raises `ValueError`."""
    with open(archive, "rb", buffering=0) as file:
        fd, offset = file.fileno(), 0
        end = os.fstat(fd).st_size
        while offset < end:
            # A truncated header is padded to a huge size, which the check below rejects.
            length, mode, size = _HEADER.unpack(os.pread(fd, _HEADER.size, offset).ljust(_HEADER.size, b"\xff"))
            name = os.pread(fd, length, offset + _HEADER.size)
            offset += _HEADER.size + length + size
            if offset > end or not {b"", b".."}.isdisjoint(name.split(b"/")):
                raise ValueError("the archive of shipped files is damaged, or names a file outside its folder")
            yield name, mode & 0o755, size, fd, offset - size


def unpack(archive: Path, folder: Path) -> None:
    """Unpack the archive. Files that an earlier attempt of the job has left in `folder` are kept."""
    top, made = os.fsencode(folder), set()
    for name, mode, size, source, offset in _entries(archive):
        path = top + b"/" + name
        parent = path.rpartition(b"/")[0]
        if parent not in made:
            os.makedirs(parent, exist_ok=True)
            made.add(parent)
        if os.access(path, os.F_OK):
            continue
        # The name is fixed, so that the next attempt overwrites what a killed one has left.
        with PartialFile(os.fsdecode(parent), mode, ".xparl-unpacking") as partial:
            target, end = partial.file.fileno(), offset + size
            while offset < end:
                offset += os.sendfile(target, source, offset, end - offset)
            os.utime(target, (_SHIPPED_MTIME, _SHIPPED_MTIME))
            partial.commit(os.fsdecode(path))


def places(archive: Path) -> dict[bytes, tuple[int, int]]:
    """Return each file's offset in the archive, and its size."""
    return {name: (offset, size) for name, _, size, _, offset in _entries(archive)}


def unchanged(archive: Path, folder: Path) -> Iterator[Path]:
    """Yield the files in `folder` that are still as they were unpacked."""
    for name, _, size, _, _ in _entries(archive):
        path = folder / os.fsdecode(name)
        with contextlib.suppress(OSError):
            status = path.lstat()
            if (status.st_mtime, status.st_size) == (_SHIPPED_MTIME, size):
                yield path


def remove_unchanged(archive: Path, folder: Path) -> None:
    """Remove the unchanged files, their cached bytecode and any emptied folders, to leave only what the job wrote."""
    shipped = list(unchanged(archive, folder))
    parents = {parent for path in shipped for parent in path.parents if parent.is_relative_to(folder)}
    for path in [*shipped, *(cached for parent in parents for cached in parent.glob("__pycache__/*.pyc"))]:
        path.unlink()
    for empty in sorted({*parents, *(parent / "__pycache__" for parent in parents)} - {folder}, reverse=True):
        with contextlib.suppress(OSError):
            empty.rmdir()
