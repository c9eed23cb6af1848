"""The user's object: building it, running one call on it, and putting the outcome into a reply."""

from __future__ import annotations

import contextlib
import gc
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from remote.calls import chains
from remote.calls import stream as s
from remote.calls.pickling import errors, renaming, values
from remote.calls.pickling.values import Payload
from remote.calls.stream import CallRecord, Outgoing
from remote.client.decorator import let_pickle_find
from remote.exceptions import RemoteAttributeError, RemoteDeserializeError, RemoteError, RemoteSerializeError
from remote.job.actor import attribute_access, error_hints
from remote.job.actor.caller import Caller
from remote.job.actor.pool_batch import Batch
from remote.job.actor.program import ClientProgram, Constructor
from remote.job_protocol import messages as job_messages
from remote.shipping import project
from remote.system import host

_NO_ARGUMENTS: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
_NUMBERS = frozenset({type(None), bool, int, float})
_BARE_BYTES = 100
"""Arguments this short refer to nothing that their sender must be asked for."""
_CALLS = s.CALL, s.REACH


class Special:
    """An outcome that is not a value."""

    def __init__(self, kind: int, payload: Payload = (b"", ())) -> None:
        self.kind, self.payload = kind, payload


class _CallFailed(Exception):
    """A call failed, through `error`, before the user's code ran or after it."""

    def __init__(self, kind: type[RemoteError], what: str, error: BaseException) -> None:
        self.kind, self.what, self.error = kind, what, error


class ActorInstance:
    def __init__(self, spawn: job_messages.Spawn, gauge: job_messages.Gauge, program: ClientProgram) -> None:
        self._label, self._job, self.gauge, self.program = spawn.label, spawn.job, gauge, program
        self._instance: Any = None
        self._remains: Callable[[], Any] = lambda: None
        self.error = ""
        """What the constructor raised, if it did. Every call is then answered with that error."""
        self._error_body = b""

    def load_constructor(self, body: bytes, buffers: Any, number: str) -> Constructor | None:
        """The class and its arguments, or None after a failure."""

        def run_setup(setup: Callable[[], object]) -> None:
            try:
                setup()
            except BaseException as error:
                raise _CallFailed(RemoteError, "did not run, since the setup function raised", error) from None

        try:
            return self.program.load(body, buffers, number, run_setup)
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

    def begin(self, caller: Caller, record: CallRecord) -> Any:
        """Run the call. The result may be a coroutine, which is still to be awaited."""
        kind, name, program = record.kind, record.name, self.program
        if error := caller.update_error or program.replay.error:
            caller.update_error = None
            raise _CallFailed(RemoteDeserializeError, "could not load the program's state in the actor", error)
        if program.write_back:
            program.write_back.mirror.expire()
        if len(record.body) > _BARE_BYTES:
            program.serve(caller)
        if kind == s.CALL:
            method = self._find(name)
            args, kwargs = self._load(record.body, record.buffers) if len(record.body) else _NO_ARGUMENTS
            if name == "__next__":
                return _step(lambda: method(*args, **kwargs))
            return method(*args, **kwargs)
        if kind == s.EACH:
            return self._call_on_each(caller, name, Batch(record, caller.batches))
        if kind == s.GET:
            value = self._find(name)
            return Special(s.CALLABLE) if attribute_access.stays_to_be_called(value) else value
        if kind == s.REACH:
            return self._reach(caller, record)
        if kind in (s.SET, s.DELETE):
            path, _, last = name.rpartition(".")
            owner = self._find(path) if path else self._instance
            if kind == s.SET:
                return setattr(owner, last, self._load(record.body, record.buffers))
            return delattr(owner, last)
        if kind == s.NEXT:
            if (iterator := caller.iterators.get(name)) is None:  # to end it here would pass for its true end
                raise RuntimeError("the rest of this stream is lost, since the actor restarted or the link to it broke")
            return _async_step(iterator) if hasattr(iterator, "__anext__") else _step(iterator.__next__)
        if kind == s.CLOSE:
            caller.kept.pop(name, None)
            caller.iterator_methods.pop(name, None)
            iterator = caller.iterators.pop(name, None)
            if type(iterator) is AsyncGeneratorType:
                return _async_close(iterator)
            return iterator.close() if type(iterator) is GeneratorType else None
        return None  # CREATE, for an actor that is built

    def _reach(self, caller: Caller, record: CallRecord) -> Any:
        (request, *args), kwargs = self._load(record.body, record.buffers)
        source = attribute_access.source_of(request, caller.kept) if request.source else self._instance
        if request.action == chains.ATTRIBUTE:
            value = _attribute(source, args[0])
        else:
            value = attribute_access.perform(request, source, args, kwargs)
        kind, value = attribute_access.answer(request, record.name, value, caller.kept)
        return value if kind == s.VALUE else Special(kind)

    def _call_on_each(self, caller: Caller, name: str, batch: Batch) -> Any:
        pickler = self.program.pickler_for(caller, shares=True)
        try:
            method = self._find(name)
            if batch.shared:
                method = partial(method, self._load(batch.shared, ()))
            for body, buffers in batch.items:
                args, _ = self._load(body, buffers)
                if is_coroutine(result := method(*args)):
                    return self._await_last(caller, name, batch, result)
                if self.program.write_back:
                    self._deliver(caller)
                if not batch.add(_dump(result, pickler)):  # at once, since the next item may change the same object
                    break
        except BaseException as error:
            return Special(s.VALUE, batch.close(self._describe(name, error)))
        return Special(s.VALUE, batch.close())

    async def _await_last(self, caller: Caller, name: str, batch: Batch, coroutine: Any) -> Special:
        try:
            result = await coroutine
            self._deliver(caller)
            batch.add(_dump(result, self.program.pickler_for(caller, shares=True)), last=True)
        except BaseException as error:
            return Special(s.VALUE, batch.close(self._describe(name, error)))
        return Special(s.VALUE, batch.close())

    def succeeded(self, caller: Caller, record: CallRecord, result: Any) -> Outgoing:
        kind = type(result)
        if self.program.write_back:
            try:
                self._deliver(caller)
            except _CallFailed as error:
                return self.failed(record, error)
        if kind is Special:
            return s.pack(result.kind, record.seq, "", *result.payload)
        if record.kind in _CALLS and (kind in (GeneratorType, AsyncGeneratorType) or record.name == "__iter__"):
            caller.iterators[str(record.seq)], caller.iterator_methods[str(record.seq)] = result, record.name
            return s.pack(s.ITERATOR, record.seq)
        try:
            if kind in _NUMBERS:
                return s.pack(s.VALUE, record.seq, "", *values.dump(result))
            pickler = self.program.pickler_for(caller, shares=record.kind != s.GET)  # an attribute is read as a copy
            return s.pack(s.VALUE, record.seq, "", *_dump(result, pickler))
        except _CallFailed as error:
            return self.failed(record, error)

    def failed(self, record: CallRecord, error: BaseException) -> Outgoing:
        name = record.name if record.kind != s.NEXT else "<generator>"
        return s.pack(s.ERROR, record.seq, "", self._describe(name, error))

    def refusal(self, record: CallRecord) -> Outgoing:
        return s.pack(s.ERROR, record.seq, "", self._error_body)

    def _deliver(self, caller: Caller | None) -> None:
        try:
            if self.program.write_back:
                self.program.write_back.deliver(caller)
        except Exception as error:
            what = f"wrote files that could not be brought home (`xparl fetch {self._job}` still has them)"
            raise _CallFailed(RemoteError, what, error) from None

    def _find(self, path: str) -> Any:
        return _attribute(self._instance, path)

    def _load(self, body: bytes, buffers: Any) -> Any:
        try:
            return values.load(body, buffers)
        except BaseException as error:
            raise _CallFailed(RemoteDeserializeError, "could not load its arguments in the actor", error) from None

    def _describe(self, name: str, error: BaseException) -> bytes:
        with contextlib.suppress(_CallFailed):  # a call that fails may have saved its work first
            self._deliver(None)
        failed = error if type(error) is _CallFailed else _CallFailed(RemoteError, "raised", error)
        joint = " " if failed.what.endswith("raised") else ": "
        where = f"(actor {self._job} on {host.hostname()})"
        gist = errors.summary(failed.error).partition("\n")[0]
        headline = f"{self._label}.{name} {failed.what}{joint}{gist} {where}"
        try:
            return errors.dump(failed.kind, headline + error_hints.for_error(failed.error), failed.error)
        except BaseException:  # the error's own code can raise anything, and the call must still get its reply
            return errors.dump_text(failed.kind, headline, failed.error)

    def let_go(self) -> None:
        """As at the end of a program, the object lives on while one of its threads holds it."""
        with contextlib.suppress(TypeError):
            self._remains = weakref.ref(self._instance)
        self._instance = None
        if self._remains() is not None:
            gc.collect()

    def finalize(self) -> None:
        """See that its `__del__` runs, whatever still holds it."""
        if (instance := self._remains()) is not None and hasattr(type(instance), "__del__"):
            _kept_until_exit.append(instance)
            try:
                instance.__del__()
            except Exception:
                traceback.print_exc()


_kept_until_exit: list[Any] = []


def is_coroutine(result: Any) -> bool:
    return type(result) is CoroutineType


def _attribute(found: Any, path: str) -> Any:
    try:
        for name in path.split("."):
            found = getattr(found, name)
    except AttributeError as error:
        raise _CallFailed(RemoteAttributeError, "could not be found", error) from None
    return found


def _dump(result: Any, pickler: Callable[..., values.Pickler]) -> Payload:
    try:
        body, buffers = values.dump(result, pickler)
        if project.mapping.is_mirrored:  # a path in the mirror means nothing to the caller
            body = renaming.replace_in_strings(body, project.mapping.top, "")
        return body, buffers
    except BaseException as error:
        raise _CallFailed(RemoteSerializeError, "could not pickle its result in the actor", error) from None


def _step(advance: Any) -> Any:
    try:
        return advance()
    except StopIteration:
        return Special(s.END)


async def _async_step(iterator: Any) -> Any:
    return await anext(iterator, Special(s.END))


async def _async_close(generator: Any) -> None:
    await generator.aclose()
