"""What `concurrent.futures.wait` and `as_completed` need of a future: a lock, a state and a list of waiters."""

from __future__ import annotations

import threading
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from typing import Literal

from remote.client.noted_waits import WaiterList
from remote.client.threads import activity

Notification = Literal["add_result", "add_exception", "add_cancelled"]
"""The method of a standard waiter that tells it how a future ended."""


class StandardWaiters:
    """The standard functions rely on `state` staying the same while they hold the lock.

    A future is settled under its call queue's lock, where nothing may block. So if this lock is held at that moment,
    its holder changes the state when it lets go.
    """

    __slots__ = ("_ending", "_lock", "state", "waiters")

    def __init__(self, awaited: activity.Awaited) -> None:
        self._lock = threading.RLock()
        self.state: str = PENDING
        self.waiters = WaiterList(awaited)
        self._ending: tuple[object, Notification] | None = None

    def acquire(self) -> None:
        self._lock.acquire()

    def release(self, *_: object) -> None:
        self._lock.release()
        self._notify()

    __enter__, __exit__ = acquire, release

    def finish(self, future: object, notification: Notification) -> None:
        self._ending, self.waiters.awaited = (future, notification), None
        self._notify()

    def _notify(self) -> None:
        if self._ending is None or not self._lock.acquire(blocking=False):
            return
        try:
            ending, self._ending = self._ending, None
            if ending:
                future, notification = ending
                self.state = CANCELLED_AND_NOTIFIED if notification == "add_cancelled" else FINISHED
                for waiter in self.waiters:
                    getattr(waiter, notification)(future)
        finally:
            self._lock.release()
