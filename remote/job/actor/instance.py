"""The user's object: building it, running one call on it, and putting the outcome into a reply."""

from __future__ import annotations

import contextlib
import gc
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from time import monotonic
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from remote.calls import chains
from remote.calls import stream as s
from remote.calls.items import PLAIN_BYTES, PLAIN_TYPES
from remote.calls.pickling import arrays, errors, renaming, values
from remote.calls.value_files import STORED_FROM_BYTES, is_stored
from remote.client.decorator import let_pickle_find
from remote.exceptions import (
    RemoteAttributeError,
    RemoteDeserializeError,
    RemoteError,
    RemoteSerializeError,
    ValueLostError,
)
from remote.job.actor import attribute_access, context_exit, error_hints
from remote.job.actor.breakpoints import Breakpoints
from remote.job.actor.caller import Caller
from remote.job.actor.interruption import CallCancelled, await_method, run_method
from remote.job.actor.pool_batch import Batch
from remote.job.actor.program import ClientProgram, Constructor
from remote.job_protocol import messages as job_messages
from remote.job_protocol.gauge import Gauge
from remote.shipping import project
from remote.shipping.state.pickling import needs_of, with_needs
from remote.system import host

_NO_ARGUMENTS: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
_NUMBERS = frozenset({type(None), bool, int, float})
_BARE_BYTES = 100
"""Pickled arguments this short cannot refer to a mapped file that their sender would have to be asked for."""
_CALLS = s.CALL, s.REACH, s.OPERATE
_EXITS = {"__exit__": context_exit.leave, "__aexit__": context_exit.leave_async}


class Special:
    """An outcome that is sent as a record of this kind, rather than pickled as a value."""

    def __init__(self, kind: int, payload: values.Payload = (b"", ())) -> None:
        self.kind, self.payload = kind, payload


class _CallFailed(Exception):
    """A call failed outside the user's code. `what` completes the sentence "Class.method ..."."""

    def __init__(self, kind: type[RemoteError], what: str, error: BaseException) -> None:
        self.kind, self.what, self.error = kind, what, error


class ActorInstance:
    def __init__(self, spawn: job_messages.Spawn, gauge: Gauge, program: ClientProgram) -> None:
        self._label, self._job, self.gauge, self.program = spawn.label, spawn.job, gauge, program
        self.breakpoints = Breakpoints(program.questions, spawn.job, spawn.label)
        self._instance: Any = None
        self._weak_instance: Callable[[], Any] = lambda: None
        self.error = ""
        """What the constructor raised, if it did. Every call is then answered with that error."""
        self._error_body = b""

    def load_constructor(self, body: bytes, buffers: Any, number: str) -> Constructor | None:
        """Return the class and its arguments, or None after an error."""
        try:
            return self.program.load(body, buffers, number, _run_setup)
        except _CallFailed as failed:
            self._fail(failed)
        except BaseException as error:
            self._fail(_CallFailed(RemoteDeserializeError, "could not load its class or arguments", error))
        return None

    def construct(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            let_pickle_find(cls)
            self._instance = cls(*args, **kwargs)
            self._deliver(None)
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self.error = errors.summary(error.error if type(error) is _CallFailed else error)
        self._error_body = self._describe("__init__", error)

    def begin(self, caller: Caller, record: s.CallRecord) -> Any:
        """Run the call. The result may be a coroutine, which is still to be awaited."""
        kind, name, program = record.kind, record.name, self.program
        if error := caller.update_error or program.receiver.applier.error:
            caller.update_error = None
            raise _CallFailed(RemoteDeserializeError, "could not load the program's state in the actor", error)
        if program.write_back:
            program.write_back.mirror.expire()
        if (size := len(record.body)) > _BARE_BYTES:
            program.expect_values_from(caller)
        if kind == s.CALL:
            method = _attribute(self._instance, name)
            args, kwargs = _load(record.body, record.buffers) if size else _NO_ARGUMENTS
            if name == "__next__":
                return _step(method, args, kwargs)
            return run_method(method, args, kwargs)
        if kind == s.EACH:
            return self._call_on_each(caller, name, Batch(record, caller.batches))
        if kind == s.GET:
            value = _attribute(self._instance, name)
            return Special(s.CALLABLE) if attribute_access.stays_to_be_called(value) else value
        if kind == s.REACH:
            return self._reach(caller, record)
        if kind == s.OPERATE:
            return self._operate(record)
        if kind in (s.SET, s.DELETE):
            path, _, last = name.rpartition(".")
            owner = _attribute(self._instance, path) if path else self._instance
            if kind == s.SET:
                return setattr(owner, last, _load(record.body, record.buffers))
            return delattr(owner, last)
        if kind == s.NEXT:
            iterator = caller.iterators.get(name)
            if iterator is None:  # Just ending the stream would look like its true end.
                raise RuntimeError("the rest of this stream is lost, since the actor restarted or its connection broke")
            return _async_step(iterator) if hasattr(iterator, "__anext__") else _step(iterator.__next__, (), {})
        if kind == s.CLOSE:
            caller.kept.pop(name, None)
            caller.iterator_methods.pop(name, None)
            iterator = caller.iterators.pop(name, None)
            if type(iterator) is AsyncGeneratorType:
                return _async_close(iterator)
            return iterator.close() if type(iterator) is GeneratorType else None
        return None  # The record is a CREATE, and the actor is already built.

    def _reach(self, caller: Caller, record: s.CallRecord) -> Any:
        (request, *args), kwargs = _load(record.body, record.buffers)
        source = self._instance
        if request.source:
            if request.source not in caller.kept:
                raise RuntimeError("the object is lost, since the actor restarted or its connection broke midway")
            source = caller.kept.pop(request.source) if request.last_use else caller.kept[request.source]
        action = _attribute if request.action == chains.ATTRIBUTE else attribute_access.ACTIONS[request.action]
        value = action(source, *args, **kwargs)
        kind, value = attribute_access.answer(request, record.name, value, caller.kept)
        return value if kind == s.VALUE else Special(kind)

    def _operate(self, record: s.CallRecord) -> Any:
        if leave := _EXITS.get(record.name):
            return leave(self._instance, _exit_error(record))
        method = _attribute(self._instance, record.name)
        if not len(record.body):
            return method()
        (own_positions, *operands), kwargs = _load(record.body, record.buffers)
        for position in own_positions:
            operands[position] = self._instance
        return method(*operands, **kwargs)

    def _call_on_each(self, caller: Caller, name: str, batch: Batch) -> Any:
        pickler, times = self.program.pickler_for(caller, shares=True), batch.times
        write_back, no_keywords = self.program.write_back, _NO_ARGUMENTS[1]
        # In a mirror, a string may hold a path that `_dump` must change.
        plain_types = PLAIN_TYPES if batch.takes_plain and not project.mapping.is_mirrored else frozenset()
        try:
            method = _attribute(self._instance, name)
            if batch.shared:
                method = partial(method, _load(batch.shared, ()))
            for item in batch.items:
                args = _load(*item)[0] if type(item) is tuple else (item,)
                times.append(monotonic())
                try:
                    result = run_method(method, args, no_keywords)
                finally:
                    times.append(monotonic())
                if type(result) is CoroutineType:
                    return self._await_last(caller, name, batch, result)
                if write_back:
                    self._deliver(caller)
                if type(result) in plain_types and result.__sizeof__() <= PLAIN_BYTES:
                    batch.results.append(result)
                else:  # Pickle now, since the next item may change the result.
                    self._add_result(caller, batch, _dump(result, pickler))
                if batch.is_stopped:
                    break
        except BaseException as error:
            return Special(s.VALUE, batch.close(self._describe(name, error), isinstance(error, CallCancelled)))
        return Special(s.VALUE, batch.close())

    async def _await_last(self, caller: Caller, name: str, batch: Batch, coroutine: Any) -> Special:
        import asyncio

        try:
            try:
                result = await await_method(coroutine)
            finally:
                batch.times[-1] = monotonic()
            self._deliver(caller)
            self._add_result(caller, batch, _dump(result, self.program.pickler_for(caller, shares=True)))
        except BaseException as error:
            return Special(s.VALUE, batch.close(self._describe(name, error), isinstance(error, asyncio.CancelledError)))
        return Special(s.VALUE, batch.close())

    def _add_result(self, caller: Caller, batch: Batch, result: values.Payload) -> None:
        if batch.stores and values.size_of(result) >= STORED_FROM_BYTES:
            result = self.program.shared_values.store(caller, result)
        batch.add(result)

    def succeeded(self, caller: Caller, record: s.CallRecord, result: Any) -> s.Outgoing:
        kind = type(result)
        try:
            if self.program.write_back:
                self._deliver(caller)
            if kind in _NUMBERS and record.name != "__iter__":
                return s.pack(s.VALUE, record.seq, "", values.dump_builtins(result))
            if kind is Special:
                return s.pack(result.kind, record.seq, "", *result.payload)
            if record.kind in _CALLS and (kind in (GeneratorType, AsyncGeneratorType) or record.name == "__iter__"):
                caller.iterators[str(record.seq)], caller.iterator_methods[str(record.seq)] = result, record.name
                return s.pack(s.ITERATOR, record.seq)
            if result is self._instance and record.kind == s.OPERATE:
                return s.pack(s.SELF, record.seq)
            if body := arrays.dump_small(result):
                return s.pack(s.VALUE, record.seq, "", body)
            pickler = self.program.pickler_for(caller, shares=record.kind != s.GET)  # An attribute is read as a copy.
            reply, shared_values = _dump(result, pickler), self.program.shared_values
            if values.size_of(reply) >= STORED_FROM_BYTES and shared_values.is_to_be_stored(caller, record.seq):
                reply = shared_values.store(caller, reply)
            return s.pack(s.STORED if is_stored(reply[0]) else s.VALUE, record.seq, "", *reply)
        except _CallFailed as error:
            return self.failed(record, error)

    def failed(self, record: s.CallRecord, error: BaseException) -> s.Outgoing:
        name = record.name if record.kind != s.NEXT else "<generator>"
        return s.pack(s.ERROR, record.seq, "", self._describe(name, error))

    def cancelled(self, record: s.CallRecord) -> s.Outgoing:
        with contextlib.suppress(_CallFailed):  # An interrupted call may have saved its work first.
            self._deliver(None)
        return s.pack(s.CANCELLED, record.seq)

    def refusal(self, record: s.CallRecord) -> s.Outgoing:
        return s.pack(s.ERROR, record.seq, "", self._error_body)

    def _deliver(self, caller: Caller | None) -> None:
        try:
            if self.program.write_back:
                self.program.write_back.deliver(caller)
        except Exception as error:
            what = f"wrote files that could not be brought home (`xparl fetch {self._job}` still has them)"
            raise _CallFailed(RemoteError, what, error) from None

    def _describe(self, name: str, error: BaseException) -> bytes:
        if type(error) is not _CallFailed:
            self.breakpoints.after_error(error)
        with contextlib.suppress(_CallFailed):  # A call that fails may have saved its work first.
            self._deliver(None)
        failed = error if type(error) is _CallFailed else _CallFailed(RemoteError, "raised", error)
        joint = " " if failed.what.endswith("raised") else ": "
        where = f"(actor {self._job} on {host.hostname()})"
        gist = errors.summary(failed.error).partition("\n")[0]
        headline = f"{self._label}.{name} {failed.what}{joint}{gist} {where}"
        try:
            return errors.dump(failed.kind, headline + error_hints.for_error(failed.error), failed.error)
        except BaseException:  # The error's own code can raise anything, and the call must still get its reply.
            return errors.dump_text(failed.kind, headline, failed.error)

    def release(self) -> None:
        """Drop the object. As at the end of a program, it lives on while one of its threads holds it."""
        with contextlib.suppress(TypeError):
            self._weak_instance = weakref.ref(self._instance)
        self._instance = None
        if self._weak_instance() is not None:
            gc.collect()

    def finalize(self) -> None:
        """Run the object's `__del__`, even if something still holds the object."""
        instance = self._weak_instance()
        if instance is not None and hasattr(type(instance), "__del__"):
            _kept_until_exit.append(instance)  # A later collection would otherwise run `__del__` again.
            try:
                instance.__del__()
            except Exception:
                traceback.print_exc()


_kept_until_exit: list[Any] = []


def _attribute(found: Any, path: str) -> Any:
    try:
        if "." not in path:
            return getattr(found, path)
        for name in path.split("."):
            found = getattr(found, name)
    except AttributeError as error:
        raise _CallFailed(RemoteAttributeError, "could not be found", error) from None
    return found


def _run_setup(setup: Callable[[], object]) -> None:
    try:
        setup()
    except BaseException as error:
        raise _CallFailed(RemoteError, "did not run, since the setup function raised", error) from None


def _load(body: bytes, buffers: Any) -> Any:
    try:
        return values.load(body, buffers) if buffers else values.load_in_band(body)
    except ValueLostError as error:
        raise _CallFailed(ValueLostError, "did not run", error) from None
    except BaseException as error:
        raise _CallFailed(RemoteDeserializeError, "could not load its arguments in the actor", error) from None


def _exit_error(record: s.CallRecord) -> BaseException | None:
    """Return the exception that ended the caller's `with` block. `__exit__` must run even if that cannot be loaded."""
    if not len(record.body):
        return None
    try:
        error: BaseException = values.load(record.body, record.buffers)[0][0]
    except Exception as cause:
        text = f"the caller's exception could not be loaded in the actor: {errors.summary(cause)}"
        return RemoteDeserializeError.caused_by(text, cause)
    return error


def _dump(result: Any, pickler: Callable[..., values.Pickler]) -> values.Payload:
    try:
        body, buffers = values.dump(result, pickler)
        if project.mapping.is_mirrored:  # A path in the mirror means nothing to the caller.
            body = renaming.replace_in_strings(body, project.mapping.top, "")
        if type(buffers) is values.Attached and buffers.needs:
            body = with_needs(body, needs_of((body, buffers)))
        return body, buffers
    except BaseException as error:
        raise _CallFailed(RemoteSerializeError, "could not pickle its result in the actor", error) from None


def _step(advance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return run_method(advance, args, kwargs)
    except StopIteration:
        return Special(s.END)


async def _async_step(iterator: Any) -> Any:
    return await anext(iterator, Special(s.END))


async def _async_close(generator: Any) -> None:
    await generator.aclose()
