"""Connect this process to a cluster, and look after its one client at a fork and at exit."""

from __future__ import annotations

import atexit
import functools
import importlib
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from remote.access import find_master
from remote.client import hosted_actor
from remote.client.embedded import EmbeddedCluster, EmbeddedSize
from remote.client.output import notice
from remote.exceptions import ClusterError
from remote.resources import UNIT, parse_count, parse_custom, parse_duration
from remote.system.host import Address

if TYPE_CHECKING:
    from remote.client.core import ClientCore
    from remote.shipping.files.selection import FileSelection, Patterns

_SelectFiles = Callable[["FileSelection | None"], "FileSelection"]
"""Makes the selection of files to ship, given the one that the program had until now, if any."""

current: ClientCore | None = None
_revive: Callable[[], ClientCore] | None = None
"""In a forked child, the function that makes a client like the parent's."""
_parents: list[ClientCore] = []
_clients: weakref.WeakValueDictionary[ClientCore, Client] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class Client:
    """What `connect` returns. As a context manager it disconnects at the end of the block."""

    def __init__(self, core: ClientCore) -> None:
        self._core = core

    @property
    def client_id(self) -> str:
        """This client's id, as `xparl status` shows it."""
        return self._core.cluster.client_id

    @property
    def actor_num(self) -> int:
        """How many of the actors that this client created have not ended."""
        return sum(1 for driver in self._core.drivers() if driver.creation and not driver.has_ended)

    @property
    def monitor_url(self) -> str | None:
        """This client's page in the cluster's monitor, if the cluster has one."""
        welcome = self._core.cluster.state.master.welcome
        base = welcome.settings.monitor_url if welcome else self._core.monitor_url
        return f"{base}/#/clients/{self.client_id}" if base else None

    def disconnect(self, timeout: float | str = 10) -> None:
        """See `remote.disconnect`."""
        _end(self._core, timeout)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.disconnect()

    def __repr__(self) -> str:
        return f"<xparl client {self.client_id} of {self._core.access.address}>"


def _client_of(core: ClientCore) -> Client:
    return _clients.setdefault(core, Client(core))


def connect(
    master_address: str | None = None,
    distributed_files: Patterns = (),
    *,
    token: str | None = None,
    cpu_num: float | None = None,
    gpu_num: int | None = None,
    resources: Mapping[str, float] | None = None,
    show_logs: bool = True,
    setup: Callable[[], object] | None = None,
) -> Client:
    """Join a cluster.

    With no address it uses `XPARL_ADDRESS`, else the cluster that this user runs on this machine, else the one from
    `xparl login`, else a private embedded cluster. `cpu_num`, `gpu_num` or `resources` asks for an embedded one that
    offers that much. `resources` gives the amounts of custom resources, as in `{"licence": 1}`.
    `distributed_files` names files, folders or globs that a worker needs at once if it does not share this folder.
    `setup()` runs in each new actor, before its class is loaded.
    """
    global current
    if not (setup is None or callable(setup)):
        raise TypeError(f"setup must be a function, not {setup!r}")
    select_files = functools.partial(_select_files, distributed_files, setup)
    size = EmbeddedSize(
        None if cpu_num is None else parse_count(cpu_num, "cpu_num"),
        _gpu_count(gpu_num),
        None if resources is None else parse_custom(resources, "resources"),
    )
    sized = size != EmbeddedSize()
    if sized and master_address is not None:
        raise ValueError("cpu_num, gpu_num and resources describe an embedded cluster, so cannot go with an address")
    if not isinstance(master_address, str | None):
        raise TypeError(f"connect takes the cluster's address as text, 'HOST:PORT', not {master_address!r}")
    address = None if master_address is None else Address.parse(master_address)
    with _lock:
        if hosted_actor.hosted and token is None:
            return get_global_client()  # the user's module may connect at import, and is imported in the actor too
        existing = current_core() if current or _revive else None
        if existing and existing.error:
            _end(existing, 0)
            existing = None
        if existing and (existing.embedded and existing.embedded.size == size if sized else not (address or token)):
            core = existing
        else:
            if not sized:
                address = address or (existing.access.address if existing else find_master.default_address())
            if not address and token is not None:
                raise ValueError("a token goes with a cluster's address, and none was given or found")
            if address:
                core = _join(address, token, select_files, show_logs, existing)
            else:
                core = _embed(size, select_files, show_logs)
        if core is existing:
            core.configure(select_files(core.file_selection), show_logs)
        elif existing:
            notice(f"leaving the cluster at {existing.access.address}")
            _end(existing, 10)
        if core is not existing:
            current = core
            _disconnect_at_exit()
        return _client_of(core)


def _gpu_count(gpu_num: int | None) -> int | None:
    if gpu_num is not None and parse_count(gpu_num, "gpu_num") % UNIT:
        raise ValueError(f"gpu_num must be a whole number, not {gpu_num!r}")
    return None if gpu_num is None else int(gpu_num)


def _join(
    address: Address, token: str | None, select_files: _SelectFiles, show_logs: bool, existing: ClientCore | None
) -> ClientCore:
    """Return `existing` if it is already a client of that cluster with that token."""
    if existing and token is None and address.resolved() == existing.access.address:
        return existing
    try:
        access, welcome = find_master.sign_in(address, token)
    except ClusterError as error:  # raised again as the public type, and without the frames of the transport
        raise ClusterError(str(error)) from None
    if welcome.role == "worker":
        raise ClusterError("wrong token: a worker's token can only be used to join as a worker")
    if existing and existing.access.token == access.token:
        return existing
    core = _new_core(access, select_files(None), show_logs)
    core.monitor_url = welcome.settings.monitor_url
    url = Client(core).monitor_url
    notice(f"connected to the cluster at {address} as {welcome.user}" + (f"; its page is {url}" if url else ""))
    return core


def _embed(size: EmbeddedSize, select_files: _SelectFiles, show_logs: bool) -> ClientCore:
    embedded = EmbeddedCluster(size)
    try:
        file_selection = select_files(None)
        # This loads most of the client during time that would otherwise be spent waiting.
        importlib.import_module("remote.client.actors")
        access, ready = embedded.wait_until_ready()
        notice(" ".join([f"started an embedded cluster with {ready.offer}.", *ready.remarks]))
        return _new_core(access, file_selection, show_logs, embedded)
    except BaseException:
        embedded.close()
        raise


def _select_files(patterns: Patterns, setup: Callable[[], object] | None, old: FileSelection | None) -> FileSelection:
    from remote.shipping.files.selection import FileSelection  # an embedded cluster starts while this is imported

    return FileSelection(patterns, setup, old)


def _new_core(*args: Any, **options: Any) -> ClientCore:
    from remote.client.core import ClientCore  # imported late, so that an embedded cluster can start meanwhile

    return ClientCore(*args, **options)


def get_global_client() -> Client:
    """The client that `connect` made. In an actor or a forked child, one is made when it is first needed."""
    return _client_of(current_core())


def current_core() -> ClientCore:
    """Return the working part of the global client, which is what the rest of the package uses."""
    global current
    if client := current:
        return client
    with _lock:
        if current is None:
            if _revive:
                current = _revive()
            elif hosted_actor.hosted and (access := find_master.job_access()):
                current = _new_core(access, _inherited_files(), show_logs=True)
            else:
                raise ClusterError("not connected to a cluster: call remote.connect() first")
            _disconnect_at_exit()
        return current


def _inherited_files() -> FileSelection:
    file_selection = _select_files((), hosted_actor.setup, None)
    file_selection.patterns, file_selection.inherited = hosted_actor.patterns, os.environ["XPARL_JOB_BUNDLE"] or None
    return file_selection


def disconnect(timeout: float | str = 10) -> None:
    """Leave the cluster. Calls under way get `timeout` seconds; then this client's actors end, except detached ones."""
    global _revive
    if client := current:
        _end(client, timeout)
    _revive = None


def _end(client: ClientCore, timeout: float | str) -> None:
    global current, _revive
    timeout_s = parse_duration(timeout, "timeout")
    with _lock:
        if client.cluster.closed or client.io_thread.orphaned:
            return
        for driver in client.drivers():
            driver.questions.is_leaving = driver.is_owned
        try:
            client.close(timeout_s)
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
        _parents.append(parent)  # collecting the parent's client here would touch the parent's sockets
        parent.io_thread.orphaned = True
        parent.cluster.release_in_child()
        parent.file_selection.after_fork()
        arguments = parent.access, parent.file_selection, parent.show_logs
        _revive = functools.partial(_new_core, *arguments, routing=parent.routing)


os.register_at_fork(after_in_child=_after_fork)
