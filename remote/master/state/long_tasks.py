"""Work that grows with the cluster. It is done in short steps, between which the master serves its other peers."""

from collections import deque
from collections.abc import Iterator

from remote.transport.listener import Peer

STEP = 400
"""About this many workers or jobs are dealt with in one step, which takes a few milliseconds."""

Steps = Iterator[None]
"""A task, which yields between its steps. Anything may have changed when it is resumed."""


class LongTasks:
    def __init__(self) -> None:
        self._waiting: deque[tuple[Steps, Peer | None]] = deque()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def start(self, steps: Steps, peer: Peer | None = None) -> None:
        """Take the first step at once, which in a small cluster is the only one. `peer` waits for the result."""
        for _ in steps:
            self._waiting.append((steps, peer))
            break

    def advance(self) -> None:
        """Take one step. The tasks take turns, so a short one does not wait for a long one to end."""
        if self._waiting:
            self.start(*self._waiting.popleft())

    def abandon(self, peer: Peer) -> None:
        if self._waiting:
            self._waiting = deque(task for task in self._waiting if task[1] != peer)
