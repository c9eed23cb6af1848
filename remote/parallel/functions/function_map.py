"""One `map` of a remote function, whose items count as calls of that function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from remote.client.futures import ErrorFactory
from remote.parallel.functions.totals import Totals
from remote.parallel.pools.ordered_map import OrderedMap
from remote.parallel.pools.work_queue import Outcome, WorkItem


class FunctionMap(OrderedMap):
    """`length` is 0 if the input does not tell it. The other arguments are those of `OrderedMap`."""

    def __init__(self, totals: Totals, length: int, *args: Any) -> None:
        super().__init__(*args)
        self._totals, self._length, self.function_name = totals, length, self.method

    @property
    def unfinished(self) -> int:
        """How many items wait or run, including those that are still to be read from the input."""
        unread = 0 if self._exhausted or self._stopped else max(self._length - self._pulled, 0)
        return unread + len(self.queue) + self.out

    def deliver(self, batch: list[WorkItem], outcomes: Sequence[Outcome]) -> None:
        failed = list(map(type, outcomes)).count(ErrorFactory)
        self._totals.failed += failed
        self._totals.done += len(outcomes) - failed
        super().deliver(batch, outcomes)
