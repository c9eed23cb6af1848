"""Turn what a call is given into a payload, and find the view of the program's state that must go with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from remote.calls.pickling import errors, values
from remote.calls.pickling.values import Attached, Payload
from remote.exceptions import RemoteSerializeError
from remote.shipping.state.pickling import NO_NEEDS, CallPickler, Needs
from remote.shipping.state.script_globals import Unsendable
from remote.shipping.state.views import Tracker, View

NOTHING: Payload = b"", ()


def pickle_arguments(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Payload:
    if not (args or kwargs):
        return NOTHING
    try:
        return values.dump_arguments(args, kwargs, CallPickler)
    except Exception as error:
        raise _unpicklable(f"an argument of {method}", error) from error


def pickled(dump: Callable[..., Payload], what: str, *args: Any) -> Payload:
    """Return `dump(*args)`. `what` names the value in the error, if it cannot be pickled."""
    try:
        return dump(*args)
    except Exception as error:
        raise _unpicklable(what, error) from error


def _unpicklable(what: str, error: Exception) -> Exception:
    text = f"{what} could not be pickled in the caller: {errors.summary(error)}"
    return RemoteSerializeError.caused_by(text, error)


def view_for(tracker: Tracker, method: str, needs: Needs = NO_NEEDS) -> View:
    try:
        return tracker.view(method, needs)
    except Unsendable as error:
        raise RemoteSerializeError.caused_by(str(error), error.__cause__) from error.__cause__


def with_view(payload: Payload, view: View) -> Payload:
    """Attach the view to a call that is sent later than it is made, so that it sees the state of that moment."""
    return payload[0], Attached(payload[1], getattr(payload[1], "pins", ()), view)
