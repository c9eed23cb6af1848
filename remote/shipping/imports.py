"""The hook in the import system, which `import remote` installs.

The hook keeps the code of the program's own modules as they are imported, since their files may be edited later. It
runs observers around each such import, and actions after the import of a library. In an actor it runs the client's
code instead of the file's. Every process loads this module and `project.py`, so both use only the standard library.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, NamedTuple, Protocol

from remote.shipping import project


class Imported(NamedTuple):
    """One of the program's modules, as it was when it was imported."""

    path: str
    source: bytes
    code: CodeType | None
    """None if the file was edited before xparl saw the module, so that the code that runs is lost."""


class Provider(Protocol):
    """The source of the client's code in an actor. `code/modules.py` implements and explains it."""

    def find(self, name: str, search: Callable[[], ModuleSpec | None]) -> ModuleSpec | None: ...

    def imported(self, name: str, path: str) -> Imported | None: ...


Observer = Callable[[ModuleType], contextlib.AbstractContextManager[object]]

running: dict[str, Imported] = {}
"""The program's own modules, by name."""
counts = {"imports": 0}
"""The count is kept in a dict, so that a `ChangeCheck` can watch it."""
around_import: list[Observer] = []
"""These are entered while one of the program's modules is executed. The first is the outermost."""
provider: Provider | None = None

_after_import: dict[str, list[Callable[[Any], object]]] = {}


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """Call `action(module)` now if the library is imported, and otherwise right after somebody imports it."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _after_import.setdefault(name, []).append(action)


def note_running(name: str, module: Imported) -> None:
    running[name] = module
    counts["imports"] += 1


class ProjectLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        module = provider and provider.imported(fullname, self.path)
        module = module or Imported(self.path, self.get_data(self.path), super().get_code(fullname))
        note_running(fullname, module)
        return module.code

    def exec_module(self, module: ModuleType) -> None:
        with contextlib.ExitStack() as stack:
            for observer in around_import.copy():
                stack.enter_context(observer(module))
            super().exec_module(module)


class _ImportFinder:
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        def search() -> ModuleSpec | None:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if hasattr(finder, "find_spec") and (found := finder.find_spec(name, path, target)):
                    return found
            return None

        spec = provider.find(name, search) if provider else search()
        if spec is None:
            return None
        if type(spec.loader) is SourceFileLoader and project.is_own(name, spec.origin):
            spec.loader = ProjectLoader(name, spec.loader.path)
        if name in _after_import and isinstance(spec.loader, SourceFileLoader):
            _act_after(name, spec.loader)
        return spec


def _act_after(name: str, loader: Any) -> None:
    execute = loader.exec_module

    def execute_and_act(module: ModuleType) -> None:
        del loader.exec_module
        execute(module)
        for action in _after_import.pop(name, ()):
            action(sys.modules[name])

    loader.exec_module = execute_and_act


def unseen_modules() -> list[str]:
    """Return the names of the program's modules that did not come through this hook."""
    files = {name: project.namespace_of(module).get("__file__") for name, module in sys.modules.copy().items()}
    own = (name for name, file in files.items() if name not in running and project.is_own(name, file))
    return [name for name in own if str(files[name]).endswith(".py")]


def install(outermost: Observer) -> None:
    around_import.append(outermost)
    sys.meta_path.insert(0, _ImportFinder())
