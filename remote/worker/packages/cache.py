"""The folder of environments, which several workers and their builders may use at once.

    KEY.lock          locked, shared, by all who build or use the environment, and exclusively to remove it
    KEY/build.lock    locked by the one builder that may write to the folder
    KEY/env/          the virtual environment
    KEY/ready         written last, so a folder without it is never used. Its time is that of the last use

The kernel drops the locks of a process that dies, so nothing has to be repaired after a crash.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from remote.files.job_outputs import remove_tree
from remote.home import locations
from remote.system import host


class _Ready(msgspec.Struct):
    size: int
    boot: str


class CacheEntry:
    def __init__(self, cache: Path, key: str) -> None:
        self.folder, self.lock_path = cache / key, cache / f"{key}.lock"
        self.environment = self.folder / "env"
        self.scratch = self.folder / "scratch"
        """Holds the downloads and temporary files of a build."""
        self._ready_path = self.folder / "ready"

    def hold(self) -> int:
        """Return a descriptor that keeps the entry in the cache for as long as any process has it open."""
        locations.private_folder(self.folder.parent)
        while True:
            lock = self._lock(fcntl.LOCK_SH)
            if lock is not None:
                return lock

    def _lock(self, operation: int) -> int | None:
        """Return None if the lock is busy, or if its file was removed before it could be locked."""
        lock = os.open(self.lock_path, os.O_RDWR | os.O_CREAT, 0o600)
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(lock, operation)
            if os.path.samestat(os.fstat(lock), os.stat(self.lock_path)):
                return lock
        os.close(lock)
        return None

    @contextlib.contextmanager
    def locked_for_building(self, on_wait: Callable[[], None]) -> Iterator[int]:
        """Yield the lock's descriptor. The caller must hold the entry."""
        self.folder.mkdir(exist_ok=True)
        with open(self.folder / "build.lock", "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                on_wait()
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock.fileno()

    def _read_ready(self) -> _Ready | None:
        try:
            return msgspec.json.decode(self._ready_path.read_bytes(), type=_Ready)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def is_ready(self) -> bool:
        """An environment from before a reboot is measured again, since a power cut may have emptied its files."""
        ready = self._read_ready()
        if ready is None:
            return False
        return ready.boot == host.boot_id() or ready.size <= _size_of(self.environment)

    def note_use(self) -> None:
        ready = self._read_ready()
        if ready and ready.boot == host.boot_id():
            os.utime(self._ready_path)
        else:
            ready = _Ready(_size_of(self.environment), host.boot_id())
            locations.write_private(self._ready_path, msgspec.json.encode(ready))

    def last_use(self) -> tuple[float, int] | None:
        """Return when a finished environment was last asked for, and its size."""
        ready = self._read_ready()
        try:
            return (self._ready_path.stat().st_mtime, ready.size) if ready else None
        except FileNotFoundError:
            return None

    def clear(self) -> None:
        """Remove all but the locks. The mark goes first, in case this is interrupted."""
        self._ready_path.unlink(missing_ok=True)
        for tree in (self.environment, self.scratch):
            if tree.exists():
                remove_tree(tree)

    def remove_if_unused(self, only_unfinished: bool = False) -> bool:
        lock = self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB)
        if lock is None:
            return False
        try:
            if only_unfinished and self._read_ready():
                return False
            self._ready_path.unlink(missing_ok=True)
            if self.folder.exists():
                remove_tree(self.folder)
            self.lock_path.unlink()
            return True
        finally:
            os.close(lock)


def trim(cache: Path, limit: int) -> None:
    """Remove what killed builds have left, and then the longest unused environments until the rest fit the limit."""
    finished = []
    for lock_path in cache.glob("*.lock"):
        entry = CacheEntry(cache, lock_path.stem)
        with contextlib.suppress(OSError):  # A folder that cannot be removed must not fail an unrelated job.
            use = entry.last_use()
            if use:
                finished.append((*use, lock_path.stem))
            else:
                entry.remove_if_unused(only_unfinished=True)
    total = sum(size for _, size, _ in finished)
    for _, size, key in sorted(finished):
        with contextlib.suppress(OSError):
            if total > limit and CacheEntry(cache, key).remove_if_unused():
                total -= size


def _size_of(folder: Path) -> int:
    """Bytecode is left out, since it comes and goes as the environment is used."""
    total = 0
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        total += sum(os.lstat(os.path.join(parent, name)).st_size for name in files)
    return total
