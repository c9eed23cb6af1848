"""Calls of generator functions. Each keeps its process until its stream is used up, closed or dropped."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NoReturn, TypeVar

from remote.calls import stream as s
from remote.client.futures import ErrorFactory, FutureObject, cancel_key, error_of, is_settled, reply_of
from remote.client.io.iterators import RemoteIterator
from remote.client.payloads import NOTHING, with_view
from remote.client.threads.waiting import wait_until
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
        self.read_at = self._sent_at = time.monotonic()
        self._interrupts = 0
        self._stopping: list[FutureObject[Any]] = []
        """The calls that are left once the stream has been cancelled."""
        self.has_failed = self.is_over = False

    @property
    def is_cancelled(self) -> bool:
        return bool(self._stopping) and self.is_over

    @property
    def is_cancelled_by_force(self) -> bool:
        return (self._call[0].key if self._call else self) in self.work.open.to_kill

    def cancel(self, iterator: RemoteIterator, force: bool, deadline: float) -> None:
        """Stop the open stream, and wait for that. Any thread may call this."""
        claim = self._claim()  # holding the claim keeps the stream from being taken as over meanwhile
        self._stopping = self._stopping or [self._member.watch(call) for call in iterator.cancel() or ()]
        if self._stopping:
            if force and not self.is_over:
                self.work.open.to_kill.add(self)
            del claim
            self._wake()
            wait_until((self.work.open,), lambda: self.is_over, deadline, lends=False)

    @property
    def error(self) -> ErrorFactory | None:
        """The error with which the actor was lost, if it was."""
        error = error_of(self._call[1]) if self._call else None
        return error if is_death(error) else None

    def advance(self, now: float) -> bool:
        """Pass on what has been heard, and say whether the actor is free again."""
        if self._call:
            item, answer = self._call
            requests = self.work.open.cancels.get(item.key, 0)
            if requests > self._interrupts:
                self._interrupts = requests
                self._member.send(s.INTERRUPT, cancel_key(answer), NOTHING)
            if not is_settled(answer) or self.error:
                return False
            self._call = None
            if not self._hand_over(item, answer):
                return True
        if self._member.call_queue.pending:  # the generator is computing an item, or running its `finally` blocks
            self.read_at = now
        if self._claim() or not all(map(is_settled, self._stopping)):
            return False
        self._end()
        return True

    def _hand_over(self, item: WorkItem, answer: FutureObject[Any]) -> bool:
        """Settle the call's future, and say whether its result is a stream."""
        if error := error_of(answer):
            self.work.finish([item], [error])
        elif answer.cancelled():
            self.work.give_back([item])
        elif reply := reply_of(answer):  # a decorator has made the generator function return something else
            self.work.finish([item], [(reply.body, reply.buffers)])
        elif item.key in self.work.open.cancels:
            answer.get().close()
            self.work.give_back([item])
        else:
            iterator: RemoteIterator = answer.get()
            iterator.handle = claim = _Claim()
            self._claim = weakref.ref(claim, self._wake)
            self.work.out -= 1
            self.work.open.settle_with_stream(item.key, FunctionStream(iterator, self))
            self.work.open.wake_waiters()
            return True
        return False

    def _end(self) -> None:
        calls, totals = self.work.open, self.work.open.totals
        if self._stopping:
            totals.cancelled += 1
        elif self.has_failed:
            totals.failed += 1
        else:
            totals.done += 1
        totals.add_durations([time.monotonic() - self._sent_at])
        self.is_over = True
        calls.to_kill.discard(self)
        calls.wake_waiters()

    def lose(self, error: ErrorFactory, for_good: bool) -> None:
        """A stream that its caller has been given reports the loss itself."""
        if not self._call:
            self.has_failed = True
            self._end()
        elif self._call[0].key in self.work.open.cancels:
            self.work.give_back([self._call[0]])
        else:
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
        self._sent.read_at, claim = time.monotonic(), self._iterator.handle
        try:
            return next(self._iterator)
        except Exception as error:
            self._sent.has_failed |= type(error) is not StopIteration
            raise
        finally:
            del claim  # it was held so that the stream is not counted as done before its error has been noted

    async def __anext__(self) -> Any:
        self._sent.read_at, claim = time.monotonic(), self._iterator.handle
        try:
            return await anext(self._iterator)
        except Exception as error:
            self._sent.has_failed |= type(error) is not StopAsyncIteration
            raise
        finally:
            del claim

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

    @property
    def _stream(self) -> FunctionStream | None:
        outcome = self._outcome
        return outcome[0] if type(outcome) is tuple and type(outcome[0]) is FunctionStream else None

    def _stop_stream(self, force: bool, deadline: float) -> None:
        if stream := self._stream:
            stream._sent.cancel(stream._iterator, force, deadline)

    def cancelled(self) -> bool:
        """Whether the call was dropped, or `remote.cancel` has stopped its stream."""
        stream = self._stream
        return stream._sent.is_cancelled if stream else super().cancelled()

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
