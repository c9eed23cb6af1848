"""The client's program, as this actor has it: loading it at the start, and keeping it up to date."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from remote.client import identity
from remote.job import arrival
from remote.job.caller import Caller
from remote.job.questions import Questions
from remote.shipping import diagnostics, imports, libraries, startup, variables
from remote.shipping.pickling import ResultPickler
from remote.shipping.receiver import Receiver
from remote.shipping.replay import import_for_effect
from remote.shipping.startup import Stage
from remote.shipping.updates import Update
from remote.wire import local, sharing, values
from remote.wire.stream import Record

if TYPE_CHECKING:
    from remote.job.delivery import Delivery

Recipe = tuple[type, tuple[Any, ...], dict[str, Any]]
decode_update = msgspec.msgpack.Decoder(Update).decode


class Program:
    def __init__(self, spawn: local.Spawn, questions: Questions) -> None:
        self._spawn, self.questions = spawn, questions
        self._receiver = Receiver()
        self.replay = self._receiver.replay
        self.delivery: Delivery | None = None
        self._classes: defaultdict[str, set[str]] = defaultdict(set)
        """For each caller, the tokens of the classes that it has sent."""

    def load(self, body: bytes, buffers: Sequence[Any], number: str, run_setup: Callable[[Any], None]) -> Recipe:
        """`number` tells this actor from the others that are made of the same body."""
        if startup.is_bare_recipe(body):
            libraries.Streams({}, "")
            variables.note_start(())
            class_body, args, kwargs = values.load(body, buffers)
            return values.load(class_body), args, kwargs
        told, stages, buffers = startup.unpack(body, buffers)
        self.delivery = arrival.move_in(told, self._spawn, self.questions)
        arrival.adopt_state(told, f"{number}.{self._spawn.attempt}")
        sharing.ask_sender.set(functools.partial(self.questions.ask, "read_mapped"))

        def load(stage: Stage) -> Any:
            self._receiver.apply(stage.update, buffers, self._classes[told.client])
            return values.load(*stage.value.payload(buffers))

        *preparations, last = stages
        for stage in preparations:
            if stage.name == startup.ENVIRONMENTS:
                self._receiver.apply(stage.update, buffers, self._classes[told.client])
                payload = stage.value.payload(buffers)
                imports.when_imported("gymnasium", functools.partial(_register_environments, payload))
            elif stage.name == startup.LOGGING:
                diagnostics.apply_logging(load(stage))
                for module in told.registering:
                    import_for_effect(module)
            elif stage.name == startup.SETUP:
                identity.setup = load(stage)
                run_setup(identity.setup)
            else:
                load(stage)
        recipe: Recipe = load(last)
        return recipe

    def update(self, caller: Caller, update: Update, record: Record) -> None:
        """A failure is kept for the call that follows."""
        self.serve(caller)
        try:
            self._receiver.apply(update, record.buffers, self._classes[caller.name])
        except Exception as error:
            caller.update_failure = error

    def serve(self, caller: Caller) -> None:
        """Before a value from this caller is loaded."""
        if caller.read_mapped is None:
            caller.read_mapped = functools.partial(self.questions.ask, "read_mapped", of=caller)
        sharing.ask_sender.set(caller.read_mapped)

    def pickler_for(self, caller: Caller, shares: bool) -> Callable[..., values.Pickler]:
        return functools.partial(ResultPickler, self._classes[caller.name], shares)


def _register_environments(payload: values.Payload, gymnasium: Any) -> None:
    libraries.register_environments(gymnasium, values.load(*payload))
