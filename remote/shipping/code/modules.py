"""The program's modules as the client imported them, in one blob that a worker fetches once for all its actors."""

from __future__ import annotations

import functools
import importlib.util
import io
import linecache
import marshal
import mmap
import os
import sys
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder

import msgspec

from remote.files import bundle
from remote.shipping import imports, packages, project
from remote.shipping.imports import Imported


class Module(msgspec.Struct):
    path: bytes
    source: bytes
    bytecode: bytes
    """Empty if the file was edited before xparl saw the module."""


_decode_catalog = msgspec.msgpack.Decoder(dict[str, msgspec.Raw]).decode
_decode_module = msgspec.msgpack.Decoder(Module).decode
_packed: tuple[dict[str, Imported], str, bytes] | None = None


def module_of(module: Imported) -> Module:
    bytecode = marshal.dumps(module.code) if module.code else b""
    return Module(os.fsencode(project.mapping.home(module.path)), module.source, bytecode)


def pack() -> tuple[dict[str, Imported], str, bytes]:
    """Return the modules that are in the blob, its digest and its bytes. The blob is reused until a module changes."""
    global _packed
    modules = dict(imports.running)
    if _packed is None or list(map(id, _packed[0].values())) != list(map(id, modules.values())):
        inherited = imports.provider.modules if isinstance(imports.provider, Catalog) else {}
        data = msgspec.msgpack.encode(inherited | {name: module_of(module) for name, module in sorted(modules.items())})
        _packed = modules, bundle.digest_of(data), data
    return _packed


@functools.lru_cache(maxsize=1)
def compiled_packages(_module_count: int) -> list[str]:
    """Return the program's top-level packages that have loaded an extension module. The count is the cache's key."""
    tops, found = {name.partition(".")[0] for name in imports.running}, set()
    for name, module in sys.modules.copy().items():
        top = name.partition(".")[0]
        if top in tops and str(project.namespace_of(module).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES)):
            found.add(top)
    return sorted(found)


def places() -> list[str]:
    """Return the folder of each of the program's top-level packages, and the folder that holds each lone module."""
    found = set()
    for name, module in imports.running.copy().items():
        folder = os.path.dirname(project.mapping.home(module.path))
        depth = name.count(".") - (not module.path.endswith("__init__.py"))
        for _ in range(depth):
            folder = os.path.dirname(folder)
        found.add(folder)
    return sorted(found)


class Catalog:
    """Makes an actor's import system run the client's code.

    `blob` is the path of the blob, if there is one. `locate` translates a path of the client's into the actor's. It is
    None in a private folder, where the other finders say where each module lies.
    """

    def __init__(self, blob: bytes, locate: Callable[[str], str] | None, compiled: list[str]) -> None:
        self.modules: dict[str, msgspec.Raw | Module] = {}
        if blob:
            with open(blob, "rb", buffering=0) as file:  # A mapping lets the actor read only the modules it imports.
                self.modules.update(_decode_catalog(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        self._locate, self._compiled, self._own_path = locate, compiled, list(sys.path)
        self._installed = set(packages.current().modules)
        """The top-level modules that come from the worker's installation, even if the client has its own copy."""

    def _get(self, name: str) -> Module | None:
        module = None if name.partition(".")[0] in self._installed else self.modules.get(name)
        return _decode_module(module) if isinstance(module, msgspec.Raw) else module

    def find(self, name: str, search: Callable[[], ModuleSpec | None]) -> ModuleSpec | None:
        """Find a module. `search` asks the other finders."""
        # Extension modules are built for one machine, so the worker's own installation goes first.
        is_compiled = name in self._compiled and name not in self._installed
        installed = PathFinder.find_spec(name, self._own_path) if is_compiled else None
        if installed and installed.loader:
            self._installed.add(name)
            return installed
        module = self._get(name)
        if module is None:
            return search() or self._bare_package(name)
        path = os.fsdecode(module.path)
        if self._locate is None and (found := search()):
            if not project.is_own(name, found.origin):
                self._installed.add(name.partition(".")[0])
            return found
        path = self._locate(path) if self._locate else path
        return importlib.util.spec_from_file_location(name, path, loader=imports.ProjectLoader(name, path))

    def _bare_package(self, name: str) -> ModuleSpec | None:
        """Stand in for a folder without `__init__.py` that the client could find and this process cannot."""
        is_package = any(module.startswith(f"{name}.") for module in self.modules)
        return ModuleSpec(name, None, is_package=True) if is_package else None

    def imported(self, name: str, path: str) -> Imported | None:
        module = self._get(name)
        if module is None:
            return None
        if not module.bytecode:
            raise RuntimeError(
                f"{os.fsdecode(module.path)} was edited after the program imported it and before it imported remote, "
                f"so the code that the program runs cannot be sent. Reload {name}, or import remote first"
            )
        code = marshal.loads(module.bytecode)
        lines = io.StringIO(importlib.util.decode_source(module.source)).readlines()
        for file in (path, code.co_filename):  # Without a modification time, `linecache` never reads the file.
            linecache.cache[file] = len(module.source), None, lines, file
        return Imported(os.fsdecode(module.path), module.source, code)

    def update(self, modules: dict[str, Module]) -> None:
        """Add the modules that the client has imported since, and reload those that it has reloaded."""
        self.modules.update(modules)
        for name, module in modules.items():
            if name in imports.running and name in sys.modules and imports.running[name].source != module.source:
                importlib.reload(sys.modules[name])
