"""What the main script imports, read from its bytecode: where its names came from, and which imports only register."""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

from remote.calls.pickling import definitions
from remote.shipping import imports, project

_REGISTER_NOTHING = {
    *("jax", "matplotlib", "numpy", "pandas", "pytest", "remote", "scipy", "seaborn", "sklearn", "tensorflow"),
    *("torch", "torch.nn", "torch.nn.functional", "torch.optim", "torchvision", "tqdm", "matplotlib.pyplot"),
}
"""These are slow to import, have no wanted side effect, and are often left in a script that no longer uses them."""
_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_FAST", "STORE_DEREF")

_codes: dict[object, CodeType] = {}


class Statement(NamedTuple):
    module: str
    attribute: str
    """Empty for a plain `import`, and a star for `from module import *`."""
    bound_to: str
    is_global: bool


def script_codes() -> list[CodeType]:
    """Return the code of the script or of a notebook's cells. It is remembered, since it leaves the stack when done."""
    main = project.main_namespace()
    file = main.get("__file__")
    if isinstance(file, str) and project.is_installed(file):
        return []
    if isinstance(cells := main.get("_ih"), list):
        for cell in set(cells) - _codes.keys():
            with contextlib.suppress(SyntaxError, ValueError):
                _codes[cell] = compile(cell, "<cell>", "exec")
        return list(_codes.values())
    frame: FrameType | None = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame:
        if frame.f_globals is main and frame.f_locals is main:
            _codes[id(frame.f_code)] = frame.f_code
        frame = frame.f_back
    return list(_codes.values())


@functools.lru_cache(maxsize=4096)
def _read(script: CodeType) -> tuple[list[Statement], set[str]]:
    """Return the script's import statements, and every name that it reads."""
    statements = []
    used: set[object] = set()
    for code in definitions.codes_in(script):
        module = attribute = ""
        from_list: object = None
        previous: dis.Instruction | None = None
        for instruction in dis.get_instructions(code):
            operation, name = instruction.opname, instruction.argval
            if operation == "EXTENDED_ARG":
                continue
            if operation == "IMPORT_NAME":
                module, attribute, from_list = name, "", previous and previous.argval
                if from_list == ("*",):
                    statements.append(Statement(module, "*", "", True))
            elif operation == "IMPORT_FROM":
                attribute = name if from_list else ""
            elif operation in _STORES and previous and previous.opname.startswith("IMPORT_"):
                statements.append(Statement(module, attribute, name, code is script))
            elif operation.startswith("LOAD_") and operation != "LOAD_CONST":
                used.update(name if isinstance(name, tuple) else [name])
            previous = instruction
    return statements, {name for name in used if isinstance(name, str)}


def _absolute(statement: Statement) -> Statement:
    """Resolve an import that is relative to the script's package, as is possible under `python -m`."""
    package = project.main_namespace().get("__package__")
    while statement.module not in sys.modules and package:
        name = f"{package}.{statement.module}".rstrip(".")
        if name in sys.modules:
            return statement._replace(module=name)
        package = package.rpartition(".")[0]
    return statement


def _statements() -> Iterator[Statement]:
    return (_absolute(statement) for code in script_codes() for statement in _read(code)[0])


def origin_of(name: str, value: object) -> tuple[str, str] | None:
    """Return the program's module from which the script imported this global, and the global's name there."""
    for statement in _statements():
        if statement.is_global and statement.module in imports.running:
            attribute = name if statement.attribute == "*" else statement.bound_to == name and statement.attribute
            if attribute and project.namespace_of(sys.modules.get(statement.module)).get(attribute, name) is value:
                return statement.module, attribute
    return None


def registering_modules() -> list[str]:
    """Return the modules that the script imports and never mentions again. It must want their side effects."""
    return _registering_modules(len(sys.modules), len(script_codes()))


@functools.lru_cache(maxsize=1)
def _registering_modules(_module_count: int, _cell_count: int) -> list[str]:
    used = {name for code in script_codes() for name in _read(code)[1]}
    found = []
    for module, attribute, bound_to, _ in _statements():
        if attribute and isinstance(sys.modules.get(f"{module}.{attribute}"), ModuleType):
            module, attribute = f"{module}.{attribute}", ""
        if attribute:
            unused = module in imports.running and attribute != "*" and bound_to not in used
        elif "." in module and bound_to == module.partition(".")[0]:
            unused = module.rpartition(".")[2] not in used
        else:
            unused = bound_to not in used
        standard = module.partition(".")[0] in (*sys.stdlib_module_names, "remote") and module not in imports.running
        if unused and module in sys.modules and not standard and module not in _REGISTER_NOTHING:
            found.append(module)
    needed = {
        module for module, attribute, name, _ in _statements() if attribute == "*" or (attribute and name in used)
    }
    return [module for module in dict.fromkeys(found) if module not in needed]
