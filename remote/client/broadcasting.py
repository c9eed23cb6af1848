"""Send one call to many actors, so that large arguments reach each worker once and lie in its memory once."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import msgspec

from remote.calls import stream as s
from remote.calls.pickling.values import Payload, size_of
from remote.client import handle as handles
from remote.client.futures import FutureObject, abandon, is_settled, reply_of
from remote.client.gathering import gather, wait
from remote.client.io.call_queue import CallQueue
from remote.client.payloads import NOTHING, pickle_arguments
from remote.client.threads.waiting import wait_until
from remote.credentials import tokens
from remote.resources import MIB
from remote.system.shared_memory import Segment

_SHARED_FROM_BYTES = 2 * MIB
_TIMEOUT_S = 1.0
"""How long an actor may take to map the arguments. A slower one, as if it holds the GIL, is sent its own copy."""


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
    """Call the method on each actor without waiting. Actors on one worker share a large payload."""
    if len(actors) < 2 or size_of(payload) < _SHARED_FROM_BYTES or getattr(payload[1], "inputs", None):
        return [handles.submit(actor, method, payload) for actor in actors]
    name, leases = tokens.new_id(), [handles.lease_of(actor) for actor in actors]
    by_worker: defaultdict[str, dict[CallQueue, None]] = defaultdict(dict)
    for lease in leases:
        route = lease.driver.route
        if route and not (method in lease.driver.interface.generators or lease.call_queue.held):
            by_worker[route.worker.id][lease.call_queue] = None
    groups = [list(call_queues) for call_queues in by_worker.values() if len(call_queues) > 1]
    try:
        mapped = _share(groups, name, payload)
        futures = []
        for actor, lease in zip(actors, leases, strict=True):
            future = lease.call_queue.submit_mapped(method, name, payload, mapped.pop(lease.call_queue, None))
            futures.append(future or handles.submit(actor, method, payload))
        return futures
    finally:
        for call_queue in itertools.chain(*groups):
            if call_queue.fds:
                _ask(call_queue, s.UNSHARE, name, NOTHING)
                call_queue.flush()


def _share(groups: list[list[CallQueue]], name: str, payload: Payload) -> dict[CallQueue, object]:
    """Have each worker's actors map the payload. Return the queues that did, each with the connection it used."""
    pieces = [memoryview(payload[0]), *payload[1]]
    near = [call_queues for call_queues in groups if any(call_queue.has_local_socket for call_queue in call_queues)]
    far = [call_queues for call_queues in groups if call_queues not in near]
    least_busy = [min(call_queues, key=lambda call_queue: len(call_queue.pending)) for call_queues in far]
    offers = list(zip(far, _store(least_busy, name, payload), strict=True))
    try:
        segment = Segment.holding(pieces) if near else None
    except OSError:
        segment = None
    try:
        offers += [(call_queues, segment.offer) for call_queues in near if segment]
        sizes = [len(piece) for piece in pieces]
        asked = {}
        for call_queues, offer in offers:
            if offer:
                request = msgspec.msgpack.encode((offer, sizes)), ()
                for call_queue in call_queues:
                    asked[call_queue] = call_queue.channel, _ask(call_queue, s.MAP, name, request)
        wait([future for _, future in asked.values()], len(asked), _TIMEOUT_S)
        return {call_queue: channel for call_queue, (channel, future) in asked.items() if _answer(future)}
    finally:
        if segment:
            segment.close()


def _store(call_queues: list[CallQueue], name: str, payload: Payload) -> list[str]:
    """Send the payload to one actor on each worker at once. Return where each has put it, or "" if it has not."""
    lent = [call_queue.lend(s.SHARE, name, payload) for call_queue in call_queues]
    try:
        futures, last_unsent, deadline = [future for future, _ in lent], -1, 0.0
        while not wait_until(call_queues, lambda: all(map(is_settled, futures)), time.monotonic() + 0.1, lends=False):
            unsent = sum(outgoing.unsent for _, outgoing in lent)
            if unsent != last_unsent:  # the timeout starts again for as long as bytes move
                last_unsent = unsent
                size = max(len(outgoing) for _, outgoing in lent)
                deadline = time.monotonic() + _TIMEOUT_S * (2 + size / (256 * MIB))
            elif time.monotonic() > deadline:
                break
    finally:
        for call_queue, (future, outgoing) in zip(call_queues, lent, strict=True):
            abandon(future)
            call_queue.take_back(outgoing)
    return [_answer(future) for future, _ in lent]


def _ask(call_queue: CallQueue, kind: int, name: str, payload: Payload) -> FutureObject[Any]:
    future = call_queue.submit(kind, name, payload)
    abandon(future)
    return future


def _answer(future: FutureObject[Any]) -> str:
    reply = reply_of(future)
    return reply.name if reply else ""
