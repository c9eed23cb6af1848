"""The client's program, as this actor has it: loading it at the start, and keeping it up to date."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from remote.calls.pickling import shared_files, values
from remote.calls.stream import CallRecord
from remote.client import identity
from remote.job.actor import process_setup
from remote.job.actor.caller import Caller
from remote.job.actor.questions import Questions
from remote.job_protocol import messages as job_messages
from remote.shipping import imports, startup
from remote.shipping.environment import libraries, logging_setup, variables
from remote.shipping.startup import Stage
from remote.shipping.state.apply_changes import import_for_effect
from remote.shipping.state.pickling import ResultPickler
from remote.shipping.state.receiver import Receiver
from remote.shipping.state.updates import Update

if TYPE_CHECKING:
    from remote.job.actor.mirror.write_back import WriteBack

Constructor = tuple[type, tuple[Any, ...], dict[str, Any]]
decode_update = msgspec.msgpack.Decoder(Update).decode


class ClientProgram:
    def __init__(self, spawn: job_messages.Spawn, questions: Questions) -> None:
        self._spawn, self.questions = spawn, questions
        self._receiver = Receiver()
        self.replay = self._receiver.replay
        self.write_back: WriteBack | None = None
        self._classes: defaultdict[str, set[str]] = defaultdict(set)
        """For each caller, the tokens of the classes that it has sent."""

    def load(self, body: bytes, buffers: Sequence[Any], number: str, run_setup: Callable[[Any], None]) -> Constructor:
        """`number` tells this actor from the others that are made of the same body."""
        if startup.is_bare_constructor(body):
            libraries.Streams({}, "")
            variables.note_start(())
            class_body, args, kwargs = values.load(body, buffers)
            return values.load(class_body), args, kwargs
        told, stages, buffers = startup.unpack(body, buffers)
        self.write_back = process_setup.move_in(told, self._spawn, self.questions)
        process_setup.adopt_state(told, f"{number}.{self._spawn.attempt}")
        shared_files.ask_sender.set(functools.partial(self.questions.ask, "read_mapped"))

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
                logging_setup.apply_logging(load(stage))
                for module in told.registering:
                    import_for_effect(module)
            elif stage.name == startup.SETUP:
                identity.setup = load(stage)
                run_setup(identity.setup)
            else:
                load(stage)
        constructor: Constructor = load(last)
        return constructor

    def update(self, caller: Caller, update: Update, record: CallRecord) -> None:
        """A failure is kept for the call that follows."""
        self.serve(caller)
        try:
            self._receiver.apply(update, record.buffers, self._classes[caller.name])
        except Exception as error:
            caller.update_error = error

    def serve(self, caller: Caller) -> None:
        """Before a value from this caller is loaded."""
        if caller.read_mapped is None:
            caller.read_mapped = functools.partial(self.questions.ask, "read_mapped", of=caller)
        shared_files.ask_sender.set(caller.read_mapped)

    def pickler_for(self, caller: Caller, shares: bool) -> Callable[..., values.Pickler]:
        return functools.partial(ResultPickler, self._classes[caller.name], shares)


def _register_environments(payload: values.Payload, gymnasium: Any) -> None:
    libraries.register_environments(gymnasium, values.load(*payload))
