"""What a client has heard of an actor's attempts. News comes from two sides, so it can come twice or late."""

from __future__ import annotations

from msgspec import Struct

from remote.protocol.records import Ending, Route


def is_same_attempt(first: Route, second: Route) -> bool:
    """A master that has lost its last records in a power cut can use an attempt's number again, on another worker."""
    return (first.attempt, first.worker.id) == (second.attempt, second.worker.id)


class Location(Struct):
    route: Route | None
    """The attempt that runs, as far as is known. A handle from another process brings one, which may be out of date."""
    last_route: Route | None
    """The latest attempt that ever ran."""
    confirmed: bool = False
    """The master has given `route`, and no end has been reported since."""
    queued: bool = False
    ended_attempt: int = 0
    reported_ended: Route | None = None
    """The last attempt whose worker has reported its end. The master may learn of that end later."""
    preempted: bool = False
    """The attempt that ended last was preempted."""

    def is_reported_ended(self, route: Route) -> bool:
        return self.reported_ended is not None and is_same_attempt(self.reported_ended, route)

    def note_route(self, route: Route) -> None:
        self.route = self.last_route = route
        self.confirmed, self.ended_attempt = True, route.attempt - 1

    def note_ending(self, attempt: int, ending: Ending, final: bool) -> bool:
        """Returns False if the ending is old news. With `final`, the master has said that no attempt follows."""
        is_repeat = attempt <= self.ended_attempt
        is_superseded = self.route is not None and self.route.attempt > attempt
        self.ended_attempt = max(attempt, self.ended_attempt)
        if (is_repeat or is_superseded) and not final:
            return False
        self.route, self.confirmed, self.preempted = None, False, ending.cause == "preempted"
        return True
