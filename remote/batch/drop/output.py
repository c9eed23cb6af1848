"""The output of all of a job's attempts, put together from what the watcher has stored and what workers still have."""

from __future__ import annotations

from typing import BinaryIO

from remote.access.master_client import MasterClient
from remote.batch.results import read_output
from remote.batch.spool import Spooler
from remote.protocol import messages as m
from remote.transport.connection import TransportError
from remote.transport.session import Session


def write_output(
    master: MasterClient,
    spooler: Spooler,
    known: m.Explanation,
    holder: Session,
    output: BinaryIO,
    unreachable: set[str],
) -> bool:
    """One machine's log after another, with the last attempt's at the end. Returns whether that log has ended.

    An earlier attempt's worker that does not answer is added to `unreachable`, and does not hold up the result.
    """
    assert known.holder
    job, last = known.job.id, known.holder.storage

    def write(_: int, data: bytes) -> None:
        output.write(data)

    def write_stored(storage: str) -> int:
        offset = 0
        for origin, log in spooler.stored(job):
            if origin == storage:
                output.writelines(data for _, data in log.pieces)
                offset = log.next_offset
        return offset

    if known.job.attempts > 1:  # the master knows only the last attempt's worker
        workers = {worker.storage: worker for worker in master.ask(m.GetWorkers(), m.Workers).workers}
        stored = dict.fromkeys(storage for storage, _ in spooler.stored(job))
        for storage in [storage for storage in stored | workers if storage != last]:
            offset = write_stored(storage) if storage in stored else 0
            if (worker := workers.get(storage)) and worker.id not in unreachable:
                try:
                    with master.worker(worker, master.welcome.settings.connection_timeout_s) as session:
                        read_output(session, job, offset, write)
                except TransportError:
                    unreachable.add(worker.id)
    return read_output(holder, job, write_stored(last), write).final
