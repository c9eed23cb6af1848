"""Waiting on links. The waiting thread does their sockets' work itself, so a reply needs no hand-over."""

from __future__ import annotations

import math
import os
import select
import threading
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from remote.client.io.interrupts import can_defer
from remote.exceptions import ClusterError
from remote.transport.event_loop import Waker

if TYPE_CHECKING:
    from remote.client.io.call_queue import CallQueue

_local = threading.local()
os.register_at_fork(after_in_child=lambda: vars(_local).clear())


def own_waker() -> Waker:
    try:
        waker: Waker = _local.waker
    except AttributeError:
        _local.waker = waker = Waker()
    return waker


def deadline_after(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def wait_until(links: Collection[CallQueue], ready: Callable[[], object], deadline: float = math.inf) -> bool:
    """Tend the links until `ready()` is true, or return False at the deadline. Ctrl-C interrupts it."""
    waker, thread = own_waker(), threading.get_ident()
    defers = can_defer()
    try:
        for link in links:
            if link.pump.orphaned:
                raise ClusterError("this future was made before a fork, and only the parent process can get its result")
            link.waiters[thread] = waker
            if link.outbox:
                link.flush(defers)
        while not ready():
            poller = select.poll()
            poller.register(waker.fd, select.POLLIN)
            by_fd = {}
            for link in links:
                for fd in link.fds:
                    poller.register(fd, select.POLLIN)
                    by_fd[fd] = link
            left_ms = None if deadline == math.inf else min(max(deadline - time.monotonic(), 0) * 1000, 1e9)
            for fd, _ in poller.poll(left_ms):
                if fd == waker.fd:
                    waker.clear()
                else:
                    by_fd[fd].service(fd, defers)
            if left_ms == 0:
                return bool(ready())
        return True
    finally:
        for link in links:
            link.waiters.pop(thread, None)
            if link.pending or link.outbox or link.expects_questions:
                link.touched = True
                link.pump.attend(link)
