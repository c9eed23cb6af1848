"""The calls to one actor that cannot be sent yet: those that wait for their inputs, and all later ones."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from remote.calls.stream import Outgoing
from remote.client.futures import FutureObject
from remote.shipping.state.pickling import NO_NEEDS
from remote.shipping.state.views import View


@dataclass(slots=True, eq=False)
class HeldCall:
    future: FutureObject[Any] | None
    """None for a record that has no answer."""
    kind: int
    name: str
    item: Outgoing | None
    """None until the call's inputs are ready."""
    view: View | None
    size: int


class HeldCalls(OrderedDict[int, HeldCall]):
    """The keys are the calls' numbers. The call queue's lock guards this."""

    size = 0
    input_needs = NO_NEEDS
    """What the inputs of the calls so far may need, and so may their results."""

    def add(self, seq: int, call: HeldCall) -> None:
        self[seq] = call
        self.size += call.size

    def remove(self, seq: int) -> HeldCall:
        self.size -= self[seq].size
        return self.pop(seq)

    def take_ready(self) -> Iterator[HeldCall]:
        while self and next(iter(self.values())).item is not None:
            yield self.remove(next(iter(self)))

    def take_futures(self) -> list[FutureObject[Any]]:
        calls = [self.remove(seq) for seq in list(self)]
        return [call.future for call in calls if call.future]
