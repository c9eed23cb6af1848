"""Wait on call queues. The waiting thread does their I/O itself, so a reply need not pass between threads."""

from __future__ import annotations

import math
import os
import select
import threading
import time
import weakref
from collections.abc import Callable, Collection
from typing import Any

from remote.calls.polling import AdaptivePoller, Events
from remote.client.threads import activity
from remote.client.threads.interrupts import can_defer, uninterrupted
from remote.client.threads.io_thread import Pollable
from remote.exceptions import ClusterError
from remote.transport.event_loop import Waker

_local = threading.local()
os.register_at_fork(after_in_child=lambda: vars(_local).clear())
_wakers: weakref.WeakValueDictionary[int, Waker] = weakref.WeakValueDictionary()
on_wake: Callable[[], None] | None = None
"""Called by a waiting thread that has been woken. An actor raises from it, to interrupt a method that waits here."""


def wake(thread: int) -> None:
    if waker := _wakers.get(thread):
        waker.wake()


def own_waker() -> Waker:
    try:
        waker: Waker = _local.waker
    except AttributeError:
        _local.waker = _wakers[threading.get_ident()] = waker = Waker()
        _local.poller = AdaptivePoller()
    return waker


def deadline_after(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def refuse_after_fork(call_queue: Pollable) -> None:
    if call_queue.io_thread.orphaned:
        raise ClusterError("this future was made before a fork, and only the parent process can get its result")


def wait_until(
    call_queues: Collection[Pollable], ready: Callable[[], object], deadline: float = math.inf, lends: bool = True
) -> bool:
    """Serve the queues until `ready()` is true, or return False at the deadline. Ctrl-C interrupts the wait.

    With `lends`, the process counts as blocked on the queues' jobs. If it lends them its CPUs, the wait ends only once
    it has CPUs again. This is `activity.blocked` written out, since a context manager would slow every call.
    """
    waker, thread, since = own_waker(), threading.get_ident(), time.monotonic()
    defers, is_ready = can_defer(), None
    try:
        for call_queue in call_queues:
            if call_queue.io_thread.orphaned:
                refuse_after_fork(call_queue)
            call_queue.waiters[thread] = waker
        uninterrupted(_send_and_poll, (call_queues, ready, waker, since if deadline > since else None), defers)
        if ready():
            is_ready = True
            return True
        if lends and deadline:
            activity.waits[thread] = call_queues, deadline, thread, None
            if watcher := activity.watcher:
                watcher.pause()
        while True:
            poll, by_fd = _watch(call_queues, waker)
            left_ms = None if deadline == math.inf else min(max(deadline - time.monotonic(), 0) * 1000, 1e9)
            _serve(poll(left_ms), by_fd, waker, defers)
            if ready():
                _local.poller.note_woken(since)
                is_ready = True
                return True
            if left_ms == 0:
                is_ready = False
                return False
    finally:
        if lends and deadline:
            activity.waits.pop(thread, None)
        for call_queue in call_queues:
            call_queue.waiters.pop(thread, None)
            if call_queue.pending or call_queue.outbox or call_queue.expects_questions:
                call_queue.touched = True
                call_queue.io_thread.attend(call_queue)
        if lends and (watcher := activity.watcher):
            # A program that polls for a result must let the job run that computes it.
            watcher.resume(blocks=is_ready is not None, gives_way=not is_ready)


def _send_and_poll(wait: tuple[Collection[Pollable], Callable[[], object], Waker, float | None]) -> None:
    """Send what is waiting, and take the replies that come at once. Deferring Ctrl-C once for both saves time."""
    call_queues, ready, waker, since = wait
    expects_reply = False
    for call_queue in call_queues:
        if call_queue.outbox:
            call_queue.flush(False)
        if call_queue.pending:
            expects_reply = True
    if expects_reply and since is not None:
        poll, by_fd = _watch(call_queues, waker)
        poll_briefly = _local.poller.poll_briefly
        while not ready() and (events := poll_briefly(poll, since)):
            _serve(events, by_fd, waker, False)


def _watch(call_queues: Collection[Pollable], waker: Waker) -> tuple[Callable[[Any], Events], dict[int, Pollable]]:
    """Return the function that polls the queues' descriptors and the waker's, and the queue of each descriptor."""
    poller, by_fd = select.poll(), {}
    poller.register(waker.fd, select.POLLIN)
    for call_queue in call_queues:
        for fd in call_queue.fds:
            poller.register(fd, select.POLLIN)
            by_fd[fd] = call_queue
    return poller.poll, by_fd


def _serve(events: Events, by_fd: dict[int, Pollable], waker: Waker, defers: bool) -> None:
    for fd, _ in events:
        if fd != waker.fd:
            by_fd[fd].service(fd, defers)
        else:
            waker.clear()
            if on_wake:
                on_wake()
