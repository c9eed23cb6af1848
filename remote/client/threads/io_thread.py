"""The client's background threads. The main one talks to the cluster, and tends links that no caller is tending."""

from __future__ import annotations

import threading
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol

from remote.calls.buffer_pool import BufferPool
from remote.client.output import notice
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


class TaskThread:
    """A thread for work that may block, in order. It starts at once, since none can be started at exit."""

    def __init__(self, name: str) -> None:
        self._queue: SimpleQueue[tuple[Callable[..., object], tuple[Any, ...]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()
        self._closed = False

    def add(self, action: Callable[..., object], *args: Any) -> None:
        if self._closed:
            _attempt(action, args)
        else:
            self._queue.put((action, args))

    def _run(self) -> None:
        while task := self._queue.get():
            _attempt(*task)
            del task

    def close(self, timeout_s: float) -> None:
        self._closed = True
        self._queue.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(timeout_s)


def _attempt(action: Callable[..., object], args: tuple[Any, ...]) -> None:
    try:
        action(*args)
    except BaseException:
        notice(f"a callback raised:\n{traceback.format_exc()}")


class IoThread:
    """A caller that waits does its link's work itself, and a second thread on the same socket would only be in its way.

    So a link in use is merely looked at on a timer. It is adopted, meaning watched from here, once its callers have
    left it alone for a whole tick, and is let go when one comes back.
    """

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        sockets.raise_descriptor_limit()
        self.loop = EventLoop(on_error)
        self.context = sockets.new_context(50_000)
        self.buffer_pool = BufferPool(self.loop)
        self.callbacks = TaskThread("xparl-callbacks")
        self.orphaned = False
        """True in a forked child, where none of this works."""
        self._active: set[Pollable] = set()
        self._adopted: dict[Pollable, tuple[int, ...]] = {}
        self._ticking = False
        self._quiet = 0
        self._thread = threading.Thread(target=self.loop.run, name="xparl-io", daemon=True)
        self._thread.start()

    def attend(self, call_queue: Pollable) -> None:
        """See to it that the link's calls get sent and its replies taken. From any thread."""
        if not call_queue.fds:  # it is attended to when it opens
            return
        self._active.add(call_queue)
        if not self._ticking:
            self._ticking = True
            self.loop.post(self.loop.later, _TICK_S, self._tick)

    def adopt_now(self, call_queue: Pollable) -> None:
        """For a caller that wants to be called back rather than to wait. From any thread."""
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
                continue  # the last of them to leave will call `attend`
            if call_queue.touched:
                call_queue.touched = False
                self._active.add(call_queue)
                call_queue.service()
            else:
                self._adopt(call_queue)
        if self._quiet > _QUIET_TICKS:
            self._ticking = False
            if not self._active:  # one may have been added just before the line above
                return
            self._ticking = True
        self.loop.later(_TICK_S, self._tick)

    def _adopt(self, call_queue: Pollable) -> None:
        call_queue.service()
        if self._adopted.get(call_queue, ()) != (fds := call_queue.fds):
            self.release(call_queue)
            if fds:
                self._adopted[call_queue] = fds
            for fd in fds:
                self.loop.watch(fd, partial(self._on_readable, call_queue, fd))

    def _on_readable(self, call_queue: Pollable, fd: int) -> None:
        if call_queue.waiters:
            self.release(call_queue)
            self.attend(call_queue)  # in case they have just left
            return
        call_queue.service(fd)
        if self._adopted.get(call_queue) != call_queue.fds:
            self._adopt(call_queue)

    def close(self) -> None:
        """All sockets must have been closed."""
        self.loop.stop()
        self._thread.join()
        self.context.destroy()
        self.loop.close()
        self.callbacks.close(timeout_s=2)
