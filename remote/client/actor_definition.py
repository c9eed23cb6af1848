"""A class with its arguments and the program's state, captured once. Any number of actors can be made of it."""

from __future__ import annotations

import contextlib
import itertools
import os
from typing import Any

from remote.calls import stream as s
from remote.calls.pickling import values
from remote.calls.pickling.values import Payload
from remote.client import connect
from remote.client import handle as handles
from remote.client.creator import Creator
from remote.client.io import sending
from remote.client.io.call_queue import NOTHING
from remote.client.output import notice
from remote.credentials import tokens
from remote.exceptions import RemoteSerializeError
from remote.files import bundle
from remote.options import actor_options as opts
from remote.protocol import limits
from remote.protocol.records import Group
from remote.resources import format_size
from remote.shipping import project, startup
from remote.shipping.code.modules import pack
from remote.shipping.environment import context, libraries, logging_setup, variables
from remote.shipping.files.selection import Packed
from remote.shipping.startup import Stage
from remote.shipping.state.module_changes import history
from remote.shipping.state.pickling import CallPickler, StoredPickler, needs_of
from remote.shipping.state.updates import Pickle, Sent
from remote.shipping.state.views import Tracker


class ActorDefinition:
    """Without `keeps`, as for an executor, the object holds on to nothing that its calls are given."""

    def __init__(
        self, cls: type, options: opts.Checked, args: tuple[Any, ...], kwargs: dict[str, Any], keeps: bool = True
    ) -> None:
        self.client, self._cls, self.label = connect.get_global_client(), cls, cls.__name__
        client, file_selection, detached = self.client, self.client._file_selection, bool(options.get("detached"))
        self.interface = handles.interface_of(cls, options)
        self.tracker = Tracker(cls, True, notice, keeps)
        self._numbers = itertools.count()
        self._env = variables.needed_at_start() | dict(options.get("env", ()))
        self._pickler = StoredPickler if detached else CallPickler
        self._follows = not (options.get("private_folder", bool(file_selection.inherited)) or "cwd" in options)
        self._follows &= os.path.isdir(project.working_folder())

        self._buffers: list[memoryview] = []
        self._pins: list[Any] = []
        with history.caught_up():
            modules, self._code, data = pack()
            self._sent = Sent(True, notice, modules)
            stages = self._stages(args, kwargs)
        self._files = self._bundle()
        blobs = {self._code: data if modules else b"", self._files.digest: self._files.data}
        self._blobs = {digest: data for digest, data in blobs.items() if digest and data}

        told = context.capture(
            client.client_id, self._follows, file_selection.patterns, [*self._env], client._show_logs
        )
        self._creator = Creator(client._trees, file_selection, told)
        if client._embedded:
            told.near_variables = self._creator.near_variables
        elif detached:
            told.unaided = self._creator.unaided()

        is_stored = detached or bool(options.get("max_restarts"))
        self.payload = startup.pack(told, stages, self._buffers, is_stored)
        self._buffers = []
        self._stored: str | None = None
        if is_stored:
            self._store()

    def _bundle(self) -> Packed:
        if not self._follows:
            return self.client._file_selection.private_bundle()
        return Packed() if self.client._embedded else self.client._file_selection.named_bundle()

    def _stages(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Stage]:
        first = Tracker(None, True, notice, keeps=False)
        stages = [self._stage(first, startup.SETTINGS, None)]
        stages.append(self._stage(first, startup.LOGGING, logging_setup.logging_setup(self._can_send)))
        if environments := libraries.environments():
            with contextlib.suppress(RemoteSerializeError):  # Gymnasium says so if the actor does ask for one of them
                stages.append(self._stage(first, startup.ENVIRONMENTS, environments))
        if setup := self.client._file_selection.setup:
            stages.append(self._stage(first, startup.SETUP, setup, "the setup function"))
        constructor = self._cls, args, kwargs
        return [*stages, self._stage(self.tracker, startup.CONSTRUCTOR, constructor, f"an argument of {self.label}")]

    def _can_send(self, value: Any) -> bool:
        try:
            payload = handles.pickled(values.dump, "", value, self._pickler)
            sending.view_for(Tracker(None, False, notice), "", needs_of(payload))
        except RemoteSerializeError:
            return False
        return True

    def _stage(self, tracker: Tracker, name: str, value: Any, what: str = "") -> Stage:
        payload = handles.pickled(values.dump, what, value, self._pickler)
        view = sending.view_for(tracker, "__init__", needs_of(payload))
        self._pins += getattr(payload[1], "pins", ())
        update, _ = self._sent.advance(view, self._buffers, counts=False)
        return Stage(name, update, Pickle.of(payload, self._buffers))

    def _store(self) -> None:
        body = self.payload[0]
        if len(body) > limits.BUNDLE_BYTES:
            raise ValueError(
                f"the constructor's arguments, with the globals that the class uses, come to {format_size(len(body))}. "
                "Those of a restartable or detached actor are kept by the master, "
                f"up to {format_size(limits.BUNDLE_BYTES)}"
            )
        self._stored, self.payload = bundle.digest_of(body), NOTHING
        self._blobs[self._stored] = body

    def construction(self) -> tuple[int, str, Payload]:
        """The record that builds one more actor. Its name gives that actor a random stream of its own."""
        return s.CREATE, str(next(self._numbers)), self.payload

    def request(
        self,
        options: opts.Checked,
        group: Group | None = None,
        quiet: bool = False,
        first: tuple[int, str, Payload] | None = None,
    ) -> Any:
        """`first` is a record to send in the constructor's place. The caller must then send that later."""
        job, options = tokens.new_id(), options | {"env": tuple(sorted(self._env.items()))}
        blobs = opts.Blobs(self._files.digest, self._code if self._code in self._blobs else None, self._stored)
        spec = opts.job_spec(job, self.label, options, self.interface, blobs, self._follows, group)
        lease = self.client._create(spec, self._blobs)
        ref, concurrent = lease.ref, self.interface.methods if self.interface.concurrency > 1 else ()
        assert ref.creation
        ref.creation.quiet, ref.creation.pins = quiet, self._pins
        lease.call_queue.sender = sending.Sender(self.tracker, self._sent.copy(), concurrent)
        lease.call_queue.sender.sent.is_near = self._creator.is_embedded
        ref.creation.creator = self._creator
        ref.construction = lease.call_queue.submit(*(first or self.construction()))
        self.client._post(ref.begin)
        return handles.new_handle(lease, self._cls)
