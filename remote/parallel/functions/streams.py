"""Calls of generator functions. Each keeps its process until its stream is used up, closed or dropped."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NoReturn, TypeVar

from remote.calls import stream as s
from remote.client.futures import ErrorFactory, FutureObject, error_of, is_settled, reply_of
from remote.client.io.iterators import RemoteIterator
from remote.client.payloads import with_view
from remote.parallel.functions.calls import FunctionCalls
from remote.parallel.functions.future import FunctionFuture
from remote.parallel.pools.pool_actor import PoolActor, is_death
from remote.parallel.pools.work_queue import WorkItem

Y = TypeVar("Y")


class _Claim:
    """An iterator refers to this for as long as its generator is open."""


class SentStream:
    """Takes a batch's place in its actor, so that the actor is given no other work meanwhile."""

    cut_at = math.inf

    def __init__(self, work: FunctionCalls, item: WorkItem, member: PoolActor, wake: Callable[..., object]) -> None:
        self.work, self._member, self._wake = work, member, wake
        answer = member.send(s.CALL, work.method, with_view(item.payload, item.view))
        self._call: tuple[WorkItem, FutureObject[Any]] | None = item, answer
        """The call and its answer, until the caller has been given the stream."""
        self._claim: Callable[[], _Claim | None] = lambda: None
        self.read_at = time.monotonic()

    @property
    def error(self) -> ErrorFactory | None:
        """The error with which the actor was lost, if it was."""
        error = error_of(self._call[1]) if self._call else None
        return error if is_death(error) else None

    def advance(self, now: float) -> bool:
        """Pass on what has been heard, and say whether the actor is free again."""
        if self._call:
            item, answer = self._call
            if not is_settled(answer) or self.error:
                return False
            self._call = None
            self._hand_over(item, answer)
        if self._member.call_queue.pending:  # the generator is computing an item, or running its `finally` blocks
            self.read_at = now
        return self._claim() is None

    def _hand_over(self, item: WorkItem, answer: FutureObject[Any]) -> None:
        if error := error_of(answer):
            self.work.finish([item], [error])
        elif reply := reply_of(answer):  # a decorator has made the generator function return something else
            self.work.finish([item], [(reply.body, reply.buffers)])
        else:
            iterator: RemoteIterator = answer.get()
            iterator.handle = claim = _Claim()
            self._claim = weakref.ref(claim, self._wake)
            self.work.out -= 1
            self.work.open.settle_with_value(item.key, FunctionStream(iterator, self))
            self.work.open.wake_waiters()

    def lose(self, error: ErrorFactory, for_good: bool) -> None:
        """A stream that its caller has been given reports the loss itself."""
        if self._call:
            self.work.finish([self._call[0]], [error])


class FunctionStream:
    """Use it with `for` or `async for`, from one thread."""

    def __init__(self, iterator: RemoteIterator, sent: SentStream) -> None:
        self._iterator, self._sent = iterator, sent

    def __iter__(self) -> FunctionStream:
        return self

    def __aiter__(self) -> FunctionStream:
        return self

    def __next__(self) -> Any:
        self._sent.read_at = time.monotonic()
        return next(self._iterator)

    async def __anext__(self) -> Any:
        self._sent.read_at = time.monotonic()
        return await anext(self._iterator)

    def close(self) -> None:
        """Stop early. The generator's `finally` blocks run in its process."""
        self._iterator.close()

    async def aclose(self) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a function's stream cannot be sent on: pass list(stream)")


class GeneratorFuture(FunctionFuture[Iterator[Y]]):
    """The future of a generator function. It can be iterated directly, as can its result."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Y]:
        return iter(self.result())

    def __next__(self) -> Y:
        return next(self.result())

    def __aiter__(self) -> AsyncIterator[Y]:
        return self

    async def __anext__(self) -> Y:
        stream: Any = await self
        item: Y = await anext(stream)
        return item

    def close(self) -> None:
        """Stop early, or drop the call if it has not started."""
        if not self.cancel():
            stream: Any = self.result()
            stream.close()

    async def aclose(self) -> None:
        if not self.cancel():
            stream: Any = await self
            stream.close()
