"""Calls to an actor that have inputs: holding each in its call queue, and filling it in once the inputs are done."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from remote.calls import stream as s
from remote.calls.pickling.values import Payload, size_of
from remote.calls.stream import CallRecord
from remote.client.futures import FutureObject, UnreadError, listen
from remote.client.inputs import Inputs
from remote.client.io.held_calls import HeldCall, HeldCalls
from remote.client.io.state_sender import StateSender
from remote.client.payloads import view_for
from remote.client.threads.activity import Awaited
from remote.client.threads.interrupts import uninterrupted
from remote.shipping.state.views import View


class HoldingQueue(Awaited, Protocol):
    """What these calls need of their `CallQueue`, where its members are explained."""

    held: HeldCalls
    sender: StateSender

    def add_held(self, call: HeldCall) -> bool: ...
    def drop_held(self, future: FutureObject[Any], outcome: CallRecord | UnreadError) -> None: ...
    def send_ready(self) -> None: ...


def submit(call_queue: HoldingQueue, future: FutureObject[Any], kind: int, name: str, payload: Payload) -> None:
    inputs, tracker = Inputs(name, payload), call_queue.sender.tracker
    view = view_for(tracker, name, inputs.needs)
    inputs.capture(view)
    call_queue.held.input_needs |= inputs.possible_needs

    def fill() -> tuple[Payload | None, View | None]:
        return inputs.filled(may_wait=True), inputs.extend(view, tracker)

    hold(call_queue, HeldCall(future, kind, name, None, None, size_of(payload)), inputs, fill)


def hold(
    call_queue: HoldingQueue,
    call: HeldCall,
    inputs: Inputs,
    fill: Callable[[], tuple[Payload | None, View | None]],
    then: Callable[[], object] = bool,
) -> None:
    """Keep the call, and all later ones, until its inputs are ready. `fill` then gives what is to be sent."""
    future = call.future
    assert future

    def on_ready() -> None:
        if future._seq not in call_queue.held:  # It was cancelled, or its actor has ended.
            return
        payload, call.view = fill()
        if payload is None or inputs.error:
            call_queue.drop_held(future, inputs.outcome())
        else:
            future._pins = payload[1]
            listen(future, unpin)
            call.item = s.pack(call.kind, future._seq, call.name, *payload)
            call_queue.send_ready()
        then()

    def add(call: HeldCall) -> None:
        if call_queue.add_held(call):
            inputs.when_ready(on_ready, call_queue)

    uninterrupted(add, call)  # A call that is held with nobody to fill it in would stop all later ones.


def unpin(future: FutureObject[Any]) -> None:
    future._pins = None
