"""A batch of a function's calls on its way, of which `remote.cancel` may stop one and leave the others alone.

The batch is cut first, so its unstarted calls come back, and the cancelled ones among those are dropped. Only the
running call is then left in it, so interrupting the batch can reach no other.
"""

from __future__ import annotations

from operator import sub

from remote.calls import items
from remote.calls import stream as s
from remote.client.futures import cancel_key
from remote.client.payloads import NOTHING
from remote.parallel.functions.calls import FunctionCalls
from remote.parallel.functions.totals import Totals
from remote.parallel.pools.pool_actor import PoolActor, SentBatch
from remote.parallel.pools.work_queue import WorkItem, WorkQueue


class SentCalls(SentBatch):
    """`work` is a function's calls or one of its maps, whose items have no futures to cancel."""

    def __init__(self, work: WorkQueue, batch: list[WorkItem], member: PoolActor, totals: Totals) -> None:
        super().__init__(work, batch, member)
        self._totals = totals
        self._cancels = work.open.cancels if isinstance(work, FunctionCalls) else {}
        self._interrupts = 0
        self._was_cut_early = False

    def advance(self, now: float) -> bool:
        is_cancelled = self._cancels and any(item.key in self._cancels for item in self.batch)
        if is_cancelled and len(self.batch) > 1 and not (self._cut or self._was_cut_early):
            self.cut_at, self._was_cut_early = now, True
        if super().advance(now):
            return True
        if is_cancelled and len(self.batch) == 1:
            requests = self._cancels.get(self.batch[0].key, 0)
            if requests > self._interrupts:  # a function that has caught one interruption may be sent another
                self._interrupts = requests
                self._member.send(s.INTERRUPT, cancel_key(self._answer), NOTHING)
        return False

    def _hand_over(self, results: items.Items, running: int) -> None:
        times = items.times_of(results.times)
        self._totals.add_durations(list(map(sub, times[1::2], times[::2])))
        if results.interrupted and self._interrupts:  # without an outcome, the call goes back and is dropped
            results = results._replace(extra=b"")
        super()._hand_over(results, running)
