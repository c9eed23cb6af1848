"""Make the standard library's waits for a future count as being blocked on that future's jobs, as xparl's own do."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures._base import PENDING
from functools import partial
from typing import Any

from remote.client.threads import activity
from remote.client.threads.waiting import deadline_after


class _NotedEvent(threading.Event):
    def __init__(self) -> None:
        super().__init__()
        self.awaited: set[activity.Awaited] = set()

    def wait(self, timeout: float | None = None) -> bool:
        with activity.blocked(self.awaited, deadline_after(timeout)):
            return super().wait(timeout)


class WaiterList(list[Any]):
    """A future's `_waiters`. It gives each waiter an event whose wait counts as being blocked on the future's jobs."""

    __slots__ = ("awaited",)

    def __init__(self, awaited: activity.Awaited) -> None:
        self.awaited: activity.Awaited | None = awaited
        """It is None once the future is known to be done."""

    def append(self, waiter: Any) -> None:
        # The standard functions hold the locks of all their futures here, so nobody uses the event yet.
        if type(waiter.event) is threading.Event and not waiter.event.is_set():
            waiter.event = _NotedEvent()
        if self.awaited and isinstance(waiter.event, _NotedEvent):
            waiter.event.awaited.add(self.awaited)
        super().append(waiter)


class _NotedCondition(threading.Condition):
    awaited: activity.Awaited

    def wait(self, timeout: float | None = None) -> bool:
        with activity.blocked((self.awaited,), deadline_after(timeout)):
            return super().wait(timeout)


class _CallbackList(list[Any]):
    __slots__ = ("_awaited",)

    def __init__(self, awaited: activity.Awaited) -> None:
        self._awaited = awaited

    def append(self, callback: Callable[..., object]) -> None:
        activity.listened[self._awaited] = None
        super().append(partial(activity.run_callback, callback))


def noted_future(awaited: activity.Awaited) -> Future[Any]:
    """Return a future whose type is exactly the standard one, with parts that note who waits for it."""
    future: Future[Any] = Future()
    parts = vars(future)
    parts["_condition"].__class__, parts["_condition"].awaited = _NotedCondition, awaited
    parts["_waiters"], parts["_done_callbacks"] = WaiterList(awaited), _CallbackList(awaited)
    parts["done"] = partial(_poll, weakref.ref(future))  # A cycle would keep the result until the next collection.
    return future


def mark_pending(future: Future[Any]) -> None:
    """Undo `set_running_or_notify_cancel`, for which the standard future has no method."""
    with future._condition:
        future._state = PENDING


def _poll(reference: Callable[[], Future[Any] | None]) -> bool:
    future = reference()
    if future is None:  # Its executor keeps a future until it is done.
        return True
    if not Future.done(future):
        activity.give_way()
    return Future.done(future)
