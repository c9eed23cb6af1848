"""The client's I/O thread. It talks to the cluster, and serves the call queues on which no caller waits."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from remote.calls.buffer_pool import BufferPool
from remote.client.threads.task_thread import TaskThread
from remote.transport import sockets
from remote.transport.event_loop import EventLoop, Waker

_TICK_S = 0.002
_QUIET_TICKS = 2


class Pollable(Protocol):
    """What the threads need of a `CallQueue`, where these members are explained."""

    io_thread: IoThread
    fds: tuple[int, ...]
    waiters: dict[int, Waker]
    outbox: deque[Any]
    pending: dict[int, Any]
    touched: bool
    expects_questions: bool

    def service(self, ready_fd: int = -1, defers: bool | None = None) -> None: ...
    def flush(self, defers: bool | None = None) -> None: ...
    def awaited_jobs(self) -> list[str]: ...


class IoThread:
    """A waiting caller does its queue's I/O itself, and a second thread on the same socket would only slow it down.

    So a queue in use is merely checked on a timer. Once its callers have left it alone for a whole tick, this thread
    *adopts* it, which means that it watches its sockets. It releases the queue when a caller comes back.
    """

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        sockets.raise_descriptor_limit()
        self.loop = EventLoop(on_error)
        self.context = sockets.new_context(50_000)
        self.buffer_pool = BufferPool(self.loop)
        self.callbacks = TaskThread("xparl-callbacks")
        self.orphaned = False
        """True in a forked child, which has none of these threads and must not touch the sockets."""
        self._active: set[Pollable] = set()
        self._adopted: dict[Pollable, tuple[int, ...]] = {}
        self._ticking = False
        self._quiet = 0
        self._thread = threading.Thread(target=self.loop.run, name="xparl-io", daemon=True)
        self._thread.start()

    def attend(self, call_queue: Pollable) -> None:
        """Make sure that the queue's calls get sent and its replies read. Any thread may call this."""
        if not call_queue.fds:  # the queue calls this again when its connection opens
            return
        self._active.add(call_queue)
        if not self._ticking:
            self._ticking = True
            self.loop.post(self.loop.later, _TICK_S, self._tick)

    def adopt_now(self, call_queue: Pollable) -> None:
        """Watch the queue at once, for a caller that wants a callback and will not wait. Any thread may call this."""
        if call_queue.outbox:
            call_queue.flush()
        if call_queue not in self._adopted:
            self.loop.post(self._adopt, call_queue)

    def release(self, call_queue: Pollable) -> None:
        for fd in self._adopted.pop(call_queue, ()):
            self.loop.unwatch(fd)

    def _tick(self) -> None:
        self._quiet = 0 if self._active else self._quiet + 1
        for call_queue in list(self._active):
            self._active.discard(call_queue)
            if call_queue.waiters:
                continue  # the last waiter to leave will call `attend`
            if call_queue.touched:
                call_queue.touched = False
                self._active.add(call_queue)
                # The caller will come back for a lone reply, and reading it here would only take the GIL from it.
                if call_queue.outbox or len(call_queue.pending) > 1 or call_queue.expects_questions:
                    call_queue.service()
            else:
                self._adopt(call_queue)
        if self._quiet > _QUIET_TICKS:
            self._ticking = False
            if not self._active:  # another thread may have added a queue just before the line above
                return
            self._ticking = True
        self.loop.later(_TICK_S, self._tick)

    def _adopt(self, call_queue: Pollable) -> None:
        call_queue.service()
        fds = call_queue.fds
        if self._adopted.get(call_queue, ()) != fds:
            self.release(call_queue)
            if fds:
                self._adopted[call_queue] = fds
            for fd in fds:
                self.loop.watch(fd, partial(self._on_readable, call_queue, fd))

    def _on_readable(self, call_queue: Pollable, fd: int) -> None:
        if call_queue.waiters:
            self.release(call_queue)
            self.attend(call_queue)  # in case the waiters have just left
            return
        call_queue.service(fd)
        if self._adopted.get(call_queue) != call_queue.fds:
            self._adopt(call_queue)

    def close(self) -> None:
        """Stop the thread. All sockets must have been closed first."""
        self.loop.stop()
        self._thread.join()
        self.context.destroy()
        self.loop.close()
        self.callbacks.close(timeout_s=2)
