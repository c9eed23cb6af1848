"""One `map` or `imap`: it pulls its input no faster than its results are read, and puts those back in order.

One thread feeds in the items, the dispatcher's thread hands them out, and a third reads the results. Each counter has a
single writer, and the rest goes through queues, so there is no lock that Ctrl-C could leave held.
"""

from __future__ import annotations

import itertools
import reprlib
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError
from concurrent.futures import TimeoutError as TimedOut
from math import inf
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from remote.calls.items import MOST_ITEMS, PLAIN_BYTES, PLAIN_TYPES, are_plain
from remote.calls.pickling import values
from remote.calls.pickling.values import Attached, Payload, size_of
from remote.client.futures import ErrorFactory
from remote.client.output import progress_bar
from remote.client.payloads import pickle_arguments, view_for, with_results
from remote.client.threads import activity
from remote.parallel.pools.work_queue import Outcome, PlainItem, WorkItem, WorkQueue, load, noted, pickled_item
from remote.resources import MIB
from remote.shipping.state.pickling import needs_of
from remote.shipping.state.views import Tracker

_AHEAD_ITEMS = 16
_AHEAD_BATCHES = 4
"""The input is read ahead by this many items or this many batches for each actor, whichever is more."""
_AHEAD_BYTES = 64 * MIB
"""The most bytes of items that are read ahead, and also of results that wait to be read."""
_LONGEST_ITEM_TEXT = 200
_SEQUENCES = list, tuple, range

_Finished = tuple[list[int], Sequence[Outcome]]


class OrderedMap(WorkQueue):
    """Each of `iterables` gives one argument of each item. `slots` is how many items the whole pool can run at once."""

    takes_plain = True

    def __init__(
        self,
        method: str,
        iterables: Sequence[Iterable[Any]],
        retries: int,
        slots: int,
        wake: Callable[[], object],
        tracker: Tracker,
        shared: Payload = (b"", ()),
        bounded: bool = True,
    ) -> None:
        """`shared` is a first argument for all the items, without buffers."""
        super().__init__(method, retries, shared[0])
        self._tracker, self._needs, self._pins = tracker, needs_of(shared), shared[1]
        self._view = view_for(tracker, method, self._needs)
        self._source, self._slots, self._wake, self._bounded = zip(*iterables, strict=False), slots, wake, bounded
        self._sequence: Any = iterables[0] if len(iterables) == 1 and type(iterables[0]) in _SEQUENCES else None
        """The input, for as long as it can be taken in slices of plain values."""
        self._arrivals: SimpleQueue[_Finished | ErrorFactory | None] = SimpleQueue()
        self._room: SimpleQueue[None] = SimpleQueue()
        self._feeder_waits = self._held_up = self._exhausted = self._stopped = self._cancelled = False
        self._reads_all = False
        self._input_error: BaseException | None = None
        self._pulled = self._begun = self._read = 0
        self._bytes_pulled = self._bytes_done = 0
        self._bytes_arrived = self._bytes_read = 0

    # Feeding

    def feed(self, until_results: bool = False) -> None:
        """Pull items while there is room."""
        queue, arrivals, room = self.queue, self._arrivals, 0
        while (room or (room := self._room_left())) and not (self._stopped or (until_results and not arrivals.empty())):
            if self._sequence is not None:
                room -= self._queue_slice(min(room, MOST_ITEMS))
                continue
            args = next(self._source, None)
            if args is None:
                self._end_input()
                return
            if len(args) == 1 and type(value := args[0]) in PLAIN_TYPES and value.__sizeof__() <= PLAIN_BYTES:
                queue.append(PlainItem(self._pulled, value, self._view))
                room -= 1
            else:
                self._queue_pickled(args)
                room = 0  # The item's size may have used up the room.
            self._pulled += 1
            if len(queue) <= self._slots:  # with more items queued, no actor can be idle for lack of one
                self._wake()

    def _queue_slice(self, count: int) -> int:
        """Queue up to `count` items if they are all plain, and return how many. If not, go on one by one from here."""
        start = self._pulled
        found = self._sequence[start : start + count]
        if not (found and are_plain(found)):
            self._source, self._sequence = zip(itertools.islice(self._sequence, start, None)), None
            return 0
        self.queue.extend(list(map(PlainItem, itertools.count(start), found, itertools.repeat(self._view))))
        self._pulled += len(found)
        self._wake()
        return len(found)

    def _queue_pickled(self, args: tuple[Any, ...]) -> None:
        try:
            payload = pickle_arguments(self.method, args, {}, waits=False)
            if type(payload[1]) is Attached:
                payload = with_results(self.method, payload, for_pool=True)
                if not needs_of(payload) <= self._needs:
                    needs = self._needs | needs_of(payload)
                    self._view, self._needs = view_for(self._tracker, self.method, needs), needs
            item = pickled_item(self._pulled, payload, self._view)
        except Exception as error:  # The item cannot be pickled, or its input has failed.
            unsent = noted(error, item_note(self._pulled, args))
            self._arrivals.put(([self._pulled], [ErrorFactory(lambda: unsent)]))
        else:
            self._bytes_pulled += item.size
            self.queue.append(item)

    def feed_in_background(self) -> None:
        """Feed on another thread, so that an input that blocks, perhaps until it sees a result, holds none back."""

        def run() -> None:
            try:
                while not (self._exhausted or self._stopped):
                    self.feed()
                    self._feeder_waits = True
                    if not (self._room_left() or self._exhausted or self._stopped):
                        self._room.get()
                    self._feeder_waits = False
            except BaseException as error:
                self._input_error = error
                self._end_input()

        threading.Thread(target=run, name="xparl-imap", daemon=True).start()

    def _room_left(self) -> int:
        """Return how many more items may be pulled, if they are small."""
        ahead, slots = self._pulled - self._read, self._slots
        if self._exhausted or not self._bounded:
            return 0 if self._exhausted else sys.maxsize
        most = 2 * slots
        if self._bytes_pulled - self._bytes_done < _AHEAD_BYTES:
            batches = _AHEAD_BATCHES * slots * self.sizer.size
            # A reader that takes only a few results should not cost its input thousands of items.
            most = max(_AHEAD_ITEMS * slots, batches if self._reads_all else min(batches, self._read))
        return max(most - ahead, 0)

    def _end_input(self) -> None:
        self._exhausted = True
        self._arrivals.put(None)
        self._wake()

    def _wake_feeder(self) -> None:
        if self._feeder_waits and self._room.empty():
            self._room.put(None)

    # Handing out

    def take(self, actors: int) -> list[WorkItem]:
        self._held_up = True  # set before the check, so that a result that is read meanwhile is not missed
        # An item that has been out before may be the very one that the reader waits for.
        if self._is_backed_up() and self.queue and self.queue[0].key >= self._begun:
            return []
        self._held_up = False
        if actors <= len(self.queue):  # The dispatcher asks for a single item by naming more actors than items.
            actors = min(actors, -(-len(self.queue) // self.sizer.least_share))
        if batch := super().take(actors):
            self._begun = max(self._begun, batch[-1].key + 1)
        return batch

    def _is_backed_up(self) -> bool:
        heavy = self._bytes_arrived - self._bytes_read >= _AHEAD_BYTES
        return heavy and self._bounded and self._begun - self._read >= 2 * self._slots

    def describe(self, batch: list[WorkItem]) -> str:
        keys = [item.key for item in batch]
        return f"item {keys[0]}" if len(keys) == 1 else f"a batch of {len(keys)} items, {min(keys)} to {max(keys)}"

    def deliver(self, batch: list[WorkItem], outcomes: Sequence[Outcome]) -> None:
        if not self._stopped:
            self._bytes_arrived += _size_of_all(outcomes)
            self._bytes_done += sum([item.size for item in batch])
            if isinstance(outcomes[-1], ErrorFactory):  # No result follows an error.
                outcomes = [_naming_item(item, outcome) for item, outcome in zip(batch, outcomes, strict=True)]
            self._arrivals.put(([item.key for item in batch], outcomes))
            self._wake_feeder()

    def refresh(self, slots: int) -> bool:
        if slots != self._slots:
            self._slots = slots
            self._wake_feeder()
            self._arrivals.put(None)  # the reader may be the feeder
        # read first, since the last item is added before these are set
        expecting = not (self._exhausted or self._stopped)
        if self._cancelled and self.queue:
            batch = [self.queue.popleft() for _ in range(len(self.queue))]
            self.deliver(batch, [ErrorFactory(CancelledError)] * len(batch))
        if self._stopped:
            self.queue.clear()
        return expecting

    def fail(self, error: ErrorFactory) -> None:
        if not self._stopped:
            self._arrivals.put(error)
            self.stop()

    # Reading

    def results(self, ordered: bool, deadline: float = inf) -> Generator[tuple[int, Outcome], None, None]:
        """Yield each item's position and outcome."""
        early: dict[int, Outcome] = {}
        while not self._is_all_read():
            keys, outcomes = self._next_finished(deadline)
            early.update(zip(keys, outcomes, strict=True))
            del outcomes
            order = iter(keys)
            while (key := self._read if ordered else next(order, -1)) in early:
                self._note_read(1, size_of(early[key]) if type(early[key]) is tuple else 0)  # type: ignore[arg-type]
                yield key, early.pop(key)
        if self._input_error:
            raise self._input_error

    def _is_all_read(self) -> bool:
        return self._exhausted and self._read == self._pulled

    def _next_finished(self, deadline: float) -> _Finished:
        """Wait for outcomes. There are none if the map has changed in another way."""
        try:
            arrival = self._next_arrival(deadline)
        except Empty:
            raise TimedOut(f"item {self._read} had no result in time") from None
        if isinstance(arrival, ErrorFactory):
            raise arrival.make()
        return arrival or ([], [])

    def _next_arrival(self, deadline: float) -> _Finished | ErrorFactory | None:
        if not self._arrivals.empty():
            return self._arrivals.get()
        with activity.blocked((self,), deadline):
            return self._arrivals.get(timeout=None if deadline == inf else max(deadline - monotonic(), 0))

    def collect(self, label: str, total: int | None, progress: bool, return_exceptions: bool) -> list[Any]:
        """Feed in all the items on this thread, and return their results in order."""
        results: dict[int, Any] = {}
        self._reads_all = True
        try:
            with progress_bar(total, progress) as advance:
                while not self._is_all_read():
                    self.feed(until_results=True)
                    keys, outcomes = self._next_finished(inf)
                    self._note_read(len(keys), _size_of_all(outcomes))
                    if not progress and PLAIN_TYPES.issuperset(map(type, outcomes)):
                        results.update(zip(keys, outcomes, strict=True))
                        continue
                    for key, outcome in zip(keys, outcomes, strict=True):
                        results[key] = result_of(key, outcome, label, return_exceptions)
                        advance()
        finally:
            self.stop()
        return list(map(results.__getitem__, range(len(results))))

    def _note_read(self, count: int, size: int) -> None:
        self._read += count
        self._bytes_read += size
        if self._held_up:
            self._wake()
        self._wake_feeder()

    def cancel(self) -> None:
        """Items that have not started fail as cancelled."""
        self._cancelled = True
        self._wake()

    def stop(self) -> None:
        """No further result is wanted."""
        self._stopped = True
        self._room.put(None)
        self._wake()


def _size_of_all(outcomes: Sequence[Outcome]) -> int:
    return sum([size_of(outcome) for outcome in outcomes if type(outcome) is tuple])


def result_of(position: int, outcome: Outcome, label: str, return_exceptions: bool) -> Any:
    """Return an item's result. Its error is raised or, with `return_exceptions`, returned."""
    if isinstance(outcome, ErrorFactory):
        error = outcome.make()
    else:
        try:
            return load(outcome, label)
        except Exception as unloadable:
            error = noted(unloadable, item_note(position, ()))
    if not return_exceptions:
        raise error
    return error


def item_note(position: int, args: tuple[Any, ...]) -> str:
    """Return the line that names an item in its error. `args` is empty if only the position is known."""
    short = reprlib.Repr()
    short.maxstring = short.maxother = _LONGEST_ITEM_TEXT
    try:
        text = " ".join(short.repr(args[0] if len(args) == 1 else args).split("\n")) if args else ""
    except Exception:  # the item's own error matters more than one from its `__repr__`
        text = ""
    if len(text) > _LONGEST_ITEM_TEXT:
        text = f"{text[:_LONGEST_ITEM_TEXT]}..."
    return f"\nThe error is from item {position} of the map" + (f": {text}" if text else ".")


def _naming_item(item: WorkItem, outcome: Outcome) -> Outcome:
    """The item is shown as it was sent, since the program may have changed or reused the object by now."""
    if not isinstance(outcome, ErrorFactory):
        return outcome

    def make() -> BaseException:
        try:
            args = (item.payload,) if type(item) is PlainItem else values.load(*item.payload)[0]
        except Exception:
            args = ()
        return noted(outcome.make(), item_note(item.key, args))

    return ErrorFactory(make)
