"""Send an actor the part of the program's state that its next call needs and that it lacks."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from remote.calls import stream as s
from remote.calls.pickling.values import Attached, Payload
from remote.client.output import notice
from remote.client.payloads import view_for
from remote.shipping.state.pickling import needs_of
from remote.shipping.state.updates import ALL_CALLS, Sent
from remote.shipping.state.views import Tracker, View

_encode = msgspec.msgpack.Encoder().encode


class StateSender:
    def __init__(self, tracker: Tracker, sent: Sent, concurrent_methods: Sequence[str] = ()) -> None:
        self.tracker, self.sent, self._concurrent_methods = tracker, sent, concurrent_methods

    @classmethod
    def of_guest(cls, is_actor: bool) -> StateSender:
        """Make the sender of a process that did not create the actor. It sends only what the calls' arguments need."""
        return cls(Tracker(None, False, notice), Sent(not is_actor, notice, {}))

    def view(self, method: str, payload: Payload) -> View:
        if type(payload[1]) is not Attached:
            view = self.tracker.latest
            return view if view and view.is_exact and view.check.holds() else view_for(self.tracker, method)
        needs = payload[1].needs
        return needs if type(needs) is View else view_for(self.tracker, method, needs_of(payload))

    def update(self, view: View, kind: int, method: str) -> s.Outgoing | None:
        """Return the record that must go before the call, if any. The caller holds the call queue's lock."""
        buffers: list[memoryview] = []
        update, changed = self.sent.advance(view, buffers)
        if not (update.values or update.variables or update.settings is not None):
            return None
        # A pool's items never wait for each other, so making the update wait for all of them cannot deadlock.
        if kind == s.EACH:
            if changed or update.variables or update.settings is not None:
                update.waits_for = [ALL_CALLS]
        elif changed and self._concurrent_methods:
            update.waits_for = self.tracker.conflicts(method, self._concurrent_methods, changed)
        return s.pack(s.UPDATE, 0, "", _encode(update), buffers)
