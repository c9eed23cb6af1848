"""The client's program, as this actor has it: loading it at the start, and keeping it up to date."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from remote.calls.pickling import inputs, shared_files, values
from remote.calls.stream import CallRecord
from remote.client import hosted_actor
from remote.job.actor import process_setup
from remote.job.actor.caller import Caller
from remote.job.actor.questions import Questions
from remote.job.actor.shared_values import SharedValues
from remote.job_protocol import messages as job_messages
from remote.shipping import imports, startup
from remote.shipping.environment import libraries, logging_setup, random_streams, variables
from remote.shipping.state.apply_changes import import_for_effect
from remote.shipping.state.pickling import ResultPickler
from remote.shipping.state.receiver import Receiver
from remote.shipping.state.updates import Update

if TYPE_CHECKING:
    from remote.job.actor.mirror.write_back import WriteBack

Constructor = tuple[type, tuple[Any, ...], dict[str, Any]]
decode_update = msgspec.msgpack.Decoder(Update).decode


class ClientProgram:
    def __init__(self, spawn: job_messages.Spawn, questions: Questions, shared_values: SharedValues) -> None:
        self._spawn, self.questions, self.shared_values = spawn, questions, shared_values
        self.receiver = Receiver()
        self.write_back: WriteBack | None = None
        self._classes: defaultdict[str, set[str]] = defaultdict(set)
        """For each caller, the tokens of the classes that it has sent."""

    def load(self, body: bytes, buffers: Sequence[Any], number: str, run_setup: Callable[[Any], None]) -> Constructor:
        """Set up the process and load the constructor. `number` tells apart the actors made from the same body."""
        if startup.is_bare_constructor(body):
            random_streams.RandomStreams({}, "")
            variables.note_start(())
            class_body, args, kwargs = values.load(body, buffers)
            return values.load(class_body), args, kwargs
        context, stages, buffers = startup.unpack(body, buffers)
        self.write_back = process_setup.enter_project(context, self._spawn, self.questions)
        process_setup.adopt_state(context, f"{number}.{self._spawn.attempt}")
        shared_files.ask_sender.set(functools.partial(self.questions.ask, "read_mapped"))
        inputs.read_shared.set(functools.partial(self.shared_values.read, None))

        def load(stage: startup.Stage) -> Any:
            self.receiver.apply(stage.update, buffers, self._classes[context.client])
            payload = stage.value.payload(buffers)
            # Loading the environments would import Gymnasium, so that waits until the actor imports it.
            return payload if stage.name == startup.ENVIRONMENTS else values.load(*payload)

        *preparations, last = stages
        for stage in preparations:
            value = load(stage)
            if stage.name == startup.ENVIRONMENTS:
                imports.when_imported("gymnasium", functools.partial(libraries.register_environments, value))
            elif stage.name == startup.LOGGING:
                logging_setup.apply_logging(value)
                for module in context.registering:
                    import_for_effect(module)
            elif stage.name == startup.SETUP:
                hosted_actor.setup = value
                run_setup(value)
        constructor: Constructor = load(last)
        return constructor

    def update(self, caller: Caller, update: Update, record: CallRecord) -> None:
        """Apply an update. An error is kept, and raised by the call that follows."""
        self.expect_values_from(caller)
        try:
            self.receiver.apply(update, record.buffers, self._classes[caller.name])
        except Exception as error:
            caller.update_error = error

    def expect_values_from(self, caller: Caller) -> None:
        """Make the values that are loaded next ask this caller for the files and inputs that this machine lacks."""
        if caller.read_mapped is None or caller.read_shared is None:
            caller.read_shared = functools.partial(self.shared_values.read, caller)
            caller.read_mapped = functools.partial(self.questions.ask, "read_mapped", of=caller)
        shared_files.ask_sender.set(caller.read_mapped)
        inputs.read_shared.set(caller.read_shared)

    def pickler_for(self, caller: Caller, shares: bool) -> Callable[..., values.Pickler]:
        return functools.partial(ResultPickler, self._classes[caller.name], shares)
