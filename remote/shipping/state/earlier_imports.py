"""Working out what a module was at its import, for a module that was imported before `remote`.

The module's code is recovered from its file or its cached bytecode. Its source shows the first values of some globals.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import dis
import functools
import importlib.util
import marshal
import operator
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from remote.calls.pickling.definitions import codes_in
from remote.shipping import imports, project
from remote.shipping.code import script_imports
from remote.shipping.state.snapshots import ATTRIBUTE, ITEM, Steps

_PYC_HEADER_BYTES = 16
_SETTINGS_TYPES = (SimpleNamespace, argparse.Namespace, dict, list, set)
_PATH_MAKERS = (Path, PurePath, os.path.join)
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}


def recover(namespace: dict[str, Any]) -> imports.Imported | None:
    """Return the code that a module runs: that of its file or, if the file was edited since, its cached bytecode."""
    path = os.path.abspath(namespace["__file__"])
    try:
        source, edited_at = Path(path).read_bytes(), os.stat(path).st_mtime_ns
    except OSError:
        return None
    candidates = _candidates(path, source)
    if edited_at > process_start_ns():
        live = _live_outlines(namespace)
        candidates = (code for code in candidates if live <= _outlines(code))
    return imports.Imported(path, source, next(candidates, None))


def _candidates(path: str, source: bytes) -> Iterator[CodeType]:
    with contextlib.suppress(SyntaxError, ValueError):
        yield compile(source, path, "exec", dont_inherit=True)
    with contextlib.suppress(OSError, EOFError, ValueError):
        yield marshal.loads(Path(importlib.util.cache_from_source(path)).read_bytes()[_PYC_HEADER_BYTES:])


def follow_patched_code() -> None:
    """Note the code that IPython's autoreload has put into a module's old functions without importing the module."""
    for name, old in list(imports.running.items()):
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if old.code and (source := Path(old.path).read_bytes()) != old.source:
                code = compile(source, old.path, "exec", dont_inherit=True)
                fresh = _outlines(code) - _outlines(old.code)
                live = _functions(project.namespace_of(sys.modules.get(name)))
                if any(_outline(function.__code__) in fresh for function in live):
                    imports.note_running(name, imports.Imported(old.path, source, code))


def process_start_ns() -> int:
    """Return this process's start in Unix time, a little early. If it is unknown, 0 makes every file count as newer."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return int((booted + ticks / os.sysconf("SC_CLK_TCK") - 0.05) * 1e9)
    except (OSError, AttributeError):
        return 0


def _live_outlines(namespace: dict[str, Any]) -> set[tuple[Any, ...]]:
    if type(namespace.get("__loader__")).__name__ != "SourceFileLoader":  # Another loader may have rewritten the code.
        return set()
    codes = [function.__code__ for function in _functions(namespace)]
    return set().union(*(_outlines(code) for code in codes if code.co_filename == namespace["__file__"]))


def _functions(namespace: dict[str, Any]) -> list[FunctionType]:
    classes = [value for value in namespace.values() if isinstance(value, type)]
    members = [member for cls in classes for member in vars(cls).values()]
    members += [member.__func__ for member in members if type(member) in (staticmethod, classmethod)]
    return [value for value in [*namespace.values(), *members] if type(value) is FunctionType]


def _outlines(code: CodeType) -> set[tuple[Any, ...]]:
    return set(map(_outline, codes_in(code)))


def _outline(code: CodeType) -> tuple[Any, ...]:
    """Return what identifies a function's behaviour, leaving out its line numbers."""
    constants = tuple(constant for constant in code.co_consts if type(constant) is not CodeType)
    return code.co_name, code.co_code, code.co_names, constants


def literal_settings(source: bytes, namespace: dict[str, Any]) -> Iterator[tuple[Steps, Any]]:
    """Yield the values that the source spells out, such as `LR = 0.1`. A different value now is a setting."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return
    yield from _literals(statements, (), namespace)
    mentioned = set(_names_used_at_import(statements))
    for cls in statements:
        if isinstance(cls, ast.ClassDef) and not (cls.decorator_list or cls.bases or cls.name in mentioned):
            yield from _literals(cls.body, ((ATTRIBUTE, cls.name),), namespace)


def _literals(body: list[ast.stmt], steps: Steps, namespace: dict[str, Any]) -> Iterator[tuple[Steps, Any]]:
    mentions = Counter(_names_used_at_import(body))
    for statement in body:
        if not (isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value):
            continue
        target, *others = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        # If the import mentions a name a second time, the import itself may have changed the value.
        if isinstance(target, ast.Name) and not others and mentions[target.id] == 1:
            with contextlib.suppress(Exception):  # The value is computed, so the actor computes it too.
                yield (*steps, (ATTRIBUTE, target.id)), _evaluate(statement.value, namespace)


def assigned_by_script(module: str) -> Iterator[Steps]:
    """Yield the places in the module that the script assigns to, as in `config.LR = ...`, perhaps already."""
    main = project.main_namespace()
    for script in script_imports.script_codes():
        for name, steps in _assigned_places(script):
            if name in main and main[name] is sys.modules[module]:
                yield steps
            elif name in main and (origin := script_imports.origin_of(name, main[name])) and origin[0] == module:
                yield (ATTRIBUTE, origin[1]), *steps


@functools.lru_cache(maxsize=4096)
def _assigned_places(script: CodeType) -> list[tuple[str, Steps]]:
    """For each top-level assignment such as `config.OPTIONS["lr"] = ...`, return the global and the steps from it."""
    found, root = [], ""
    steps: Steps = ()
    for instruction in dis.get_instructions(script):
        operation, argument = instruction.opname, instruction.argval
        if operation in ("LOAD_NAME", "LOAD_GLOBAL"):
            root, steps = argument, ()
        elif operation in ("LOAD_ATTR", "STORE_ATTR"):
            steps += ((ATTRIBUTE, argument),)
        elif operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
            steps += ((ITEM, argument),)
        elif not (operation in ("EXTENDED_ARG", "BINARY_SUBSCR", "STORE_SUBSCR") or instruction.argrepr == "[]"):
            root = ""
        if root and steps and operation in ("STORE_ATTR", "STORE_SUBSCR"):
            found.append((root, steps))
    return found


def _names_used_at_import(nodes: list[Any]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name):
            yield node.id
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield from _names_used_at_import(list(ast.iter_child_nodes(node)))


def _evaluate(expression: ast.expr, namespace: dict[str, Any]) -> Any:
    if isinstance(expression, ast.BinOp):
        operands = _evaluate(expression.left, namespace), _evaluate(expression.right, namespace)
        return _OPERATORS[type(expression.op)](*operands)
    if not isinstance(expression, ast.Call):
        return ast.literal_eval(expression)
    name, *attributes = ast.unparse(expression.func).split(".")
    make: Any = namespace.get(name) or {"dict": dict, "list": list, "set": set}[name]
    make = functools.reduce(getattr, attributes, make)
    if make not in (*_SETTINGS_TYPES, *_PATH_MAKERS) and not _is_passive_dataclass(make):
        raise ValueError("not a literal")
    keywords: dict[Any, Any] = {keyword.arg: _evaluate(keyword.value, namespace) for keyword in expression.keywords}
    return make(*(_evaluate(argument, namespace) for argument in expression.args), **keywords)


def _is_passive_dataclass(cls: Any) -> bool:
    """Whether this is a dataclass whose constructor runs none of the user's code."""
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)) or hasattr(cls, "__post_init__"):
        return False
    return all(field.default_factory in (dataclasses.MISSING, *_SETTINGS_TYPES) for field in dataclasses.fields(cls))
