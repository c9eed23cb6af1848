"""Creating, finding, calling and ending actors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from remote.client import connect, identity
from remote.client import handle as handles
from remote.client.actor_definition import ActorDefinition
from remote.client.client import Lease
from remote.client.futures import FutureObject
from remote.exceptions import ClusterError
from remote.options import actor_options as opts
from remote.protocol import messages as m
from remote.protocol.records import Group
from remote.system import host
from remote.transport.session import expect

P = ParamSpec("P")
T = TypeVar("T")


def create(cls: type, options: opts.Checked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make an actor of the plain class `cls`, and give its handle."""
    actor = request(cls, options, args, kwargs)
    ref = handles.lease_of(actor).ref
    construction, creation = ref.construction, ref.creation
    assert creation
    try:
        if ref.interface.wait and construction:
            construction.get()
        elif creation.spec.name is not None or creation.spec.detached:
            creation.answered.result()  # so that the name can be looked up, or is refused, right here
        if ref.call_queue.error and (ref.interface.wait or creation.spec.name is not None) and not ref.last_route:
            ref.call_queue.error.told = True
            raise ref.call_queue.error.make()
    except BaseException as error:
        if construction:
            construction._abandon()
        if not isinstance(error, Exception) or creation.spec.name is not None:
            handles.lease_of(actor).client._post(ref.kill, "was given up on while it started")
            if isinstance(error, Exception):
                ref.freed.wait(5)  # its name is free for the next try
        raise
    return actor


def request(
    cls: type, options: opts.Checked, args: tuple[Any, ...], kwargs: dict[str, Any], group: Group | None = None
) -> Any:
    """Ask for an actor and give its handle, without waiting for anything."""
    return ActorDefinition(cls, options, args, kwargs).request(options, group)


def _lease(actor: object, function: str) -> Lease:
    if not handles.is_handle(actor):
        raise TypeError(f"remote.{function} takes an actor's handle, not {type(actor).__name__}")
    return handles.lease_of(actor)  # type: ignore[arg-type]


def destroy(actor: object, force: bool = False) -> None:
    """End the actor after the calls already sent or, with `force`, at once. Returns when its resources are free."""
    if handles.is_handle(actor) and actor.__xparl_lease__.ref.freed.is_set() and not connect.current:  # type: ignore[attr-defined]
        return
    lease = _lease(actor, "destroy")
    ref = lease.ref
    if force:
        if ref.construction:
            ref.construction._abandon()
        lease.client._post(ref.kill, "was destroyed by force")
    else:
        lease.client._post(ref.stop)
    if not identity.is_this_process(ref.job):
        ref.freed.wait()
        lease.client._control.downloader.wait()
        if ref.state.refusal:
            raise ClusterError(f"actor {lease.call_queue.title} cannot be ended: {ref.state.refusal}")


def get_actor(name: str) -> Any:
    """The handle of this user's live actor of that name. Raises `ValueError` if there is none."""
    if not isinstance(name, str):
        raise TypeError(f"an actor's name is text, not {name!r}")
    client = connect.get_global_client()
    answer = client._ask(m.FindActor(opts.check({"name": name})["name"]))
    if isinstance(answer, m.Done):
        raise ValueError(f"you have no live actor named {name!r}")
    found = expect(answer, m.Actor)
    return handles.new_handle(client._lease(found.job, found.label, found.interface, found.route))


def info(actor: object = None) -> identity.ActorInfo:
    """Where the actor runs, waiting for it to start if need be. With no argument, the actor that calls this."""
    if actor is None:
        return identity.own_info()
    lease = _lease(actor, "info")
    route = lease.ref.locate(lease.client._post)
    worker = route.worker
    ip = worker.ip if worker.machine == host.machine_id() else host.worker_ip(worker, lease.client._access.address)
    return identity.ActorInfo(lease.ref.job, worker.hostname, ip, list(route.place.gpus), route.attempt - 1)


def call(method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> FutureObject[T]:
    """Call an actor's method without waiting, in either mode: `remote.call(actor.step, batch)`."""
    actor: Any
    actor, name = (method, "__call__") if handles.is_handle(method) else (getattr(method, "__self__", None), "")
    if not handles.is_handle(actor):
        raise TypeError(f"remote.call takes a method of an actor, such as actor.step, not {method!r}")
    name = name or method.__name__
    return handles.submit(actor, name, handles.arguments(name, args, kwargs))
