"""A small event loop: descriptors, timers, and calls posted from other threads."""

from __future__ import annotations

import heapq
import itertools
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any


class Waker:
    """A descriptor that any thread, signal handler or finalizer can make readable."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self.fd = self._reader.fileno()

    def wake(self, *_: object) -> None:
        try:
            self._writer.send(b"!")
        except OSError:  # The socket is closed, or already full of wake-ups.
            pass

    def clear(self) -> None:
        try:
            self._reader.recv(4096)
        except BlockingIOError:
            pass

    def close(self) -> None:
        self._writer.close()
        self._reader.close()

    __del__ = close


class Timer:
    __slots__ = ("action",)

    def __init__(self, action: Callable[[], object]) -> None:
        self.action: Callable[[], object] | None = action

    def cancel(self) -> None:
        self.action = None


class EventLoop:
    """Runs callbacks on one thread. Only `post` and `stop` may be called from another thread.

    An exception from a callback goes to `on_error`, or out of `run` if there is no `on_error`.
    """

    def __init__(self, on_error: Callable[[Exception], None] | None = None) -> None:
        self._on_error = on_error
        self._selector = selectors.DefaultSelector()
        self._timers: list[tuple[float, int, Timer]] = []
        self._sweep_at = 1024
        self._order = itertools.count()
        self._ready: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._waker = Waker()
        self._stopped = False
        self.watch(self._waker.fd, self._waker.clear)

    def watch(self, fd: int, on_ready: Callable[[], object], read: bool = True, write: bool = False) -> None:
        self._selector.register(fd, read * selectors.EVENT_READ | write * selectors.EVENT_WRITE, on_ready)

    def unwatch(self, fd: int) -> None:
        self._selector.unregister(fd)

    def soon(self, action: Callable[..., object], *args: Any) -> None:
        self._ready.append((action, args))

    def post(self, action: Callable[..., object], *args: Any) -> None:
        """Like `soon`, but for any thread. This takes no lock, so it is safe in `__del__`."""
        self._ready.append((action, args))
        self._waker.wake()

    def later(self, delay_s: float, action: Callable[[], object]) -> Timer:
        if len(self._timers) > self._sweep_at:  # Cancelled timers would otherwise pile up until they are due.
            self._timers[:] = sorted(entry for entry in self._timers if entry[2].action)
            self._sweep_at = 2 * len(self._timers) + 1024
        timer = Timer(action)
        heapq.heappush(self._timers, (time.monotonic() + delay_s, next(self._order), timer))
        return timer

    def every(self, period_s: float, action: Callable[[], object]) -> None:
        def repeat() -> None:
            self.later(period_s, repeat)
            action()

        self.later(period_s, repeat)

    def stop(self) -> None:
        self._stopped = True
        self._waker.wake()

    def run(self) -> None:
        while not self._stopped:
            self.step()

    def step(self, limit_s: float = 3600.0) -> None:
        """Wait up to `limit_s` for work, and do it. Input comes before timers, which may be timeouts for that input."""
        timers = self._timers
        if self._ready:
            limit_s = 0
        elif timers:
            limit_s = min(limit_s, timers[0][0] - time.monotonic())
        events = self._selector.select(max(limit_s, 0))
        now = time.monotonic()
        watched = self._selector.get_map()
        for key, _ in events:
            if watched.get(key.fd) is key:  # An earlier callback may have closed the descriptor.
                self._call(key.data, ())
        for _ in range(len(self._ready)):
            self._call(*self._ready.popleft())
        while timers and timers[0][0] <= now:
            if action := heapq.heappop(timers)[2].action:
                self._call(action, ())

    def _call(self, action: Callable[..., object], args: tuple[Any, ...]) -> None:
        try:
            action(*args)
        except Exception as error:
            if self._on_error is None:
                raise
            self._on_error(error)

    def close(self) -> None:
        self._selector.close()
        self._waker.close()
        self._ready.clear()
        self._timers.clear()
