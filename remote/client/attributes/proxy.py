"""Proxies for objects inside an actor. Each lives only on the interpreter's stack, for one step of one expression."""

from __future__ import annotations

import io
import itertools
import tempfile
from types import GeneratorType
from typing import Any

from remote.calls import chains as c
from remote.calls import stream as s
from remote.calls.chains import Chain, ChainRequest
from remote.calls.pickling import values
from remote.calls.pickling.values import Payload
from remote.client.futures import AWAITABLE, END, KEPT
from remote.client.io.call_queue import CallQueue
from remote.client.io.iterators import RemoteIterator
from remote.client.payloads import pickle_arguments
from remote.exceptions import RemoteSerializeError

_keys = itertools.count()
_FILES = (io.IOBase, tempfile._TemporaryFileWrapper, tempfile.SpooledTemporaryFile)


class AttributePath:
    """An object in an actor, and the steps that the program has yet to take from it."""

    __slots__ = ("call_queue", "chain", "handle", "held", "key", "path")

    def __init__(self, handle: object, call_queue: CallQueue, chain: Chain = (), path: str = "") -> None:
        """Without a key, the object is the actor's own instance. `handle` keeps the actor alive."""
        self.handle, self.call_queue, self.chain, self.path = handle, call_queue, chain, path
        self.key = ""
        self.held = False
        """Whether the actor may be keeping the object under `key`, and so must be told when it is no longer needed."""

    def attribute(self, name: str) -> Any:
        return self._read(c.ATTRIBUTE, f"{self.path}.{name}", name)

    def item(self, index: Any) -> Any:
        return self._read(c.ITEM, f"{self.path}[...]", index)

    def _read(self, action: str, path: str, which: Any) -> Any:
        # The read of an augmented assignment is followed by a store to the same object.
        return self.act(action, (which,), path=path, rest=self.chain[1:], last_use=self.chain[0].kind not in c.STORES)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A generator cannot be pickled, and these methods would run it to its end anyway.
        if self.chain[0].name in ("extend", "extendleft", "update"):
            args = tuple(list(each) if type(each) is GeneratorType else each for each in args)
        if target := _target_in_caller(self.chain[0].name, args, kwargs):
            return self._call_a_copy(args, kwargs, f"it acts on {target} of the caller's")
        following = self._following(self.path, self.chain[1:])
        try:
            payload = self._payload(c.CALL, following, True, args, kwargs)
        except RemoteSerializeError as error:
            why = str(error)
        else:
            return self._send(payload, following, True)
        return self._call_a_copy(args, kwargs, why)

    def _call_a_copy(self, args: tuple[Any, ...], kwargs: dict[str, Any], why: str) -> Any:
        """Call the method on a local copy, which is as good as the real call if the copy comes out unchanged."""
        method = self.act(c.COPY)
        before = values.dump_whole(method)
        result = method(*args, **kwargs)
        try:
            unchanged = values.dump_whole(method) == before
        except Exception:  # the copy now holds the argument that cannot be pickled
            unchanged = False
        if not unchanged:
            raise TypeError(
                f"{self.path} would change a copy and leave the actor's object as it is, because {why}. "
                "Pass plain data or a path, and return what is to come back"
            )
        return result

    async def awaited(self) -> Any:
        payload = self._payload(c.AWAIT, self._following(self.path, ()), True, (), {})
        self.held = False
        return await self.call_queue.submit(s.REACH, self.path, payload)

    def act(
        self, action: str, args: tuple[Any, ...] = (), path: str = "", rest: Chain = (), last_use: bool = True
    ) -> Any:
        following = self._following(path or self.path, rest)
        return self._send(self._payload(action, following, last_use, args, {}), following, last_use)

    def _following(self, path: str, rest: Chain) -> AttributePath:
        following = AttributePath(self.handle, self.call_queue, rest, path)
        following.key = f"kept {next(_keys)}"
        return following

    def _payload(
        self, action: str, following: AttributePath, last_use: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Payload:
        request = ChainRequest(action, self.key, last_use, following.key, following.chain)
        return pickle_arguments(following.path, (request, *args), kwargs)

    def _send(self, payload: Payload, following: AttributePath, last_use: bool) -> Any:
        following.held = True
        result = self.call_queue.call(s.REACH, following.path, payload)
        self.held = self.held and not last_use
        if result is KEPT:
            return AttributeProxy(following)
        if result is AWAITABLE:
            return following.awaited()
        following.held = False
        if type(result) is RemoteIterator:
            result.handle = self.handle
        return result

    def __del__(self) -> None:
        if self.held and not self.call_queue.io_thread.orphaned:
            self.call_queue.io_thread.callbacks.add(_release, self.call_queue, self.key, self.handle)


def _target_in_caller(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Describe the argument that the call would write to or read from in place, or return "" if it has none."""
    kinds = [type(each) for each in (*args, *kwargs.values())]
    if any(issubclass(kind, _FILES) for kind in kinds):
        return "an open file"
    if any(str(kind.__module__).startswith(("matplotlib.axes", "matplotlib.figure")) for kind in kinds):
        return "a figure"
    targets = (kwargs.get("out"), *(args[:1] if method == "shuffle" else ()))
    return "an array or list" if any(hasattr(type(each), "__setitem__") for each in targets) else ""


def _release(call_queue: CallQueue, key: str, handle: object) -> None:
    """`handle` is passed only to keep the actor alive until then."""
    call_queue.release(key)


class AttributeProxy:
    """A proxy has no attributes of its own, so that even `__dict__` and `__class__` are those of the real object."""

    __slots__ = ("path",)

    def __init__(self, path: AttributePath) -> None:
        object.__setattr__(self, "path", path)

    def __getattribute__(self, name: str) -> Any:
        return _path_of(self).attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        _path_of(self).act(c.SET_ATTRIBUTE, (name, value))

    def __delattr__(self, name: str) -> None:
        _path_of(self).act(c.DELETE_ATTRIBUTE, (name,))

    def __getitem__(self, index: Any) -> Any:
        return _path_of(self).item(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        _path_of(self).act(c.SET_ITEM, (index, value))

    def __delitem__(self, index: Any) -> None:
        _path_of(self).act(c.DELETE_ITEM, (index,))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _path_of(self).call(args, kwargs)

    def __next__(self) -> Any:
        if (item := _path_of(self).act(c.NEXT)) is END:
            raise StopIteration
        return item

    def __enter__(self) -> Any:
        return _path_of(self).act(c.ENTER, last_use=False)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> Any:
        return _path_of(self).act(c.EXIT, (error,))


def _path_of(proxy: AttributeProxy) -> AttributePath:
    path: AttributePath = object.__getattribute__(proxy, "path")
    return path
