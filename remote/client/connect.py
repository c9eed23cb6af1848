"""The process's one client: finding a cluster, connecting, and what becomes of it at a fork and at exit."""

from __future__ import annotations

import atexit
import functools
import importlib
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from remote.access import find_master
from remote.client import identity
from remote.client.embedded import EmbeddedCluster
from remote.client.output import notice
from remote.exceptions import ClusterError
from remote.resources import UNIT, parse_count, parse_duration
from remote.shipping.files.selection import FileSelection, Patterns
from remote.system.host import Address

if TYPE_CHECKING:
    from remote.client.client import Client

_MakeShipment = Callable[[FileSelection | None], FileSelection]
"""Given the one that the program had until now, if any."""

current: Client | None = None
_revive: Callable[[], Client] | None = None
"""In a forked child: makes a client like the parent's."""
_parents: list[Client] = []
_lock = threading.RLock()


def connect(
    master_address: str | None = None,
    distributed_files: Patterns = (),
    *,
    token: str | None = None,
    cpu_num: float | None = None,
    gpu_num: int | None = None,
    show_logs: bool = True,
    setup: Callable[[], object] | None = None,
) -> Client:
    """Join a cluster.

    With no address it uses `XPARL_ADDRESS`, else the cluster that this user runs on this machine, else the one from
    `xparl login`, else a private embedded cluster. `cpu_num` or `gpu_num` asks for an embedded one of that size.
    `distributed_files` names files, folders or globs that a worker needs at once if it does not share this folder.
    `setup()` runs in each new actor, before its class is loaded.
    """
    global current
    if not (setup is None or callable(setup)):
        raise TypeError(f"setup must be a function, not {setup!r}")
    file_selection = functools.partial(FileSelection, distributed_files, setup)
    size = None if cpu_num is None else parse_count(cpu_num, "cpu_num"), _gpu_count(gpu_num)
    sized = size != (None, None)
    if sized and master_address is not None:
        raise ValueError("cpu_num and gpu_num give the size of an embedded cluster, so they cannot go with an address")
    if not isinstance(master_address, str | None):
        raise TypeError(f"connect takes the cluster's address as text, 'HOST:PORT', not {master_address!r}")
    address = None if master_address is None else Address.parse(master_address)
    with _lock:
        if identity.hosted and token is None:
            return get_global_client()  # the user's module may connect at import, and is imported in the actor too
        existing = get_global_client() if current or _revive else None
        if existing and existing._control.state.error:
            end(existing, 0)
            existing = None
        if existing and (existing._embedded and existing._embedded.size == size if sized else not (address or token)):
            return existing._renew(file_selection, show_logs)
        if not sized:
            address = address or (existing._access.address if existing else find_master.default_address())
        if address:
            client = _join(address, token, file_selection, show_logs, existing)
        elif token is not None:
            raise ValueError("a token goes with a cluster's address, and none was given or found")
        else:
            client = _embed(size, file_selection, show_logs)
        if existing and client is not existing:
            notice(f"leaving the cluster at {existing._access.address}")
            end(existing, 10)
        current = client
        _disconnect_at_exit()
        return client


def _gpu_count(gpu_num: int | None) -> int | None:
    if gpu_num is not None and parse_count(gpu_num, "gpu_num") % UNIT:
        raise ValueError(f"gpu_num must be a whole number, not {gpu_num!r}")
    return None if gpu_num is None else int(gpu_num)


def _join(
    address: Address, token: str | None, file_selection: _MakeShipment, show_logs: bool, existing: Client | None
) -> Client:
    if existing and token is None and address.resolved() == existing._access.address:
        return existing._renew(file_selection, show_logs)
    try:
        access, welcome = find_master.sign_in(address, token)
    except ClusterError as error:  # as the public type, and without the frames of the transport
        raise ClusterError(str(error)) from None
    if welcome.role == "worker":
        raise ClusterError("wrong token: a worker's token can only be used to join as a worker")
    if existing and existing._access.token == access.token:
        return existing._renew(file_selection, show_logs)
    client = _new_client(access, file_selection(None), show_logs)
    client._monitor_url = welcome.settings.monitor_url
    page = f"; its page is {client.monitor_url}" if client.monitor_url else ""
    notice(f"connected to the cluster at {address} as {welcome.user}{page}")
    return client


def _embed(size: tuple[int | None, int | None], make_shipment: _MakeShipment, show_logs: bool) -> Client:
    embedded = EmbeddedCluster(*size)
    try:
        file_selection = make_shipment(None)
        importlib.import_module("remote.client.actors")  # most of the client, while we would only wait
        access, ready = embedded.wait_until_ready()
        notice(" ".join([f"started an embedded cluster with {ready.offer}.", *ready.remarks]))
        return _new_client(access, file_selection, show_logs, embedded)
    except BaseException:
        embedded.close()
        raise


def _new_client(*args: Any, **options: Any) -> Client:
    from remote.client.client import Client

    return Client(*args, **options)


def get_global_client() -> Client:
    """The client that `connect` made. In an actor or a forked child, one is made when it is first needed."""
    global current
    if client := current:
        return client
    with _lock:
        if current is None:
            if _revive:
                current = _revive()
            elif identity.hosted and (access := find_master.job_access()):
                current = _new_client(access, _inherited_shipment(), show_logs=True)
            else:
                raise ClusterError("not connected to a cluster: call remote.connect() first")
            _disconnect_at_exit()
        return current


def _inherited_shipment() -> FileSelection:
    file_selection = FileSelection(setup=identity.setup)
    file_selection.patterns, file_selection.inherited = identity.patterns, os.environ["XPARL_JOB_BUNDLE"] or None
    return file_selection


def disconnect(timeout: float | str = 10) -> None:
    """Leave the cluster. Calls under way get `timeout` seconds; then this client's actors end, except detached ones."""
    global _revive
    if client := current:
        end(client, timeout)
    _revive = None


def end(client: Client, timeout: float | str) -> None:
    global current, _revive
    timeout_s = parse_duration(timeout, "timeout")
    with _lock:
        if client._closed or client._io_thread.orphaned:
            return
        try:
            client._close(timeout_s)
        finally:
            if current is client:
                current = _revive = None


def _disconnect_at_exit() -> None:
    atexit.unregister(disconnect)
    atexit.register(disconnect)


def _after_fork() -> None:
    global current, _revive, _lock
    _lock = threading.RLock()
    if parent := current:
        current = None
        _parents.append(parent)  # collecting it here would touch sockets that are the parent's
        parent._io_thread.orphaned = True
        parent._control.release_in_child()
        parent._file_selection.after_fork()
        _revive = lambda: _new_client(  # noqa: E731
            parent._access, parent._file_selection, parent._show_logs, routing=parent._routing
        )


os.register_at_fork(after_in_child=_after_fork)
