"""Pickles a `multiprocessing` manager's proxies with their key, which only the program's own children inherit."""

from __future__ import annotations

import copy
import functools
import sys
from types import SimpleNamespace
from typing import Any

from remote.calls.pickling import shared_files
from remote.system import host

_PROXY = "a proxy of a multiprocessing manager that does not listen on a network address", "copy.deepcopy(x)"
_ANY_HOST = ("", "0.0.0.0")

_managers: dict[Any, SimpleNamespace] = {}  # What a proxy needs of its manager, by the address in the proxy's token.


def reduce_proxy(proxy: Any, pins: list[Any]) -> Any:
    managers = sys.modules["multiprocessing.managers"]
    rebuild, arguments, *rest = proxy.__reduce__()
    if rebuild is not managers.RebuildProxy:
        return rebuild, arguments, *rest
    if not isinstance(proxy._token.address, tuple):
        shared_files.refuse_if_far(*_PROXY)
    pins.append(proxy)  # The manager drops an object when its last proxy goes.
    registry = (proxy._manager or managers.SyncManager)._registry
    returned = {name for _, _, methods, _ in registry.values() for name in (methods or {}).values()}
    kinds = {name: (None, None, entry[2], entry[3]) for name, entry in registry.items() if name in returned}
    return _load_proxy, (arguments, bytes(proxy._authkey), kinds, host.machine_id(), host.hostname()), *rest


def _load_proxy(arguments: tuple[Any, ...], key: bytes, kinds: dict[str, Any], machine: str, hostname: str) -> Any:
    from multiprocessing.process import AuthenticationString  # type: ignore[attr-defined]

    given = address = arguments[1].address
    if not isinstance(address, tuple):
        shared_files.refuse_if_far(*_PROXY)
        if machine.partition("/")[0] != host.machine_id().partition("/")[0]:
            raise shared_files.SharingError.about(*_PROXY)
    elif machine != host.machine_id():
        if address[0] == "localhost" or address[0].startswith("127."):
            raise shared_files.SharingError.about(*_PROXY)
        if address[0] in _ANY_HOST:
            address = hostname, address[1]
    manager = SimpleNamespace(address=address, _authkey=AuthenticationString(key), _registry=kinds, _state=None)
    _managers[given] = _managers[address] = manager
    try:
        return _rebuilder()(*arguments)
    except (OSError, EOFError) as error:
        raise shared_files.SharingError.about(f"a proxy of the manager at {address}", _PROXY[1]) from error


@functools.cache
def _rebuilder() -> Any:
    """Patch `RebuildProxy` to use the manager's key, since nested proxies come straight from the manager without it."""
    from multiprocessing import managers

    original = vars(managers)["RebuildProxy"]

    @functools.wraps(original)
    def rebuild(make: Any, token: Any, serializer: str, options: dict[str, Any]) -> Any:
        if (manager := _managers.get(token.address)) is None:
            return original(make, token, serializer, options)
        token = copy.copy(token)
        token.address = manager.address
        proxy = original(make, token, serializer, {**options, "authkey": manager._authkey})
        proxy._manager = manager  # A method that returns another proxy looks up that proxy's type here.
        return proxy

    vars(managers)["RebuildProxy"] = rebuild
    return rebuild
