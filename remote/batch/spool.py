"""Keeping the output of running jobs in files until it is wanted, since a worker's log holds only so much."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from remote.access.job_updates import JobUpdates
from remote.access.master_client import MasterClient
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.transport.backoff import Backoff
from remote.transport.connection import TransportError
from remote.transport.session import Session

_PERIOD_S = 0.5
_REST_FACTOR = 20
"""Asking after many quiet jobs should take only a small part of the cluster's time."""
_TURN_S = 0.1
_SIZE_BYTES = 4

Batch = tuple[str, m.Log]
"""A worker's storage, which the offsets refer to, and one of its answers."""


def _batches(path: Path) -> Iterator[tuple[Batch, int]]:
    """Each with where it ends in the file. A last one that a crash or a full disk has cut short is left out."""
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError), path.open("rb") as file:
        while size := int.from_bytes(file.read(_SIZE_BYTES), "big"):
            yield msgspec.msgpack.decode(file.read(size), type=Batch), file.tell()


class _Spool:
    """One file. It goes on from where an earlier process left it."""

    def __init__(self, path: Path) -> None:
        self._path, self._size = path, 0
        self.offsets: dict[str, int] = {}
        for (storage, log), end in _batches(path):
            self.offsets[storage], self._size = log.next_offset, end

    def append(self, storage: str, log: m.Log) -> None:
        data = msgspec.msgpack.encode((storage, log))
        with self._path.open("ab") as file:
            file.truncate(self._size)
            file.write(len(data).to_bytes(_SIZE_BYTES, "big") + data)
        self._size += _SIZE_BYTES + len(data)
        self.offsets[storage] = log.next_offset


def _take_over_older_files(folder: Path) -> None:
    """Earlier releases had a `JOB.ATTEMPT.spool` for each attempt, and used only the last. That one is carried on."""
    for path in sorted(folder.glob("*.[1-9]*.spool"), key=lambda path: (len(path.name), path.name)):
        path.replace(path.with_name(f"{path.name.partition('.')[0]}.0.spool"))


class Spooler:
    """Reads on a thread of its own, so that the jobs need not wait for whatever its owner is busy with.

    What cannot be stored is left on the worker.
    """

    def __init__(self, master: MasterClient, folder: Path) -> None:
        self._master, self._folder = master, folder
        _take_over_older_files(folder)
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._wanted: set[str] | None = None
        self._unfollowed: list[str] = []
        self._updates = JobUpdates(master.access)
        self._session: Session | None = None
        self._backoff, self._connect_at = Backoff(), 0.0
        self._workers: dict[str, Session] = {}
        self._running: dict[str, tuple[m.Explanation, _Spool]] = {}
        self._thread = threading.Thread(target=self._run, name="xparl-spooler", daemon=True)
        self._thread.start()

    def want(self, jobs: Iterable[str]) -> None:
        """What is stored of any other job is removed."""
        with self._lock:
            if self._wanted != (wanted := set(jobs)):
                self._wanted = wanted
                for path in self._folder.glob("*.spool"):
                    if path.name.partition(".")[0] not in wanted:
                        path.unlink(missing_ok=True)

    def follow(self, jobs: Iterable[str]) -> None:
        """Read the output of these wanted jobs whenever they run. They must have been submitted."""
        with self._lock:
            self._unfollowed += jobs

    def stored(self, job: str) -> Iterator[Batch]:
        return (batch for batch, _ in _batches(self._path(job)))

    def hand_over(self, job: str) -> Iterator[Batch]:
        """What is stored of a job that the caller reads from now on."""
        with self._lock:
            if self._wanted:
                self._wanted.discard(job)
        yield from self.stored(job)
        self._path(job).unlink(missing_ok=True)

    def _path(self, job: str) -> Path:
        return self._folder / f"{job}.0.spool"

    def _run(self) -> None:
        rest_s, longest_s = _PERIOD_S, min(5.0, self._master.welcome.settings.client_timeout_s / 4)
        while not self._closed.wait(rest_s):
            began = time.monotonic()
            behind = self._round()
            rest_s = 0 if behind else min(max(_PERIOD_S, _REST_FACTOR * (time.monotonic() - began)), longest_s)
        for session in filter(None, [self._session, *self._workers.values()]):
            session.close()
        self._updates.close()

    def _round(self) -> bool:
        """Returns whether some job has more to give."""
        try:
            if time.monotonic() >= self._connect_at:
                self._find_running()
                self._backoff.reset()
        except (ClusterError, OSError):  # the jobs that are known to run are still read while the master is away
            self._updates.close()
            if self._session:
                self._session.close()
            self._session, self._connect_at = None, time.monotonic() + self._backoff.next_delay_s()
        behind, reached, unreachable = False, set(), set()
        for known, spool in self._running.values():
            assert known.holder
            if known.holder.id not in unreachable:
                try:
                    reached.add(known.holder.id)
                    behind |= self._read(known, spool)
                except TransportError:
                    unreachable.add(known.holder.id)
                except (ClusterError, OSError):
                    continue
        for worker in self._workers.keys() - (reached - unreachable):
            self._workers.pop(worker).close()
        return behind

    def _find_running(self) -> None:
        with self._lock:
            self._updates.follow(self._unfollowed)
            self._unfollowed.clear()
        access = self._master.access
        for job, state in self._updates.wait(0).items():
            self._running.pop(job, None)
            if state == "running" and job in (self._wanted or ()):
                self._session = self._session or Session.with_master(access.address, access.token, timeout_s=5)
                known = self._session.ask(m.Explain(job), m.Explanation)
                if known.holder and known.job.pid:
                    self._running[job] = known, _Spool(self._path(job))

    def _read(self, known: m.Explanation, spool: _Spool) -> bool:
        job, holder, until = known.job.id, known.holder, time.monotonic() + _TURN_S
        assert holder
        if holder.id not in self._workers:
            self._workers[holder.id] = self._master.worker(holder, self._master.welcome.settings.connection_timeout_s)
        while job in (self._wanted or ()):
            offset = spool.offsets.get(holder.storage, 0)
            log = self._workers[holder.id].ask(m.ReadLog(job, offset, hold=True), m.Log)
            with self._lock:
                if not (log.pieces and job in (self._wanted or ())):
                    break
                spool.append(holder.storage, log)
            if time.monotonic() > until:
                return True
        return False

    def close(self) -> None:
        """What is stored stays."""
        with self._lock:
            self._wanted = None
        self._closed.set()
        self._thread.join(2)
