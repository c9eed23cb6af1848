"""The start of an actor whose constructor waits for its inputs. Until then the master knows nothing of the actor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from remote.calls import stream as s
from remote.calls.stream import CallRecord
from remote.client.futures import FutureObject, UnreadError, abandon, error_of, listen


class DeferredStart(FutureObject[None]):
    """Done once the actor has been requested, which `begin_driver` does.

    Another process could not find the actor before that, so this is pickled with each of its handles. Among a call's
    arguments it is an input like any other. Anywhere else it has the actor requested at once.
    """

    __slots__ = ("_begin_driver",)

    def __init__(self, construction: FutureObject[Any], begin_driver: Callable[[], None]) -> None:
        super().__init__(construction._queue, 0)
        self._begin_driver = [begin_driver]
        """Whichever thread takes the function out of here settles this future."""
        abandon(self)
        listen(construction, self._give_up)

    def begin(self) -> None:
        if begin_driver := self._take():
            begin_driver()
            self._settle((None,))

    def __reduce__(self) -> Any:
        self.begin()
        return tuple, ()

    def _give_up(self, construction: FutureObject[Any]) -> None:
        if self._take():
            error = error_of(construction)
            self._settle(UnreadError(error) if error else CallRecord(s.CANCELLED, 0))

    def _take(self) -> Callable[[], None] | None:
        try:
            return self._begin_driver.pop()
        except IndexError:
            return None
