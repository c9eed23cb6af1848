"""A folder of opaque files, each named by its SHA-256: bundles, and stored constructor arguments."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Container, Iterable
from pathlib import Path

from remote.exceptions import ClusterError
from remote.protocol import limits
from remote.system.atomic import PartialFile, sync

_FRESH_S = 60.0
_ABANDONED_S = 3600.0


class BlobWriter:
    """A blob that is arriving. It gets its name only when it is whole and verified."""

    def __init__(self, folder: Path, digest: str) -> None:
        self.digest = digest
        self.written = 0
        self._target = folder / digest
        self._hash = hashlib.sha256()
        self._partial = PartialFile(folder)

    def write(self, data: bytes) -> None:
        self._partial.file.write(data)
        self._partial.file.flush()
        self._hash.update(data)
        self.written += len(data)

    def finish(self, synced: bool = False) -> None:
        """Verify the blob and give it its name. With `synced`, it survives a power cut."""
        if self._hash.hexdigest() != self.digest:
            raise ClusterError("the shipped files were damaged on the way: their SHA-256 does not match")
        self._partial.commit(self._target, synced)
        if synced:
            sync(self._target.parent)

    def close(self) -> None:
        self._partial.close()


class BlobFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._size: int | None = None

    def __contains__(self, digest: object) -> bool:
        return (self.folder / str(digest)).exists()

    def size(self) -> int:
        """Return the bytes in complete blobs. The sum is cached until the next `drop`, and `note_added` updates it."""
        if self._size is None:
            self._size = sum(status.st_size for path, status in self._listing() if path.suffix != ".part")
        return self._size

    def note_added(self, size: int) -> None:
        if self._size is not None:
            self._size += size

    def trim(self, in_use: Container[str]) -> None:
        """Drop the oldest unused blobs beyond the cache's limit. Fresh blobs stay, as they may be about to be used."""
        self.drop(self.surplus(in_use))

    def surplus(self, in_use: Container[str]) -> list[Path]:
        """Return the files that `trim` would drop. This is safe from any thread."""
        found, now, spare = [], time.time(), limits.BLOB_CACHE_BYTES
        for path, status in sorted(self._listing(), key=lambda entry: -entry[1].st_mtime):
            age_s = now - status.st_mtime
            if path.suffix == ".part":
                if age_s > _ABANDONED_S:
                    found.append(path)
            elif path.name not in in_use:
                spare -= max(status.st_size, limits.BLOB_CACHE_BYTES // 1000)  # This also bounds the number of blobs.
                if spare < 0 and age_s > _FRESH_S:
                    found.append(path)
        return found

    def drop(self, surplus: Iterable[Path]) -> None:
        """Remove the files, except any that was touched since it was listed, and so is about to be used."""
        self._size = None
        for path in surplus:
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _FRESH_S:
                    path.unlink()

    def _listing(self) -> list[tuple[Path, os.stat_result]]:
        listing = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # A writer elsewhere has just renamed its partial file.
                listing.append((path, path.stat()))
        return listing
