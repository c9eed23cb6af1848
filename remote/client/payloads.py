"""Turn what a call is given into a payload, and find the view of the program's state that must go with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from remote.calls.pickling import errors, values
from remote.calls.pickling.values import Attached, Payload
from remote.client.inputs import ArgumentPickler, Inputs
from remote.exceptions import RemoteSerializeError
from remote.shipping.state.pickling import NO_NEEDS, Needs
from remote.shipping.state.script_globals import Unsendable
from remote.shipping.state.views import Tracker, View

NOTHING: Payload = b"", ()


def pickle_arguments(method: str, args: tuple[Any, ...], kwargs: dict[str, Any], waits: bool = True) -> Payload:
    """Futures among the arguments are waited for. Without `waits` they are left for `inputs_of`."""
    if not (args or kwargs):
        return NOTHING
    try:
        payload = values.dump_arguments(args, kwargs, ArgumentPickler)
    except Exception as error:
        raise _unpicklable(f"an argument of {method}", error) from error
    return with_results(method, payload) if waits and type(payload[1]) is Attached else payload


def inputs_of(method: str, payload: Payload) -> Inputs | None:
    return Inputs(method, payload) if type(payload[1]) is Attached and payload[1].inputs else None


def with_results(method: str, payload: Payload, for_pool: bool = False) -> Payload:
    """Wait for the futures among the arguments, and put their results in. An input's error is raised.

    With `for_pool`, the results count as read. Otherwise a pool's actors could all be waiting for one that was lost,
    and leave no room to compute it again.
    """
    inputs = inputs_of(method, payload)
    if inputs is None:
        return payload
    inputs.wait()
    for value in inputs.shared_values if for_pool else ():
        value.count_as_read()
    filled = inputs.filled(may_wait=True)
    if filled is None:
        assert inputs.error
        raise inputs.error.tell()
    return filled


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
