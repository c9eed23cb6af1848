"""A class, its arguments and the program's state, captured once so that any number of actors can be made of them."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
from concurrent.futures import Future
from functools import partial
from typing import Any

from msgspec.structs import replace

from remote.calls import stream as s
from remote.calls.pickling import values
from remote.calls.pickling.values import Payload
from remote.client import connect
from remote.client import handle as handles
from remote.client.futures import is_settled, listen
from remote.client.inputs import ArgumentPickler, Inputs
from remote.client.io import dependent_calls
from remote.client.io.actor_driver import ActorDriver
from remote.client.io.deferred_start import DeferredStart
from remote.client.io.held_calls import HeldCall
from remote.client.io.state_sender import StateSender
from remote.client.output import notice
from remote.client.payloads import NOTHING, inputs_of, pickled, view_for, with_results
from remote.client.project_server import ProjectServer
from remote.client.values.shared import SharedValue
from remote.credentials import tokens
from remote.exceptions import RemoteSerializeError
from remote.files import bundle
from remote.options import actor_options as opts
from remote.protocol import limits
from remote.protocol.records import Group, JobSpec, printable
from remote.resources import format_size
from remote.shipping import packages, project, startup
from remote.shipping.code.modules import pack
from remote.shipping.environment import context, libraries, logging_setup, variables
from remote.shipping.files.selection import Packed
from remote.shipping.startup import Stage
from remote.shipping.state.module_changes import history
from remote.shipping.state.pickling import CallPickler, StoredPickler, needs_of
from remote.shipping.state.updates import Pickle, Sent
from remote.shipping.state.views import Tracker, View
from remote.system import host


class _ReadingPickler(CallPickler):
    """Waits for each future, and pickles its result in its place."""

    def reduce_future(self, future: Future[Any]) -> Any:
        return operator.getitem, ((future.result(),), 0)


class _StoredArgumentPickler(_ReadingPickler, StoredPickler):
    pass


class ActorDefinition:
    """`keeps` is false if the object holds on to nothing that its calls are given, as with an executor's actors."""

    def __init__(
        self,
        cls: type,
        options: opts.Checked,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        keeps: bool = True,
        defers: bool = False,
    ) -> None:
        """Futures among the arguments are waited for. With `defers`, the one `request` that follows waits instead."""
        self.client, self._cls, self.label, self.options = connect.current_core(), cls, cls.__name__, options
        client, file_selection, detached = self.client, self.client.file_selection, bool(options.get("detached"))
        self.interface = handles.interface_of(cls, options)
        self.tracker = Tracker(cls, True, notice, keeps)
        self._numbers = itertools.count()
        # A job's actors get its packages, as they get its interpreter, unless their options say otherwise.
        inherited = () if "python" in options else packages.current().requirements
        self._packages = options.get("packages", inherited)
        if isinstance(self._packages, opts.DeferredError):
            raise ValueError(self._packages.text)
        self._env = variables.needed_at_start() | packages.index_variables() | dict(options.get("env", ()))
        self._pickler = StoredPickler if detached else CallPickler
        self._follows = not (options.get("private_folder", bool(file_selection.inherited)) or "cwd" in options)
        """Whether the actor runs in the client's folder, or in a mirror of it."""
        self._follows &= os.path.isdir(project.working_folder())

        self._is_stored = detached or bool(options.get("max_restarts"))
        arguments = self._pickle_constructor(args, kwargs, defers)
        self._buffers: list[memoryview] = []
        self._pins: list[Any] = []
        self._input_values: list[SharedValue] = []
        """Unlike the pins, these are needed only until an actor has been built."""
        with history.caught_up():
            modules, self._code, data = pack()
            self._sent = Sent(True, notice, modules)
            self._stages = self._preparations()
            self._view = view_for(self.tracker, "__init__", self._inputs.needs if self._inputs else needs_of(arguments))
        self._files = self._bundle()
        blobs = {self._code: data if modules else b"", self._files.digest: self._files.data}
        self._blobs = {digest: data for digest, data in blobs.items() if digest and data}

        startup_context = context.capture(
            client.cluster.client_id, self._follows, file_selection.patterns, [*self._env], client.show_logs
        )
        self._project = ProjectServer(client.trees, file_selection, startup_context)
        if client.embedded:
            startup_context.near_variables = self._project.near_variables
        elif detached:
            startup_context.unaided = self._project.unaided()

        self._context = startup_context
        self._stored: str | None = None
        self.payload = NOTHING
        if self._inputs:
            self._inputs.capture(self._view)
            self._buffers = list(values.captured((b"", self._buffers))[1])
        else:
            self._pack(arguments, self._view)

    def _pickle_constructor(self, args: tuple[Any, ...], kwargs: dict[str, Any], defers: bool) -> Payload:
        """What the master stores must hold the inputs themselves, since it may be needed after they have gone."""
        pickler: type[CallPickler] = ArgumentPickler
        if self._is_stored:
            pickler = _StoredArgumentPickler if self._pickler is StoredPickler else _ReadingPickler
        payload = pickled(values.dump, f"an argument of {self.label}", (self._cls, args, kwargs), pickler)
        self._inputs = inputs_of(self.label, payload) if defers and "name" not in self.options else None
        return payload if self._inputs else with_results(self.label, payload, for_pool=not defers)

    def _pack(self, arguments: Payload, view: View) -> None:
        self._input_values += (pin for pin in getattr(arguments[1], "pins", ()) if isinstance(pin, SharedValue))
        stages = [*self._stages, self._stage_of(startup.CONSTRUCTOR, arguments, view)]
        self.payload = startup.pack(self._context, stages, self._buffers, self._is_stored)
        self._buffers, self._stages = [], []
        if self._is_stored:
            self._store()

    def _bundle(self) -> Packed:
        if not self._follows:
            return self.client.file_selection.private_bundle()
        return Packed() if self.client.embedded else self.client.file_selection.named_bundle()

    def _preparations(self) -> list[Stage]:
        """Pickle what a new actor loads and runs before its constructor, in order."""
        first = Tracker(None, True, notice, keeps=False)
        stages = [self._stage(first, startup.SETTINGS, None)]
        stages.append(self._stage(first, startup.LOGGING, logging_setup.logging_setup(self._can_send)))
        if environments := libraries.environments():
            # Gymnasium raises an error of its own if the actor does ask for an environment that could not be sent.
            with contextlib.suppress(RemoteSerializeError):
                stages.append(self._stage(first, startup.ENVIRONMENTS, environments))
        if setup := self.client.file_selection.setup:
            stages.append(self._stage(first, startup.SETUP, setup, "the setup function"))
        return stages

    def _can_send(self, value: Any) -> bool:
        try:
            payload = pickled(values.dump, "", value, self._pickler)
            view_for(Tracker(None, False, notice), "", needs_of(payload))
        except RemoteSerializeError:
            return False
        return True

    def _stage(self, tracker: Tracker, name: str, value: Any, what: str = "") -> Stage:
        payload = pickled(values.dump, what, value, self._pickler)
        return self._stage_of(name, payload, view_for(tracker, "__init__", needs_of(payload)))

    def _stage_of(self, name: str, payload: Payload, view: View) -> Stage:
        self._pins += (pin for pin in getattr(payload[1], "pins", ()) if not isinstance(pin, SharedValue))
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
        """Return the record that builds one more actor. The record's name gives that actor its own random stream."""
        return s.CREATE, str(next(self._numbers)), self.payload

    def request(
        self,
        group: Group | None = None,
        quiet: bool = False,
        first: tuple[int, str, Payload] | None = None,
        prefers_worker: str = "",
    ) -> Any:
        """Ask for an actor and return its handle, without waiting.

        `first` is a record to send in the constructor's place. The caller must then send `construction()` later.
        """
        lease = self.client.create(self._job_spec(group, prefers_worker), self._blobs)
        driver, concurrent = lease.driver, self.interface.methods if self.interface.concurrency > 1 else ()
        assert driver.creation
        driver.creation.quiet, driver.creation.pins = quiet, self._pins
        lease.call_queue.sender = StateSender(self.tracker, self._sent.copy(), concurrent)
        lease.call_queue.sender.sent.is_near = self._project.is_embedded
        driver.questions.project = self._project
        if self._inputs:
            self._begin_when_ready(driver, self._inputs)
        else:
            driver.construction = lease.call_queue.submit(*(first or self.construction()))
            driver.begin()
        assert driver.construction
        listen(driver.construction, partial(_keep_until_called, self._input_values))
        return handles.new_handle(lease, self._cls)

    def _begin_when_ready(self, driver: ActorDriver, inputs: Inputs) -> None:
        """The master hears of the actor only once its inputs are ready, so it holds no resources until then."""
        call_queue, creation, self._inputs = driver.call_queue, driver.creation, None

        def fill() -> tuple[Payload | None, None]:
            assert creation
            arguments, view = inputs.filled(may_wait=True), inputs.extend(self._view, self.tracker)
            if arguments is None or view is None:
                return None, None
            self._pack(arguments, view)
            call_queue.sender.sent = self._sent.copy()
            call_queue.sender.sent.is_near = self._project.is_embedded
            if not is_settled(start):
                creation.spec = replace(creation.spec, prefers_worker=inputs.best_worker())
            return self.payload, None

        def on_ready() -> None:
            if inputs.error:
                driver.kill("was not started, since an input of its constructor failed")
            else:
                start.begin()

        driver.construction = call_queue.new_future()
        driver.deferred_start = start = DeferredStart(driver.construction, driver.begin)
        call = HeldCall(driver.construction, *self.construction()[:2], None, None, 0)
        dependent_calls.hold(call_queue, call, inputs, fill, on_ready)

    def _job_spec(self, group: Group | None, prefers_worker: str) -> JobSpec:
        options = self.options
        return JobSpec(
            id=tokens.new_id(),
            label=printable(self.label, 200),
            resources=opts.resources(options),
            interface=self.interface,
            name=options.get("name"),
            detached=options.get("detached", False),
            group=group,
            start_timeout_s=options.get("start_timeout", opts.START_TIMEOUT_S),
            waits_if_unfit="start_timeout" in options,
            python=options.get("python", os.fsencode(packages.current().python)),
            python_required="python" in options,
            python_version=host.PYTHON_VERSION,
            env=tuple(sorted(self._env.items())),
            cwd=options.get("cwd", b""),
            bundle=self._files.digest,
            code=self._code if self._code in self._blobs else None,
            constructor=self._stored,
            follows_client=self._follows,
            if_exists=options.get("if_exists", "error") if "name" in options else "error",
            packages=self._packages,
            prefers_worker=prefers_worker,
        )


def _keep_until_called(*_: object) -> None:
    """As a future's listener, this keeps its arguments alive until the future is settled."""
