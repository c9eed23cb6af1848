"""The user's object: building it, running one call on it, and putting the outcome into a reply."""

from __future__ import annotations

import gc
import sys
import traceback
import weakref
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from remote.client.decorator import let_pickle_find
from remote.exceptions import RemoteAttributeError, RemoteDeserializeError, RemoteError, RemoteSerializeError
from remote.job import reaching
from remote.job.caller import Caller
from remote.job.items import Batch
from remote.wire import chains, failures, host, local, values
from remote.wire import stream as s
from remote.wire.stream import Outgoing, Record
from remote.wire.values import Payload

_NO_ARGUMENTS: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
_CALLS = s.CALL, s.REACH


class Special:
    """An outcome that is not a value."""

    def __init__(self, kind: int, payload: Payload = (b"", ())) -> None:
        self.kind, self.payload = kind, payload


class _Fault(Exception):
    """A call failed, through `error`, before the user's code ran or after it."""

    def __init__(self, kind: type[RemoteError], what: str, error: BaseException) -> None:
        self.kind, self.what, self.error = kind, what, error


class Actor:
    def __init__(self, spawn: local.Spawn, gauge: local.Gauge) -> None:
        self._label, self._job, self.gauge = spawn.label, spawn.job, gauge
        self._instance: Any = None
        self.failure = ""
        """What the constructor raised, if it did. Every call is then answered with that error."""
        self._failure_body = b""

    def load_constructor(self, body: bytes, buffers: Any) -> tuple[Any, ...] | None:
        """The class and its arguments, or None after a failure."""
        try:
            class_body, args, kwargs = values.load(body, buffers)
            return values.load(class_body), args, kwargs
        except BaseException as error:
            self._fail(_Fault(RemoteDeserializeError, "could not load its class or arguments", error))
            return None

    def construct(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            let_pickle_find(cls)
            self._instance = cls(*args, **kwargs)
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self.failure = failures.summary(error.error if type(error) is _Fault else error)
        self._failure_body = self._describe("__init__", error)

    def begin(self, caller: Caller, record: Record) -> Any:
        """Run the call. The result may be a coroutine, which is still to be awaited."""
        kind, name = record.kind, record.name
        if kind == s.CALL:
            method = self._find(name)
            args, kwargs = self._load(record.body, record.buffers) if len(record.body) else _NO_ARGUMENTS
            if name == "__next__":
                return _step(lambda: method(*args, **kwargs))
            return method(*args, **kwargs)
        if kind == s.EACH:
            return self._call_on_each(name, Batch(record, caller.batches))
        if kind == s.GET:
            value = self._find(name)
            return Special(s.CALLABLE) if reaching.stays_to_be_called(value) else value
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
            iterator = caller.iterators.pop(name, None)
            if type(iterator) is AsyncGeneratorType:
                return _async_close(iterator)
            return iterator.close() if type(iterator) is GeneratorType else None
        return None  # CREATE, for an actor that is built

    def _reach(self, caller: Caller, record: Record) -> Any:
        (request, *args), kwargs = self._load(record.body, record.buffers)
        source = reaching.source_of(request, caller.kept) if request.source else self._instance
        if request.action == chains.ATTRIBUTE:
            value = _attribute(source, args[0])
        else:
            value = reaching.perform(request, source, args, kwargs)
        kind, value = reaching.answer(request, record.name, value, caller.kept)
        return value if kind == s.VALUE else Special(kind)

    def _call_on_each(self, name: str, batch: Batch) -> Any:
        try:
            method = self._find(name)
            if batch.shared:
                method = partial(method, self._load(batch.shared, ()))
            for body, buffers in batch.items:
                args, _ = self._load(body, buffers)
                if is_coroutine(result := method(*args)):
                    return self._await_last(name, batch, result)
                if not batch.add(_dump(result)):  # at once, since the next item may change the same object
                    break
        except BaseException as error:
            return Special(s.VALUE, batch.close(self._describe(name, error)))
        return Special(s.VALUE, batch.close())

    async def _await_last(self, name: str, batch: Batch, coroutine: Any) -> Special:
        try:
            batch.add(_dump(await coroutine), last=True)
        except BaseException as error:
            return Special(s.VALUE, batch.close(self._describe(name, error)))
        return Special(s.VALUE, batch.close())

    def succeeded(self, caller: Caller, record: Record, result: Any) -> Outgoing:
        kind = type(result)
        if kind is Special:
            return s.pack(result.kind, record.seq, "", *result.payload)
        if record.kind in _CALLS and (kind in (GeneratorType, AsyncGeneratorType) or record.name == "__iter__"):
            caller.iterators[str(record.seq)] = result
            return s.pack(s.ITERATOR, record.seq)
        try:
            return s.pack(s.VALUE, record.seq, "", *_dump(result))
        except _Fault as fault:
            return self.failed(record, fault)

    def failed(self, record: Record, error: BaseException) -> Outgoing:
        name = record.name if record.kind != s.NEXT else "<generator>"
        return s.pack(s.ERROR, record.seq, "", self._describe(name, error))

    def refusal(self, record: Record) -> Outgoing:
        return s.pack(s.ERROR, record.seq, "", self._failure_body)

    def _find(self, path: str) -> Any:
        return _attribute(self._instance, path)

    def _load(self, body: bytes, buffers: Any) -> Any:
        try:
            return values.load(body, buffers)
        except BaseException as error:
            raise _Fault(RemoteDeserializeError, "could not load its arguments in the actor", error) from None

    def _describe(self, name: str, error: BaseException) -> bytes:
        fault = error if type(error) is _Fault else _Fault(RemoteError, "raised", error)
        joint = " " if fault.kind is RemoteError else ": "
        where = f"(actor {self._job} on {host.hostname()})"
        gist = failures.summary(fault.error).partition("\n")[0]
        headline = f"{self._label}.{name} {fault.what}{joint}{gist} {where}"
        try:
            return failures.dump(fault.kind, headline + _hint(fault.error), fault.error)
        except BaseException:  # the error's own code can raise anything, and the call must still get its reply
            return failures.dump_text(fault.kind, headline, fault.error)

    def dispose(self) -> None:
        """Let go of the object, and see that its `__del__` runs even if one of its threads still holds it."""
        try:
            alive = weakref.ref(self._instance)
        except TypeError:
            self._instance = None
            return
        self._instance = None
        if alive() is not None:
            gc.collect()
        if (instance := alive()) is not None and hasattr(type(instance), "__del__"):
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
        raise _Fault(RemoteAttributeError, "could not be found", error) from None
    return found


def _dump(result: Any) -> Payload:
    try:
        return values.dump(result)
    except BaseException as error:
        raise _Fault(RemoteSerializeError, "could not pickle its result in the actor", error) from None


def _step(advance: Any) -> Any:
    try:
        return advance()
    except StopIteration:
        return Special(s.END)


async def _async_step(iterator: Any) -> Any:
    return await anext(iterator, Special(s.END))


async def _async_close(generator: Any) -> None:
    await generator.aclose()


def _hint(error: BaseException) -> str:
    where = host.hostname()
    if isinstance(error, ModuleNotFoundError):
        return (
            f"\nInstall {error.name} for {sys.executable} on {where} or, if it is your own code, "
            "name it in connect(distributed_files=...)."
        )
    if isinstance(error, FileNotFoundError) and error.filename:
        return f"\nThe actor runs on {where}, in a folder of its own. Ship files with connect(distributed_files=...)."
    return ""
