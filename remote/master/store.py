"""What must outlive a restart of the master, in SQLite.

Format 1, kept in `PRAGMA user_version`: the tables `principals`, `workers` and `jobs` each map a key to one record
as MessagePack, and `identity` holds the master's secret key.
"""

from __future__ import annotations

import os
import sqlite3
from pathlib import Path
from typing import TypeVar, get_args

import msgspec

from remote.exceptions import ClusterError
from remote.master.cluster import Stored
from remote.master.job import Job
from remote.master.journal import Table, Writes
from remote.wire.credentials import new_secret
from remote.wire.records import Principal, WorkerSpec

FORMAT = 1
T = TypeVar("T")


class StoreError(ClusterError):
    """The master's state cannot be read or written."""


class Store:
    def __init__(self, path: Path) -> None:
        self._path = path
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        self._db = sqlite3.connect(path, timeout=1, check_same_thread=False)
        try:
            self._prepare()
        except sqlite3.Error as error:
            self._db.close()
            raise StoreError(f"cannot open the master's state in {path}: {error}") from None

    def _prepare(self) -> None:
        # An exclusive lock keeps a second master out, and lets WAL work without shared memory, as NFS needs.
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        (found,) = self._db.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            raise sqlite3.DatabaseError(f"it has format {found}, from a newer xparl; this one reads up to {FORMAT}")
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = NORMAL")
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            if not found:
                for table in get_args(Table):
                    self._db.execute(f"CREATE TABLE {table} (key TEXT PRIMARY KEY, record BLOB NOT NULL)")
                self._db.execute("CREATE TABLE identity (secret BLOB NOT NULL)")
                self._db.execute("INSERT INTO identity VALUES (?)", (new_secret(),))
                self._db.execute(f"PRAGMA user_version = {FORMAT}")
        self._db.execute("PRAGMA wal_checkpoint")

    def secret(self) -> bytes:
        return bytes(self._db.execute("SELECT secret FROM identity").fetchone()[0])

    def load(self) -> Stored:
        return Stored(self._read("principals", Principal), self._read("workers", WorkerSpec), self._read("jobs", Job))

    def _read(self, table: Table, kind: type[T]) -> list[T]:
        decode = msgspec.msgpack.Decoder(kind).decode
        try:
            return [decode(record) for (record,) in self._db.execute(f"SELECT record FROM {table} ORDER BY rowid")]
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise StoreError(f"the master's state in {self._path} is damaged: {error}") from None

    def commit(self, writes: Writes) -> None:
        """All or nothing. It survives the process at once; a change of tokens also survives a power cut."""
        try:
            with self._db:
                for (table, key), record in writes.items():
                    if record is None:
                        self._db.execute(f"DELETE FROM {table} WHERE key = ?", (key,))
                    else:
                        self._db.execute(
                            f"INSERT INTO {table} VALUES (?, ?) "
                            "ON CONFLICT (key) DO UPDATE SET record = excluded.record",
                            (key, msgspec.msgpack.encode(record)),
                        )
            if any(table == "principals" for table, _ in writes):
                self._db.execute("PRAGMA wal_checkpoint")
        except sqlite3.Error as error:
            raise StoreError(f"the master cannot write its state to {self._path}: {error}") from None

    def close(self) -> None:
        self._db.close()
