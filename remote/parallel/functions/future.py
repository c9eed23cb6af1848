"""The futures of a function's calls. They are those of actors, but the dispatcher's thread settles them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from remote.calls import stream as s
from remote.calls.stream import CallRecord
from remote.client.futures import ErrorFactory, FutureObject, UnreadError, is_settled, listen
from remote.client.threads.io_thread import IoThread
from remote.client.threads.waiting import deadline_after, refuse_after_fork, wait_until
from remote.parallel.functions.totals import Totals
from remote.parallel.pools.work_queue import Outcome
from remote.shipping.state.pickling import NO_NEEDS, Needs
from remote.transport.event_loop import Waker

T = TypeVar("T")
_CANCEL_S = 1.0
"""How long `remote.cancel` waits for the call to stop."""


class FunctionFuture(FutureObject[T]):
    __slots__ = ()
    _keeps_reply = True

    def __init__(self, source: Any) -> None:
        super().__init__(source, 0)

    def cancel(self) -> bool:
        """Drop the call if it has not been sent to a process, and say whether it was dropped."""
        source: Any = self._queue
        source.drop(self)
        return self.cancelled()

    def _finish(self, outcome: CallRecord | UnreadError | tuple[T]) -> None:
        source: Any = self._queue
        if type(outcome) is UnreadError:
            source.totals.failed += 1
        elif type(outcome) is CallRecord and outcome.kind == s.CANCELLED:
            source.totals.cancelled += 1
        else:
            source.totals.done += 1
        self._settle(outcome)

    def _when_settled(self, callback: Callable[[FutureObject[T]], object]) -> None:
        listen(self, callback)  # No lock is held when this future is settled, and no socket need be read for it.
        if not is_settled(self):
            refuse_after_fork(self._queue)

    def _stop_stream(self, force: bool, deadline: float) -> None:
        """Stop what runs on after the future is settled, which only a generator does."""


class OpenCalls:
    """The calls of one function that have no outcome. It stands for an actor's `CallQueue`, and has no socket."""

    fds: tuple[int, ...] = ()
    touched = expects_questions = False

    def __init__(self, title: str, io_thread: IoThread, wake: Callable[[], object], totals: Totals) -> None:
        self.title, self.io_thread, self._wake_dispatcher, self.totals = title, io_thread, wake, totals
        self.waiters: dict[int, Waker] = {}
        self.outbox: deque[Any] = deque()
        self.dispatchers_jobs: Callable[[], list[str]] = list
        self.pending: dict[int, Any] = {}
        self.unsent: set[FunctionFuture[Any]] = set()
        """Whichever thread takes a future out of here decides whether its call is sent or dropped."""
        self.sent: set[FunctionFuture[Any]] = set()
        self.possible_needs = NO_NEEDS
        """What the results of the calls so far may need."""
        self.cancels: dict[FunctionFuture[Any], int] = {}
        """How often `remote.cancel` has been given each sent call. Such a call is never sent again."""
        self.to_kill: set[object] = set()
        """The futures and open streams that are cancelled by force. A process is killed once it has nothing else."""

    # For the dispatcher's thread. A future enters one set before it leaves the other, so that it is always counted.

    def start(self, future: FunctionFuture[Any]) -> bool:
        """Note that the call is being sent. Returns False if it was dropped."""
        self.sent.add(future)
        if self._claim(future):
            return True
        self.sent.remove(future)
        return False

    def take_back(self, future: FunctionFuture[Any]) -> None:
        """Note that the call waits for a process again."""
        if future in self.sent:
            self.unsent.add(future)
            self.sent.remove(future)
            if future in self.cancels:
                self.drop(future)

    def settle(self, future: FunctionFuture[Any], outcome: Outcome) -> None:
        """The result is unpickled by its first reader, since the dispatcher must run none of the user's code."""
        if future in self.sent:
            if isinstance(outcome, ErrorFactory):
                future._finish(UnreadError(outcome))
            else:
                future._finish(CallRecord(s.VALUE, 0, "", outcome[0], (), outcome[1]))
            self.sent.remove(future)

    def settle_with_shared(self, future: FunctionFuture[Any], value: object) -> None:
        if future in self.sent:
            future._finish(CallRecord(s.STORED, 0, buffers=value))
            self.sent.remove(future)

    def settle_with_stream(self, future: FunctionFuture[Any], stream: object) -> None:
        """The call is counted in the totals only once its stream is over."""
        future._settle((stream,))
        self.sent.remove(future)

    def forget_settled_cancels(self) -> None:
        for future in filter(is_settled, list(self.cancels)):
            self.to_kill.discard(future)
            del self.cancels[future]

    def wake_waiters(self) -> None:
        for waker in list(self.waiters.values()):
            waker.wake()

    # For futures, on any thread

    def drop(self, future: FunctionFuture[Any]) -> None:
        self.settle_unsent(future, CallRecord(s.CANCELLED, 0))

    def settle_unsent(self, future: FunctionFuture[Any], outcome: CallRecord | UnreadError) -> None:
        if self._claim(future):
            future._finish(outcome)
            self.wake_waiters()
        elif type(outcome) is UnreadError:
            outcome.quiet = True

    def ask_to_store(self, future: FunctionFuture[Any]) -> None:
        """A function's large results are always stored."""

    def result_needs(self) -> Needs:
        return self.possible_needs

    def ask_to_cancel(self, future: FunctionFuture[Any], interrupt: bool) -> None:
        """Serve `remote.cancel`, whose `force` is the opposite of `interrupt`."""
        deadline = deadline_after(_CANCEL_S)
        self.drop(future)
        if not is_settled(future):
            if not interrupt:
                self.to_kill.add(future)
            self.cancels[future] = self.cancels.get(future, 0) + 1
            self.drop(future)  # the call may have come back from its process meanwhile
            self._wake_dispatcher()
            wait_until((self,), lambda: is_settled(future), deadline, lends=False)
        future._stop_stream(not interrupt, deadline)

    def is_under_way(self, future: FunctionFuture[Any]) -> bool:
        return future in self.sent

    def awaited_jobs(self) -> list[str]:
        return self.dispatchers_jobs() if self.unsent or self.sent else []

    def wait_reason(self) -> str:
        return "" if self.sent else "it waits for its inputs, or for a process"

    def refuse_deadlock(self) -> None:
        """A call never waits for its caller's own process."""

    def service(self, ready_fd: int = -1, defers: bool | None = None) -> None:
        """There is nothing to send or to read."""

    def flush(self, defers: bool | None = None) -> None:
        """There is nothing to send."""

    def _claim(self, future: FunctionFuture[Any]) -> bool:
        try:
            self.unsent.remove(future)
        except KeyError:
            return False
        return True
