"""Stop a call that is no longer wanted, even one that is already running."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from remote.client import connect
from remote.client import handle as handles
from remote.client.futures import FutureObject
from remote.client.threads.waiting import deadline_after, wait_until

_TIMEOUT_S = 1.0
"""How long `cancel` waits for the actor, which cannot answer while C code holds its GIL."""


def cancel(future: Future[Any], force: bool = False) -> bool:
    """Drop the call if it has not started, and otherwise interrupt it or, with `force`, end its process.

    Returns whether the call is now cancelled. If it takes more than a second to stop, the answer is False, and
    the future is cancelled when the call does stop.
    """
    if not isinstance(future, Future):
        raise TypeError(f"remote.cancel takes one future, not {type(future).__name__}. To end an actor, use destroy")
    if not isinstance(future, FutureObject):
        return future.cancel()
    if future.done() and not isinstance(future, Iterator):  # a generator runs on after its future is done
        return future.cancelled()
    call_queue = future._queue
    answer = call_queue.ask_to_cancel(future, interrupt=not force)
    if answer is None:
        return future.cancelled()
    awaited = answer if force else future
    wait_until(
        (call_queue,), lambda: awaited._is_settled() or future._is_settled(), deadline_after(_TIMEOUT_S), lends=False
    )
    # If the actor has not answered, the call may only be waiting behind another, which must not pay for it.
    if force and (answer._is_settled() or future.running()):
        client = connect.current_core()
        drivers = [driver for driver in client.drivers() if driver.call_queue is call_queue]
        if drivers and call_queue.mark_cancelled(future):
            handles.end_actor(client, drivers[0], "was ended to cancel a call by force")
    return future.cancelled()
