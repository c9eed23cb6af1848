"""Lets the pickles that an earlier release stored find the functions and classes that have moved since.

A pickle names a function or a class by its module. Checkpoints and the constructors that the master keeps hold such
names, and so do files that users load with plain `pickle`. The import system is the only place that all of these pass,
so the old names are served by a finder. It is the last one, and is therefore asked only when an import would fail.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "client.connection": dict.fromkeys(("connect", "disconnect", "get_global_client"), "client.connect"),
    "client.identity": {"ActorInfo": "client.hosted_actor"},
    "many.checkpoint": {"Result": "parallel.iteration.checkpoint"},
    "many.executor": {"Executor": "parallel.pools.executor"},
    "many.group": {"group": "parallel.group"},
    "many.iterate": {"iterate": "parallel.iteration.iterate"},
    "many.pool": {"Pool": "parallel.pools.pool"},
    "wire.arrays": dict.fromkeys(("_load_arrow", "_load_ndarray", "_load_tensor"), "calls.pickling.arrays"),
    "wire.values": dict.fromkeys(("_fill", "_with_file"), "calls.pickling.values"),
}
"""For each old module below `remote`, the names that pickles take from it, and the module that has each one now."""

# cloudpickle imports `remote.a.b` for any function that uses `remote` and happens to use the words `a` and `b` too.
# Such a module need only exist, so those of the release that are in no row above load as empty.
_GONE_PACKAGES = ("many", "wire")
_GONE_FROM_CLIENT = (
    "actor_ref client control creation dialler interrupts iterators link options pump shipping waiting watch"
)


class _OldModuleFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        top, _, old = name.partition(".")
        package, _, module = old.partition(".")
        is_gone = package in _GONE_PACKAGES or (package == "client" and module in _GONE_FROM_CLIENT.split())
        if top != "remote" or not (is_gone or old in MOVED):
            return None
        return ModuleSpec(name, self, is_package=not module)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, new_module in MOVED.get(module.__name__.removeprefix("remote."), {}).items():
            setattr(module, name, getattr(importlib.import_module(f"remote.{new_module}"), name))


def install() -> None:
    sys.meta_path.append(_OldModuleFinder())
