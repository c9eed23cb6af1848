"""A batch of an executor's calls on its way. If its actor dies, only the call that was running is lost."""

from __future__ import annotations

import weakref

from remote.calls import items
from remote.calls.journal import JOURNAL_BYTES, BatchJournal
from remote.client.futures import ErrorFactory
from remote.parallel.pools.pool_actor import PoolActor, SentBatch
from remote.parallel.pools.work_queue import WorkItem, WorkQueue
from remote.system.shared_memory import Segment


class JournaledBatch(SentBatch):
    """Making one raises `OSError`, and sends nothing, if there is no memory or descriptor for the journal."""

    def __init__(self, work: WorkQueue, batch: list[WorkItem], member: PoolActor) -> None:
        segment = Segment(JOURNAL_BYTES)
        weakref.finalize(self, segment.close)
        self._journal = BatchJournal(segment.map())
        super().__init__(work, batch, member, segment.offer)

    def lose(self, error: ErrorFactory, for_good: bool) -> None:
        if len(self.batch) > 1:  # After a cut, only the running call is left anyway.
            self._hand_over(items.Items([(result, ()) for result in self._journal.close()]), running=1)
        if self.batch:
            super().lose(error, for_good)


def send_calls(work: WorkQueue, batch: list[WorkItem], member: PoolActor) -> SentBatch:
    if len(batch) > 1:
        try:
            return JournaledBatch(work, batch, member)
        except OSError:
            work.give_back(batch[1:])
    return SentBatch(work, batch[:1], member)
