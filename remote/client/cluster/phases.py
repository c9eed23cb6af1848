"""The phases of an actor's life as one client sees it, and the table of the transitions between them.

A client hears of an actor from three sides, in any order. The master says where the actor runs and how each attempt
ended. The actor's worker also says how an attempt ended, so that a death is noticed while the master is away. The
connection that carries the calls opens and breaks.

One promise shapes the phases: a call runs at most once, and gets exactly one outcome. A call that has not been sent can
wait for the next connection, even to a restarted actor. A call that has been sent is never sent again, so it fails if
its connection goes. Two phases exist only to give such a call the right outcome. In `Interrupted` the connection has
broken, and the client waits briefly to hear whether the actor died, and how. In `Draining` the news of a death has
overtaken the actor's last replies, and the client waits for those.
"""

from __future__ import annotations

from msgspec import Struct

from remote.client.cluster.actions import ErrorSpec


class Submitting:
    """The master has not yet accepted the request. Only an actor's creator starts here."""


class Locating:
    """No attempt is known to run: the actor is queued, starting or restarting, or the master has not been asked."""


class Unconnected:
    """An attempt is known to run, and there is nothing to send to it."""


class Connecting(Struct):
    """There is something to send, and a connection is being made."""

    for_calls: bool
    """False if the creator began to connect only so that the actor can ask it questions."""
    error: ErrorSpec | None = None
    """The actor has proved unreachable. The calls get this error unless the master says that the worker is away."""
    unanswered_s: float = 0.0
    """About how long the master has left that question open."""


class Connected(Struct):
    relayed: bool


class Interrupted(Struct):
    """The connection has broken, for the reason `why`."""

    why: str
    left_s: float


class Draining(Struct):
    """The attempt has ended. Calls that get no reply will get `error`. With `final`, no other attempt follows."""

    error: ErrorSpec
    final: bool
    left_s: float


class Ended:
    """Every call fails, now and later."""


Phase = Submitting | Locating | Unconnected | Connecting | Connected | Interrupted | Draining | Ended

_RESTARTS = "the attempt ends, and the actor will be restarted"
_ENDS = "the actor ends for good, or the client gives up on it"

TRANSITIONS: dict[type[Phase], dict[type[Phase], str]] = {
    Submitting: {Locating: "the master accepts the request", Ended: _ENDS},
    Locating: {Unconnected: "the master says where the actor runs", Ended: _ENDS},
    Unconnected: {Connecting: "a call waits to be sent", Locating: _RESTARTS, Ended: _ENDS},
    Connecting: {
        Connected: "the connection opens",
        Unconnected: "the actor is unreachable, and the waiting calls fail",
        Locating: _RESTARTS,
        Ended: _ENDS,
    },
    Connected: {
        Interrupted: "the connection breaks",
        Draining: "the attempt ends, and replies may still be on their way",
        Locating: _RESTARTS,
        Ended: _ENDS,
    },
    Interrupted: {Unconnected: "no death is reported, and the sent calls fail", Locating: _RESTARTS, Ended: _ENDS},
    Draining: {Locating: "the last replies are in, and the actor will be restarted", Ended: _ENDS},
    Ended: {},
}
"""From each phase, the phases that may follow it, and when. Any other transition is a bug, and raises."""

WAIT_REASONS: dict[type[Phase], str] = {
    Submitting: "the master has not yet accepted the actor",
    Locating: "the actor is not yet known to run",
    Connecting: "the connection to the actor is being made",
    Connected: "the actor has not replied",
    Interrupted: "the connection to the actor has broken, and the cause is not yet known",
    Draining: "the actor has ended, and its last replies are being read",
}
"""Why a call can be without an outcome in each phase. No call waits in a phase that is missing here."""
