"""Handles: objects that look like an instance of the user's class, and pass everything on to the actor."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import msgspec

from remote.calls import chains
from remote.calls import stream as s
from remote.calls.pickling import values
from remote.calls.pickling.values import Payload
from remote.client import connect, hosted_actor, operators
from remote.client.attributes import lookahead
from remote.client.attributes.proxy import AttributePath
from remote.client.core import ClientCore, Lease
from remote.client.futures import CALLABLE, END, FutureObject
from remote.client.io.actor_driver import ActorDriver
from remote.client.io.iterators import RemoteIterator, StreamFuture
from remote.client.payloads import NOTHING, pickle_arguments, pickled
from remote.client.threads import activity
from remote.exceptions import ClusterError
from remote.protocol.records import Interface, Route
from remote.shipping.state.pickling import CallPickler

_DUNDERS = ("__len__", "__getitem__", "__setitem__", "__delitem__", "__contains__", "__bool__", "__iter__", "__next__")
"""The special methods whose results Python needs at once, so that they wait even with `wait=False`."""
_METHOD_WRAPPERS = (staticmethod, classmethod, functools.partialmethod, functools.singledispatchmethod)

_Description = tuple[str, str, Interface, Route | None]


def _is_dunder(name: str) -> bool:
    return name[:2] == name[-2:] == "__"


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _methods_of(cls: type) -> dict[str, Any]:
    members = {name: member for base in reversed(cls.__mro__[:-1]) for name, member in vars(base).items()}
    return {name: member for name, member in members.items() if _is_method(name, member)}


def _is_method(name: str, member: Any) -> bool:
    if _is_dunder(name) and name not in (*_DUNDERS, "__call__") and name not in operators.NAMES:
        return False
    kind = type(member)
    binds = callable(member) and hasattr(kind, "__get__") and not issubclass(kind, type)
    return binds or issubclass(kind, _METHOD_WRAPPERS)


def interface_of(cls: type, options: dict[str, Any]) -> Interface:
    methods = _methods_of(cls)
    functions = {name: inspect.unwrap(getattr(member, "__func__", member)) for name, member in methods.items()}
    return Interface(
        lineage=tuple(map(qualified_name, cls.__mro__[:-1])),
        methods=tuple(methods),
        generators=tuple(
            name for name, function in functions.items()
            if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        ),
        wait=options.get("wait", True),
        concurrency=options.get("max_concurrency", 1),
        max_restarts=options.get("max_restarts", 0),
    )  # fmt: skip


class Handle:
    """A handle's one attribute has a name that no user would choose, since every other name is the actor's."""

    __slots__ = ("__weakref__", "__xparl_lease__")
    __xparl_lease__: Lease
    _ipython_canary_method_should_not_exist_ = True
    """Tells a notebook not to probe for ways to display the handle, which would wait for a busy actor."""

    def __getattr__(self, name: str) -> Any:
        if _is_dunder(name):
            raise AttributeError(f"a handle has no attribute {name!r}")
        return _read(self, name, sys._getframe().f_back)

    def __setattr__(self, name: str, value: Any) -> None:
        lease_of(self).call_queue.call(s.SET, name, pickled(values.dump, f"the value for {name}", value, CallPickler))

    def __delattr__(self, name: str) -> None:
        lease_of(self).call_queue.call(s.DELETE, name, NOTHING)

    def __eq__(self, other: object) -> bool:
        return is_handle(other) and self.__xparl_lease__.driver.job == other.__xparl_lease__.driver.job  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.__xparl_lease__.driver.job)

    def __repr__(self) -> str:
        return f"<actor {self.__xparl_lease__.call_queue.title}>"

    def __copy__(self) -> Handle:
        return self

    def __deepcopy__(self, _: object) -> Handle:
        return self

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        driver = self.__xparl_lease__.driver
        driver.shared = True
        description = msgspec.msgpack.encode((driver.job, driver.label, driver.interface, driver.route))
        start = driver.deferred_start
        return _load_handle, (description,) if start is None or driver.last_route else (description, start)


def is_handle(thing: object) -> bool:
    return issubclass(type(thing), Handle)


def lease_of(handle: Handle) -> Lease:
    """Return the handle's lease with the current client, which is a new client after a fork or a second `connect`."""
    lease = handle.__xparl_lease__
    if lease.client is not connect.current:
        driver = lease.driver
        lease = connect.current_core().lease(driver.job, driver.label, driver.interface, driver.route)
        object.__setattr__(handle, "__xparl_lease__", lease)
    return lease


def new_handle(lease: Lease, cls: type | None = None) -> Any:
    handle: Handle = object.__new__(_handle_class(lease.driver.label, lease.driver.interface, cls))
    object.__setattr__(handle, "__xparl_lease__", lease)
    return handle


def _load_handle(description: bytes, _deferred_start: object = None) -> Any:
    """Stored pickles name this function, so it must keep its name and module."""
    return new_handle(connect.current_core().lease(*msgspec.msgpack.decode(description, type=_Description)))


def destroy(actor: Handle, force: bool = False) -> None:
    """End the actor after the calls already sent or, with `force`, at once. Returns when its resources are free."""
    if actor.__xparl_lease__.driver.freed.is_set() and not connect.current:
        return
    lease = lease_of(actor)
    end_actor(lease.client, lease.driver, "was destroyed by force" if force else "")


def end_actor(client: ClientCore, driver: ActorDriver, why_killed: str) -> None:
    """End the actor and wait for its resources. Without `why_killed`, the calls already sent run first."""
    if why_killed:
        driver.abandon_construction()
        driver.kill(why_killed)
    else:
        driver.stop()
    if not hosted_actor.is_this_process(driver.job):  # an actor cannot wait for its own end
        with activity.blocked((driver.call_queue,)):
            driver.freed.wait()
        client.wait_for_files()
        if driver.state.refusal:
            raise ClusterError(f"actor {driver.call_queue.title} cannot be ended: {driver.state.refusal}")


# Calls


def submit(handle: Handle, name: str, payload: Payload) -> FutureObject[Any]:
    lease = lease_of(handle)
    if name not in lease.driver.interface.generators:
        return lease.call_queue.submit(s.CALL, name, payload)
    future = lease.call_queue.submit(s.CALL, name, payload, StreamFuture)
    future.handle = handle  # type: ignore[attr-defined]
    return future


def _call(handle: Handle, name: str, payload: Payload) -> Any:
    result = lease_of(handle).call_queue.call(s.CALL, name, payload)
    if type(result) is RemoteIterator:
        result.handle = handle
        if name == "__iter__":
            result.ahead = 1  # the iterator may be the actor itself, whose position must not run ahead
    elif result is END:
        raise StopIteration
    return result


def _read(handle: Handle, path: str, reader: FrameType | None) -> Any:
    """Return a copy of the attribute, or a proxy if the calling code goes straight on to a step that may change it."""
    name = path.rpartition(".")[2]
    chain = lookahead.without_last_reads(lookahead.chain_after(reader, chains.ATTRIBUTE, name))
    if chain and chain[0].kind != chains.CALL:
        value = _own_object(handle).act(chains.ATTRIBUTE, (path,), path, chain)
    elif len(chain) == 2 and chain[1].kind == chains.CHANGING_LOOP and chains.gives_own_parts(name):
        raise chains.changing_loop_error(path)
    else:
        value = lease_of(handle).call_queue.call(s.GET, path, NOTHING)
    return RemoteCallable(handle, path) if value is CALLABLE else value


def _read_item(handle: Handle, index: Any, reader: FrameType | None) -> Any:
    if chain := lookahead.without_last_reads(lookahead.chain_after(reader, chains.ITEM)):
        return _own_object(handle).act(chains.ITEM, (index,), "__getitem__", chain)
    return _call(handle, "__getitem__", pickle_arguments("__getitem__", (index,), {}))


def _own_object(handle: Handle) -> AttributePath:
    return AttributePath(handle, lease_of(handle).call_queue)


class RemoteCallable:
    """An attribute that can be called, such as a model. It and its methods run in the actor."""

    __slots__ = ("__name__", "__self__")

    def __init__(self, handle: Handle, path: str) -> None:
        object.__setattr__(self, "__self__", handle)
        object.__setattr__(self, "__name__", path)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        send = _call if lease_of(self.__self__).driver.interface.wait else submit
        return send(self.__self__, self.__name__, pickle_arguments(self.__name__, args, kwargs, send is _call))

    def __getattr__(self, name: str) -> Any:
        if _is_dunder(name):
            raise AttributeError(f"a remote callable has no attribute {name!r}")
        return _read(self.__self__, f"{self.__name__}.{name}", sys._getframe().f_back)

    def __delattr__(self, name: str) -> None:
        delattr(self.__self__, f"{self.__name__}.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__self__, f"{self.__name__}.{name}", value)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteCallable, (self.__self__, self.__name__)

    def __repr__(self) -> str:
        return f"<callable {self.__name__} of {self.__self__!r}>"


# A class of handles for each class of actors


@functools.lru_cache(maxsize=256)
def _handle_class(label: str, interface: Interface, cls: type | None) -> type[Handle]:
    """Make the class of the handles. `cls`, if this process has it, lends its documentation and signatures."""
    members = _methods_of(cls) if cls else {}
    namespace: dict[str, Any] = {"__slots__": (), "destroy": destroy}
    for name in interface.methods:
        waits = interface.wait or name in _DUNDERS
        namespace[name] = _stub(label, name, _call if waits else submit, members.get(name))
    if cls:
        namespace |= {"__doc__": cls.__doc__, "__module__": cls.__module__, "__class__": property(lambda _: cls)}
        # With these a class asks NumPy to leave `array + instance` to the class's reflected operator.
        if getattr(cls, "__array_ufunc__", True) is None:
            namespace["__array_ufunc__"] = None
        if isinstance(priority := getattr(cls, "__array_priority__", None), int | float):
            namespace["__array_priority__"] = priority
        if hasattr(cls, "destroy") and "destroy" not in members:
            del namespace["destroy"]
    return type(label, (Handle,), namespace)


def _stub(label: str, name: str, send: Callable[[Handle, str, Payload], Any], member: Any) -> Callable[..., Any]:
    waits = send is _call

    def method(self: Handle, /, *args: Any, **kwargs: Any) -> Any:
        return send(self, name, pickle_arguments(name, args, kwargs, waits))

    def item(self: Handle, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return send(self, name, pickle_arguments(name, args, kwargs))
        return _read_item(self, args[0], sys._getframe().f_back)

    if name == "__getitem__":
        method = item
    elif name in operators.NAMES:
        method = operators.forwarder(name, lambda handle: lease_of(handle).call_queue)

    function = getattr(member, "__func__", member)
    method.__name__, method.__qualname__, method.__doc__ = name, f"{label}.{name}", member and function.__doc__
    if inspect.isfunction(inspect.unwrap(function)):
        # A bound method hides its function's first parameter, and a static method has none to spare.
        vars(method)["__wrapped__"] = _with_self(function) if isinstance(member, staticmethod) else function
    return method


def _with_self(function: Callable[..., Any]) -> Callable[..., Any]:
    def proxy() -> None: ...

    signature = inspect.signature(function)
    first = inspect.Parameter("__self", inspect.Parameter.POSITIONAL_ONLY)
    vars(proxy)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
    return proxy
