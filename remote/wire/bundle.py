"""A program's shipped files as one archive, named by its SHA-256."""

from __future__ import annotations

import encodings.cp437  # noqa: F401 # zipfile loads it lazily, which would cost every forked job a millisecond
import hashlib
import io
import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

_SHIPPED_MTIME = 1_000_000_000
"""Unpacked files get this time, by which those that a job has not changed are known."""


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def pack(files: Mapping[str, Path], onto: bytes = b"") -> bytes:
    """Equal files give equal bytes. A name's bytes are stored as Latin-1, since a path need not be UTF-8."""
    archive = io.BytesIO(onto)
    with zipfile.ZipFile(archive, "a") as writer:
        for name, path in sorted(files.items()):
            entry = zipfile.ZipInfo(os.fsencode(name).decode("latin-1"))
            entry.external_attr = (0o755 if path.stat().st_mode & 0o100 else 0o644) << 16
            writer.writestr(entry, path.read_bytes())
    return archive.getvalue()


def _entries(reader: zipfile.ZipFile, folder: Path) -> Iterator[tuple[zipfile.ZipInfo, Path]]:
    for entry in reader.infolist():
        name = Path(os.fsdecode(entry.filename.encode("latin-1")))
        if name.is_absolute() or ".." in name.parts:
            raise ValueError(f"the bundle names a file outside its folder: {name}")
        yield entry, folder / name


def unpack(archive: Path, folder: Path) -> None:
    """Files that are already there, from an earlier attempt of the job, are kept."""
    with zipfile.ZipFile(archive) as reader:
        for entry, path in _entries(reader, folder):
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    with reader.open(entry) as source, path.open("wb") as target:
                        shutil.copyfileobj(source, target)
                except OSError:
                    path.unlink(missing_ok=True)
                    raise
                path.chmod(entry.external_attr >> 16 & 0o755)
                os.utime(path, (_SHIPPED_MTIME, _SHIPPED_MTIME))


def unchanged(archive: Path, folder: Path) -> Iterator[Path]:
    """The files in `folder` that are still as they were unpacked."""
    with zipfile.ZipFile(archive) as reader:
        for entry, path in _entries(reader, folder):
            try:
                status = path.lstat()
            except OSError:
                continue
            if (status.st_mtime, status.st_size) == (_SHIPPED_MTIME, entry.file_size):
                yield path
