"""Create an actor, and the public functions that find, locate, call and destroy one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from remote.client import connect, hosted_actor
from remote.client import handle as handles
from remote.client.actor_definition import ActorDefinition
from remote.client.futures import FutureObject
from remote.client.payloads import pickle_arguments
from remote.options import actor_options as opts
from remote.protocol import messages as m
from remote.system import host
from remote.transport.session import expect

P = ParamSpec("P")
T = TypeVar("T")


def create(cls: type, options: opts.Checked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make an actor of the plain class `cls`, and return its handle. With `if_exists="get"` it may be another's."""
    actor = ActorDefinition(cls, options, args, kwargs, defers=True).request()
    driver = handles.lease_of(actor).driver
    construction, creation = driver.construction, driver.creation
    assert creation
    waits, is_named = driver.interface.wait, creation.spec.name is not None
    try:
        if is_named or creation.spec.detached:
            creation.answered.result()  # so that the name can be looked up, or is refused, right here
        if found := creation.existing:
            return _handle_of(found, cls if found.label == driver.label else None)
        if waits and construction:
            construction.get()
        if driver.call_queue.error and (waits or is_named) and not driver.last_route:
            raise driver.call_queue.error.tell()
    except BaseException as error:
        driver.abandon_construction()
        if not isinstance(error, Exception) or is_named:
            driver.kill("was given up on while it started")
            if isinstance(error, Exception):
                driver.freed.wait(5)  # so that the name is free for the next try
        raise
    return actor


def _handle_of(found: m.Actor, cls: type | None = None) -> Any:
    return handles.new_handle(connect.current_core().lease(found.job, found.label, found.interface, found.route), cls)


def _checked(actor: object, function: str) -> handles.Handle:
    if not isinstance(actor, handles.Handle):
        raise TypeError(f"remote.{function} takes an actor's handle, not {type(actor).__name__}")
    return actor


def destroy(actor: object, force: bool = False) -> None:
    """End the actor after the calls already sent or, with `force`, at once. Returns when its resources are free."""
    handles.destroy(_checked(actor, "destroy"), force)


def get_actor(name: str) -> Any:
    """The handle of this user's live actor of that name. Raises `ValueError` if there is none."""
    if not isinstance(name, str):
        raise TypeError(f"an actor's name is text, not {name!r}")
    client = connect.current_core()
    answer = client.ask(m.FindActor(opts.check({"name": name})["name"]))
    if isinstance(answer, m.Done):
        raise ValueError(f"you have no live actor named {name!r}")
    return _handle_of(expect(answer, m.Actor))


def info(actor: object = None) -> hosted_actor.ActorInfo:
    """Where the actor runs, waiting for it to start if need be. With no argument, the actor that calls this."""
    if actor is None:
        return hosted_actor.own_info()
    lease = handles.lease_of(_checked(actor, "info"))
    route = lease.driver.locate()
    worker = route.worker
    ip = worker.ip if worker.machine == host.machine_id() else host.worker_ip(worker, lease.client.access.address)
    return hosted_actor.ActorInfo(lease.driver.job, worker.hostname, ip, list(route.place.gpus), route.attempt - 1)


def call(method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> FutureObject[T]:
    """Call an actor's method without waiting, in either mode: `remote.call(actor.step, batch)`."""
    actor: Any = getattr(method, "__self__", None)
    if issubclass(type(actor), handles.Handle):
        name = method.__name__
    elif handles.is_handle(method):
        actor, name = method, "__call__"
    else:
        raise TypeError(f"remote.call takes a method of an actor, such as actor.step, not {method!r}")
    return handles.submit(actor, name, pickle_arguments(name, args, kwargs, False))
