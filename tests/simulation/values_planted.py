"""Bugs to plant in the code for shared values, each with the violation to expect."""

from unittest import mock

from remote.client.io.held_calls import HeldCalls
from remote.client.values.claims import Claims
from remote.client.values.owner import ValueOwner
from remote.client.values.state import ReleaseCopy, ValueState
from remote.master.services.client_service import ClientService
from remote.worker.state import WorkerState
from remote.worker.value_ledger import ValueLedger


def _take_in_any_order(held):
    return [held.remove(seq) for seq, call in list(held.items()) if call.item is not None]


def _lose_without_release(state, *copies, lose=ValueState.lose):
    earlier = state.take()
    lose(state, *copies)
    state._actions = earlier + [action for action in state.take() if not isinstance(action, ReleaseCopy)]


def _closed_only_while_awaiting(state, why_closed=WorkerState.why_closed.fget):
    return why_closed(state) if state._awaits_values else ""


VALUE_BUGS = {
    "a_read_value_is_computed_again": ("two computations", mock.patch.object(ValueOwner, "note_read", lambda *_: True)),
    "owner_does_not_claim": ("freed too soon", mock.patch.object(Claims, "_flush", lambda _: None)),
    "worker_leaves_with_its_values": ("not handed on", mock.patch.object(WorkerState, "_has_values_to_move", False)),
    "emptied_worker_takes_values_as_it_leaves": (
        "not handed on",
        mock.patch.object(WorkerState, "why_closed", property(_closed_only_while_awaiting)),
    ),
    "dropped_value_is_kept": ("leak", mock.patch.object(ValueOwner, "free_soon", lambda *_: None)),
    "dead_owners_values_are_kept": ("leak", mock.patch.object(ClientService, "unknown_owners", lambda *_: None)),
    "unclaimed_value_is_kept": ("leak", mock.patch.object(ValueLedger, "orphans", lambda *_: [])),
    "returning_worker_keeps_lost_values": ("leak", mock.patch.object(ValueState, "lose", _lose_without_release)),
    "ready_call_overtakes": ("out of order", mock.patch.object(HeldCalls, "take_ready", _take_in_any_order)),
    "call_is_not_told_of_a_recomputation": ("hang", mock.patch.object(ValueOwner, "call_back", lambda *_: None)),
}
