"""Keeping the output of running jobs in files until it is wanted, since a worker's log holds only so much."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from remote.access.master_client import MasterClient
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.protocol.records import WorkerSpec
from remote.transport.backoff import Backoff
from remote.transport.connection import TransportError
from remote.transport.session import Session

_PERIOD_S = 0.5
_REST_FACTOR = 20
"""The pause after a round is this many times the round's length, so that many quiet jobs cost the workers little."""
_TURN_S = 0.1
_SIZE_BYTES = 4

Batch = tuple[str, m.Log]
"""A piece of a log, after the id of the worker's storage that its offsets refer to."""


def _batches(path: Path) -> Iterator[tuple[Batch, int]]:
    """Yield each batch and where it ends in the file. A batch that a crash or a full disk cut short is left out."""
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError), path.open("rb") as file:
        while size := int.from_bytes(file.read(_SIZE_BYTES), "big"):
            yield msgspec.msgpack.decode(file.read(size), type=Batch), file.tell()


class _Spool:
    """One job's file, which is continued from where an earlier process left it."""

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
    """Continue the last `JOB.ATTEMPT.spool` of each job, in which an earlier release kept a drop folder's output."""
    for path in sorted(folder.glob("*.[1-9]*.spool"), key=lambda path: (len(path.name), path.name)):
        path.replace(path.with_name(f"{path.name.partition('.')[0]}.0.spool"))


class Spooler:
    """Output is read on a thread, so that jobs never wait for the spooler's user.

    Output that cannot be stored is left on the worker.
    """

    def __init__(self, master: MasterClient, folder: Path) -> None:
        self._master, self._folder = master.for_another_thread(), folder
        _take_over_older_files(folder)
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._wanted: set[str] | None = None
        self._unfollowed: list[str] = []
        self._backoff, self._connect_at = Backoff(), 0.0
        self._workers: dict[str, Session] = {}
        self._running: dict[str, tuple[WorkerSpec, _Spool]] = {}
        self._thread = threading.Thread(target=self._run, name="xparl-spooler", daemon=True)
        self._thread.start()

    def want(self, jobs: Iterable[str]) -> None:
        """Keep the output of only these jobs, and remove the files of all others."""
        wanted = set(jobs)
        with self._lock:
            if self._wanted != wanted:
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
        """Stop reading this job, whose log the caller reads from now on, and yield what is stored of it."""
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
        for session in self._workers.values():
            session.close()
        self._master.close()

    def _round(self) -> bool:
        """Read from each running job. Return whether any of them has more output waiting."""
        try:
            if time.monotonic() >= self._connect_at:
                self._find_running()
                self._backoff.reset()
        except (ClusterError, OSError):  # the jobs that are known to run are still read while the master is away
            self._master.close()  # the next connection is told again which jobs run
            self._connect_at = time.monotonic() + self._backoff.next_delay_s()
        behind, reached, unreachable = False, set(), set()
        for job, (holder, spool) in self._running.items():
            if holder.id not in unreachable:
                try:
                    reached.add(holder.id)
                    behind |= self._read(job, holder, spool)
                except TransportError:
                    unreachable.add(holder.id)
                except (ClusterError, OSError):
                    continue
        for worker in self._workers.keys() - (reached - unreachable):
            self._workers.pop(worker).close()
        return behind

    def _find_running(self) -> None:
        with self._lock:
            new, self._unfollowed = self._unfollowed, []
        states = self._master.wait_for_changes(new, 0)
        # Ended jobs are dropped before any question that may fail, since the master reports an end only once.
        self._running = {job: entry for job, entry in self._running.items() if job not in states}
        for job, state in states.items():
            if state == "running" and job in (self._wanted or ()):
                known = self._master.explain(job)
                if known.holder and known.job.pid:
                    self._running[job] = known.holder, _Spool(self._path(job))

    def _read(self, job: str, holder: WorkerSpec, spool: _Spool) -> bool:
        until = time.monotonic() + _TURN_S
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
        """Stop reading, and leave the files for a later spooler."""
        with self._lock:
            self._wanted = None
        self._closed.set()
        self._thread.join(2)
