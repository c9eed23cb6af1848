"""What must outlive a restart of the master, in SQLite.

Format 2, kept in `PRAGMA user_version`: the tables `principals`, `workers`, `jobs` and `usage` each map a key to one
record as MessagePack, and `identity` holds the master's secret key. Each value ends with its CRC-32, since SQLite
itself would not notice a changed byte. Jobs' secrets lie in a folder beside the database; see `secret_files`.

Format 1 has the same tables and is read as it is. The first commit marks it as format 2, to keep out the releases that
wrote format 1: they would start jobs without their secrets, and honour revoked keys to the monitor.
"""

import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar, get_args

import msgspec

from remote.credentials.tokens import new_secret
from remote.exceptions import ClusterError
from remote.master.state.cluster_state import StoredState
from remote.master.state.fair_share import UserUsage
from remote.master.state.job import Job
from remote.master.state.journal import Table, Writes
from remote.master.state.secret_files import SecretFiles
from remote.protocol.records import Principal, WorkerSpec

FORMAT = 2
T = TypeVar("T")


class StoreError(ClusterError):
    """The master's state cannot be read or written."""


class Store:
    def __init__(self, path: Path) -> None:
        self._path, self._syncing = path, False
        self._secrets = SecretFiles(path.with_name("secrets"))
        try:
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            self._db = sqlite3.connect(path, timeout=1, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot open the master's state in {path}: {error}") from None
        with self._reading():
            self._prepare()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Turn an error into a `StoreError`. The file is then closed, and left as it was found."""
        try:
            yield
        except sqlite3.OperationalError as error:  # such as a lock, a full disk or a newer format
            self._db.close()
            raise StoreError(f"cannot open the master's state in {self._path}: {error}") from None
        except (sqlite3.Error, msgspec.DecodeError, UnicodeDecodeError) as error:
            self._db.close()
            raise StoreError(
                f"the master's state in {self._path} is damaged: {error}. "
                "Restore the file, or move it away to start a new cluster with new tokens"
            ) from None

    def _prepare(self) -> None:
        # An exclusive lock keeps a second master out, and lets WAL work without shared memory, as NFS needs.
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        (found,) = self._db.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            raise sqlite3.OperationalError(f"it has format {found}, from a newer xparl; this one reads up to {FORMAT}")
        (verdict,) = self._db.execute("PRAGMA integrity_check(1)").fetchone()
        _require(verdict == "ok", verdict)
        tables = {name for (name,) in self._db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        _require(tables == ({*get_args(Table), "identity"} if found else set()), "it does not have xparl's tables")
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = NORMAL")
        self._db.execute("PRAGMA cache_size = -16000")  # KiB
        self._db.execute("PRAGMA wal_autocheckpoint = 1000")  # pages; each checkpoint waits for the disk
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            if not found:
                for table in get_args(Table):
                    self._db.execute(f"CREATE TABLE {table} (key TEXT PRIMARY KEY, record BLOB NOT NULL)")
                self._db.execute("CREATE TABLE identity (secret BLOB NOT NULL)")
                self._db.execute("INSERT INTO identity VALUES (?)", (_seal(new_secret()),))
                self._db.execute(f"PRAGMA user_version = {FORMAT}")
        self._db.execute("PRAGMA wal_checkpoint")
        self._format: int = found or FORMAT

    def secret(self) -> bytes:
        with self._reading():
            row = self._db.execute("SELECT secret FROM identity").fetchone()
            _require(row, "the master's key is missing")
            return _unseal(row[0])

    def load(self) -> StoredState:
        with self._reading():
            stored = StoredState(
                self._read("principals", Principal),
                self._read("workers", WorkerSpec),
                self._read("jobs", Job),
                self._read("usage", UserUsage),
            )
            _check_references(stored)
        self._secrets.restore(stored.jobs)
        return stored

    def _read(self, table: Table, kind: type[T]) -> list[T]:
        decode = msgspec.msgpack.Decoder(kind).decode
        return [decode(_unseal(record)) for (record,) in self._db.execute(f"SELECT record FROM {table} ORDER BY rowid")]

    def commit(self, writes: Writes, synced: bool = False) -> None:
        """Write all or nothing. The write outlasts a crash, and with `synced` or a change of tokens a power cut too."""
        jobs = {key: record for (table, key), record in writes.items() if table == "jobs"}
        secrets = {key: job.secrets if isinstance(job, Job) else () for key, job in jobs.items()}
        # A power cut must not bring back a job whose secrets have been removed.
        synced = synced or any(table == "principals" for table, _ in writes) or self._secrets.frees_a_file(secrets)
        try:
            if synced != self._syncing:  # At FULL, a commit waits until the whole log is on the disk.
                self._db.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
                self._syncing = synced
            with self._db:
                for table in {table for table, _ in writes}:
                    changes = [(key, record) for (place, key), record in writes.items() if place == table]
                    self._db.executemany(
                        f"INSERT INTO {table} VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET record = excluded.record",
                        [(key, self._encode(record)) for key, record in changes if record is not None],
                    )
                    self._db.executemany(
                        f"DELETE FROM {table} WHERE key = ?", [(key,) for key, record in changes if record is None]
                    )
                if self._format < FORMAT:
                    self._db.execute(f"PRAGMA user_version = {FORMAT}")
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"the master cannot write its state to {self._path}: {error}") from None
        self._format = FORMAT
        self._secrets.committed(secrets)

    def _encode(self, record: msgspec.Struct) -> bytes:
        stored = self._secrets.without_secrets(record) if isinstance(record, Job) else record
        return _seal(msgspec.msgpack.encode(stored))

    def close(self) -> None:
        self._db.close()


def _seal(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(4, "big")


def _unseal(value: bytes) -> bytes:
    _require(isinstance(value, bytes) and _seal(value[:-4]) == value, "a record does not match its checksum")
    return value[:-4]


def _require(sound: object, error: str) -> None:
    if not sound:
        raise sqlite3.DatabaseError(error)


def _check_references(stored: StoredState) -> None:
    """Check that the records which jobs refer to exist, since no checksum shows that a whole record is missing."""
    users = {principal.user for principal in stored.principals}
    workers = {worker.id for worker in stored.workers}
    for job in stored.jobs:
        needs_user = job.is_live and not (job.cancelled or job.spec.command)
        _require(not needs_user or job.user in users, f"job {job.spec.id} has an unknown user")
        if job.state == "running":
            _require(job.grant and job.grant.worker in workers, f"job {job.spec.id} runs on an unknown worker")
