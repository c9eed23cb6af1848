"""Send one call to many actors, so that large arguments reach each worker once and lie in its memory once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from remote.calls.pickling import inputs
from remote.calls.pickling.values import Attached, Payload, size_of
from remote.client import handle as handles
from remote.client import hosted_actor
from remote.client.futures import FutureObject
from remote.client.gathering import gather
from remote.client.io.actor_driver import ActorDriver
from remote.client.payloads import pickle_arguments
from remote.resources import MIB

_SHARED_FROM_BYTES = 2 * MIB


def broadcast(actors: Iterable[object], method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Call one method on many actors side by side, pickling the arguments once.

    Gives what each handle's own call would: a result, or with `wait=False` a future.
    """
    if not isinstance(method, str):
        raise TypeError(f"remote.broadcast takes the method's name as text, not {method!r}")
    targets: list[Any] = list(actors)
    for actor in targets:
        if not handles.is_handle(actor):
            raise TypeError(f"remote.broadcast takes actors' handles, not {type(actor).__name__}")
    futures = submit_to_all(targets, method, pickle_arguments(method, args, kwargs, waits=False))
    waits = [handles.lease_of(actor).driver.interface.wait for actor in targets]
    results = iter(gather(future for future, waited in zip(futures, waits, strict=True) if waited))
    return [next(results) if waited else future for future, waited in zip(futures, waits, strict=True)]


def submit_to_all(actors: list[Any], method: str, payload: Payload) -> list[FutureObject[Any]]:
    """Call the method on each actor without waiting. A large payload becomes a shared value, which the calls name."""
    size = size_of(payload)
    if len(actors) < 2 or size < _SHARED_FROM_BYTES or getattr(payload[1], "inputs", None):
        return [handles.submit(actor, method, payload) for actor in actors]
    drivers = [handles.lease_of(actor).driver for actor in actors]
    sharing = list(filter(_may_share, drivers))
    reference = _reference_to(payload, method, sharing[0]) if len(sharing) > 1 else None
    futures = []
    for actor, driver in zip(actors, drivers, strict=True):
        if reference and _may_share(driver):
            futures.append(handles.submit(actor, method, reference))
            driver.call_queue.note_stored_arguments(futures[-1], size)
        else:
            futures.append(handles.submit(actor, method, payload))
    return futures


def _may_share(driver: ActorDriver) -> bool:
    """A value ends with its program. So a call that may start later than that must carry its own arguments."""
    may_outlive = not (driver.is_owned or driver.interface.wait or hosted_actor.hosted)
    return not (may_outlive or driver.call_queue.held or driver.call_queue.error)


def _reference_to(payload: Payload, method: str, driver: ActorDriver) -> Payload | None:
    try:
        value, shared = driver.values.keep_for_calls(payload, f"the arguments of {method}")
    except OSError:
        return None
    body, _ = inputs.wrap(shared, ())
    return body, Attached((), [value], getattr(payload[1], "needs", None))
