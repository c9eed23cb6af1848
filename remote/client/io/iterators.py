"""Iterators that live in an actor. The caller asks for items, a few ahead, so the actor cannot outrun it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import CancelledError
from typing import Any, NoReturn

from remote.calls import stream as s
from remote.client.futures import END, FutureObject, abandon
from remote.client.io.call_queue import CallQueue
from remote.client.payloads import NOTHING
from remote.client.threads.waiting import wait_until

AHEAD = 8
"""The most items that a generator is asked for before they are wanted."""


class RemoteIterator:
    """Use it with `for` or `async for`, from one thread. Dropping it closes the generator in the actor."""

    def __init__(self, call_queue: CallQueue, seq: int) -> None:
        self._call_queue, self._name = call_queue, str(seq)
        self._steps: deque[FutureObject[Any]] = deque()
        self._closed = self._cancelled = False
        self._lock = threading.Lock()
        """Keeps steps from being asked for while another thread cancels them."""
        self.ahead = AHEAD if call_queue.concurrency == 1 else 1  # a generator cannot take two steps at once
        self.handle: object = None
        """The actor's handle, which keeps the actor alive."""

    def __iter__(self) -> RemoteIterator:
        return self

    def __aiter__(self) -> RemoteIterator:
        return self

    def __next__(self) -> Any:
        if self._ask():
            self._call_queue.refuse_deadlock()
            wait_until((self._call_queue,), self._steps[0]._is_settled)
            if (item := self._take()) is not END:
                return item
        raise StopIteration

    async def __anext__(self) -> Any:
        if self._ask():
            try:
                await self._steps[0]
            except Exception:  # `_take` raises it again
                pass
            if (item := self._take()) is not END:
                return item
        raise StopAsyncIteration

    def _ask(self) -> bool:
        if not self._closed and len(self._steps) <= self.ahead // 2:
            with self._lock:
                while len(self._steps) < self.ahead and not self._closed:
                    self._steps.append(self._call_queue.submit(s.NEXT, self._name, NOTHING))
        is_open = not self._closed  # read first, so that a cancel is never taken for the stream's end
        if self._cancelled:
            raise CancelledError("the stream was cancelled")
        return is_open

    def _take(self) -> Any:
        item = END
        try:
            if self._cancelled:
                raise CancelledError("the stream was cancelled")
            item = self._steps.popleft()._read()
        finally:
            if item is END:
                self.close()
        return item

    def close(self) -> None:
        """Stop early. The generator's `finally` blocks run in the actor."""
        if not self._closed:
            self._closed = True
            _close(self._call_queue, self._name, self._steps, self.handle)
            self.handle = None

    async def aclose(self) -> None:
        self.close()

    def cancel(self) -> list[FutureObject[Any]] | None:
        """Interrupt the generator and close it, from any thread. The reader then gets `CancelledError`.

        Returns the calls that are settled once the generator has stopped, or None if the stream had already ended.
        """
        with self._lock:
            if self._closed:
                return None
            self._cancelled = True
            self._closed = True
            steps = list(self._steps)
        for step in reversed(steps):  # the waiting steps go first, or they would start when the running one stops
            abandon(step)
            self._call_queue.ask_to_cancel(step, interrupt=True)
        steps.append(self._call_queue.submit(s.CLOSE, self._name, NOTHING))
        abandon(steps[-1])
        self.handle = None
        return steps

    def __del__(self) -> None:
        if not self._closed and not self._call_queue.io_thread.orphaned:
            self._call_queue.io_thread.callbacks.add(_close, self._call_queue, self._name, self._steps, self.handle)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stream from an actor cannot be sent on: pass the actor's handle, or list(stream)")


def _close(call_queue: CallQueue, name: str, steps: deque[FutureObject[Any]], handle: object) -> None:
    """`handle` is passed only to keep the actor alive until then."""
    while steps:
        abandon(steps.pop())
    call_queue.release(name)


class StreamFuture(FutureObject[Any]):
    """The future of a generator method. It can be iterated directly, as can its result."""

    __slots__ = ("handle",)
    handle: object

    def _read(self) -> Any:
        result = super()._read()
        if type(result) is RemoteIterator and self.handle is not None:
            result.handle, self.handle = self.handle, None
        return result

    def __iter__(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self.get())
        return iterator

    def __next__(self) -> Any:
        return next(self.get())

    async def __aiter__(self) -> AsyncIterator[Any]:
        async for item in await self:
            yield item

    async def __anext__(self) -> Any:
        return await anext(await self)

    def close(self) -> None:
        self.get().close()

    async def aclose(self) -> None:
        (await self).close()
