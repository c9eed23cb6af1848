"""Passing on a job's output as it is written, for `xparl run` and `xparl logs -f`."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterable

from remote.access.master_client import MasterClient
from remote.batch.results import Write
from remote.batch.spool import Batch
from remote.protocol import messages as m
from remote.protocol.records import WorkerSpec
from remote.protocol.status import JobView
from remote.transport.backoff import Backoff
from remote.transport.connection import TransportError

_SHORTEST_PAUSE_S = 0.005
_LONGEST_PAUSE_S = 0.25
_QUIET_WAIT_S = 3.0


class LogFollower:
    """A follower passes on the output of all of a job's attempts, wherever they run. It can go on after an interrupt.

    `spooled` is the start of that output, if it has been read already.
    """

    def __init__(
        self, master: MasterClient, job: str, write: Write, hold: bool = False, spooled: Iterable[Batch] = ()
    ) -> None:
        self._master, self._job, self._write = master, job, write
        self._hold, self._spooled = hold, iter(spooled)
        self._offsets: dict[str, int] = {}
        """The offsets are kept by storage, since the attempts on one machine share a log."""
        self._attempt = 0
        self._holder: WorkerSpec | None = None

    def to_the_end(self) -> JobView:
        for storage, log in self._spooled:
            self._pass_on(storage, log)
        backoff = Backoff()
        while True:
            known = self._once_started()
            job = known.job
            self._master.check_access(job)
            if job.attempts > self._attempt:
                self._catch_up(job.attempts, known.holder)
            reached = known.holder is not None and self._read(known.holder, job.is_live)
            if not job.is_live:
                if job.attempts and not reached:
                    self._master.note(f"Output of job {job.id} may be missing: no worker answers on {job.hostname}.")
                return job
            if reached:
                backoff.reset()
            if job.state == "running":
                self._master.wait_for_changes([job.id], math.inf if reached else backoff.next_delay_s())

    def _once_started(self) -> m.Explanation:
        note_at = time.monotonic() + _QUIET_WAIT_S
        while True:
            known = self._master.explain(self._job)
            if known.job.state != "queued" or known.job.attempts > self._attempt:
                return known
            if time.monotonic() >= note_at:
                note_at = math.inf
                self._master.note(f"Job {self._job} is queued: it {known.job.reason}.")
            self._master.wait_for_changes([self._job], note_at - time.monotonic())

    def _catch_up(self, attempt: int, holder: WorkerSpec | None) -> None:
        """Read the rest of earlier attempts' logs. An attempt that was never seen may have run on any worker."""
        earlier = [self._holder] if self._holder else []
        if attempt > self._attempt + 1:
            earlier += self._master.ask(m.GetWorkers(), m.Workers).workers
        for worker in earlier:
            if holder is None or worker.storage != holder.storage:
                self._read(worker, follow=False)
        self._attempt, self._holder = attempt, holder

    def _read(self, holder: WorkerSpec, follow: bool) -> bool:
        """Return whether the worker answered. The master is not needed meanwhile."""
        since, timeout_s = time.monotonic(), self._master.welcome.settings.connection_timeout_s
        with contextlib.suppress(TransportError), self._master.worker(holder, timeout_s) as worker:
            while True:
                log = worker.ask(m.ReadLog(self._job, self._offsets.get(holder.storage, 0), hold=self._hold), m.Log)
                self._pass_on(holder.storage, log)
                if log.final or not (log.pieces or follow):
                    return True
                if log.pieces:
                    since = time.monotonic()
                else:
                    # Pausing for a tenth of the silence so far keeps short jobs quick and long ones cheap.
                    time.sleep(min(max((time.monotonic() - since) / 10, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S))
        self._holder = None
        return False

    def _pass_on(self, storage: str, log: m.Log) -> None:
        self._offsets[storage] = log.next_offset
        for fd, data in log.pieces:
            self._write(fd, data)
