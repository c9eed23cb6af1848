"""A copy of a batch's results in shared memory, from which the caller learns how far a lost actor had got.

The actor writes each result before it starts the next item, and starts none once the caller has closed the journal. So
the item after the last result may have run, and all later ones have not and never will.
"""

from __future__ import annotations

import mmap
from itertools import pairwise

from remote.calls.items import BATCH_BYTES, MOST_ITEMS

_CLOSED, _COUNT, _ENDS = range(3)
"""A journal starts with these numbers. From `_ENDS` on they say where each result starts, and where the last ends."""
_HEAD_BYTES = 4 * (_ENDS + 1 + MOST_ITEMS)
JOURNAL_BYTES = _HEAD_BYTES + BATCH_BYTES


class BatchJournal:
    """Each side makes one on the same `JOURNAL_BYTES` of fresh memory."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._head = memoryview(memory)[:_HEAD_BYTES].cast("I")
        self._results = memoryview(memory)[_HEAD_BYTES:]

    def append(self, result: bytes) -> bool:
        """Write a pickled result, and say whether the next item may start. It may not if the result does not fit."""
        head = self._head
        count = head[_COUNT]
        start = head[_ENDS + count]
        end = start + len(result)
        if end > BATCH_BYTES:
            return False
        self._results[start:end] = result
        head[_ENDS + count + 1] = end
        head[_COUNT] = count + 1
        return not head[_CLOSED]

    def close(self) -> list[bytes]:
        """Let no further item start, and return the results so far."""
        self._head[_CLOSED] = 1
        ends = self._head[_ENDS : _ENDS + self._head[_COUNT] + 1]
        return [bytes(self._results[start:end]) for start, end in pairwise(ends)]
