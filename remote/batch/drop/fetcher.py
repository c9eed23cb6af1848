"""Fetching an ended job's files, and the output of all its attempts, into the draft of a result."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import BinaryIO

from remote.access import transfer
from remote.access.master_client import MasterClient
from remote.batch.drop.result import ResultDraft
from remote.batch.results import copy_files, read_output
from remote.batch.spool import Spooler
from remote.exceptions import ClusterError
from remote.protocol import messages as m
from remote.transport.connection import TransportError
from remote.transport.session import Session

_GRACE_TIMEOUTS = 4
"""A result is given up once its worker has been gone for this many of the cluster's worker timeouts."""


@dataclass
class ResultFetcher:
    master: MasterClient
    spooler: Spooler
    unreachable: set[str] = field(default_factory=set)
    """The workers that did not answer in this round. Each further try would hold up the watcher for a timeout."""
    give_up_at: dict[str, float] = field(default_factory=dict)

    def awaits_worker(self, known: m.Explanation) -> bool:
        """Return whether the worker with the job's result is gone, but may yet come back."""
        if known.holder or not known.job.attempts:
            self.give_up_at.pop(known.job.id, None)
            return False
        grace_s = _GRACE_TIMEOUTS * self.master.welcome.settings.worker_timeout_s
        return time.monotonic() < self.give_up_at.setdefault(known.job.id, time.monotonic() + grace_s)

    def fetch(self, known: m.Explanation, draft: ResultDraft) -> tuple[str, list[m.Receipt]]:
        """Return why the result is lost, if it is, and the receipts for the files that were fetched."""
        job, holder = known.job, known.holder
        if holder is None:
            return f"its worker on {job.hostname} is gone" if job.attempts else "", []
        if holder.id in self.unreachable:
            raise ClusterError(f"the worker on {holder.hostname} is unreachable")
        try:
            with self.master.worker_session(known) as worker, draft.output.open("wb") as output:
                listing = transfer.list_files(worker, job.id)
                copies = copy_files(worker, job.id, listing, draft.files)
                copies.check()
                if job.attempts > 1:
                    self.write_earlier_logs(job.id, holder.storage, output)
                if not self.write_log(job.id, holder.storage, worker, output):
                    raise ClusterError(f"job {job.id} is still ending on {holder.hostname}")
                # Only its age tells a job that wrote nothing from one whose folder the worker has since removed.
                keep_s = None if listing.files or output.tell() else listing.keep_s
        except TransportError:
            self.unreachable.add(holder.id)
            raise
        if listing.discarded:
            return "its files were discarded", []
        if keep_s is not None and self.master.ask(m.Hello(), m.Welcome).time - (job.ended_at or 0) > keep_s:
            return f"--keep has run out on {holder.hostname}", []
        return "", copies.receipts

    def write_earlier_logs(self, job: str, last_storage: str, output: BinaryIO) -> None:
        """Ask every worker, since the master knows only the last attempt's. One that does not answer is skipped."""
        workers = {worker.storage: worker for worker in self.master.ask(m.GetWorkers(), m.Workers).workers}
        spooled = dict.fromkeys(storage for storage, _ in self.spooler.stored(job))
        for storage in [storage for storage in spooled | workers if storage != last_storage]:
            offset = self._write_spooled(job, storage, output) if storage in spooled else 0
            worker = workers.get(storage)
            if worker and worker.id not in self.unreachable:
                try:
                    with self.master.worker(worker, self.master.welcome.settings.connection_timeout_s) as session:
                        read_output(session, job, offset, lambda _, data: output.write(data))
                except TransportError:
                    self.unreachable.add(worker.id)

    def write_log(self, job: str, storage: str, worker: Session, output: BinaryIO) -> bool:
        """Write the spooled start of the log, then the rest from the worker. Return whether the log has ended."""
        offset = self._write_spooled(job, storage, output)
        return read_output(worker, job, offset, lambda _, data: output.write(data)).final

    def _write_spooled(self, job: str, storage: str, output: BinaryIO) -> int:
        offset = 0
        for origin, log in self.spooler.stored(job):
            if origin == storage:
                output.writelines(data for _, data in log.pieces)
                offset = log.next_offset
        return offset
