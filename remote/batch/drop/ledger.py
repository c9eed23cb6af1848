"""What a watcher must know after a crash. The ledger is kept in the drop folder, so any machine can take over.

.xparl/lock           locked while a watcher runs, and names its process and host
.xparl/naming.json    how this folder's results are named
.xparl/jobs/ID.json   an input whose job may have been submitted, and that has no result yet
.xparl/output/        what those jobs have printed so far
"""

from __future__ import annotations

import fcntl
import os
import socket
from pathlib import Path
from typing import TypeVar

import msgspec

from remote.batch.drop.layout import Layout
from remote.home import locations
from remote.system.atomic import sync

FORMAT = 1


class LedgerRecord(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT


class Naming(LedgerRecord, frozen=True):
    extension: bytes


class LedgerEntry(LedgerRecord, frozen=True):
    job: str
    user: str
    name: bytes
    sha256: str
    losses: int = 0
    """How many earlier jobs for this input had their results lost."""
    publishing: bool = False
    """The result was whole, and about to be moved to its place."""


S = TypeVar("S", bound=LedgerRecord)


class Ledger:
    """A ledger holds the drop folder's lock until it is closed."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._folder = locations.private_folder(layout.root / ".xparl")
        self._naming = Naming(os.fsencode(layout.extension))
        self._lock = open(self._folder / "lock", "a+", encoding="utf-8", errors="replace")  # noqa: SIM115
        try:
            self._take_lock()
            self._check_naming()
            stored = (_load(path, LedgerEntry) for path in sorted(self._folder.glob("jobs/*.json")))
            self.entries = {self.input_of(entry): entry for entry in stored}
        except BaseException:
            self.close()
            raise

    def _take_lock(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.seek(0)
            holder = self._lock.read(200).strip() or "another process"
            raise ValueError(f"{self._layout.root} is already watched by {holder}") from None
        self._lock.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", file=self._lock, flush=True)

    def _check_naming(self) -> None:
        path = self._folder / "naming.json"
        earlier = _load(path, Naming) if path.exists() else self._naming
        if earlier != self._naming:
            raise ValueError(
                f"the results in {self._layout.root} are named for inputs like *{os.fsdecode(earlier.extension)}, so "
                f"with {self._layout.pattern} files could run twice or not at all. Use another folder, or remove {path}"
            )

    def check_held(self) -> None:
        """A folder that was moved, unmounted or cleared must not look as if its users had withdrawn everything."""
        try:
            held = os.path.samestat(os.fstat(self._lock.fileno()), os.stat(self._folder / "lock"))
        except FileNotFoundError:
            held = False
        if not held:
            raise ValueError(f"{self._folder} was moved or removed while it was in use. Start the watcher again")

    @property
    def output_folder(self) -> Path:
        return locations.private_folder(self._folder / "output")

    def input_of(self, entry: LedgerEntry) -> Path:
        return self._layout.root / entry.user / os.fsdecode(entry.name)

    def save(self, entry: LedgerEntry) -> None:
        naming = self._folder / "naming.json"
        if not naming.exists():
            locations.write_private(naming, msgspec.json.encode(self._naming))
        locations.write_private(self._path(entry), msgspec.json.encode(entry))
        sync(self._path(entry).parent)
        self.entries[self.input_of(entry)] = entry

    def remove(self, entry: LedgerEntry) -> None:
        self._path(entry).unlink(missing_ok=True)
        del self.entries[self.input_of(entry)]

    def _path(self, entry: LedgerEntry) -> Path:
        return self._folder / "jobs" / f"{entry.job}.json"

    def close(self) -> None:
        self._lock.close()


def _load(path: Path, kind: type[S]) -> S:
    data = path.read_bytes()
    try:
        found = msgspec.json.decode(data, type=LedgerRecord).format
        if found != FORMAT:
            raise ValueError(f"{path} has format {found}, and this release of xparl reads format {FORMAT}")
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise ValueError(f"{path} is damaged ({error}). Remove it; at worst one input then runs twice") from None
