"""Working out, after the fact, what a module was when it was imported, if xparl did not see the import."""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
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

from remote.shipping import imports, project
from remote.shipping.code import script_imports
from remote.shipping.imports import Imported
from remote.shipping.state.snapshots import ATTRIBUTE, Steps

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


def recover(namespace: dict[str, Any]) -> Imported | None:
    """The code that a module runs: its file's or, if that was edited since, that of its cached bytecode."""
    path = os.path.abspath(namespace["__file__"])
    try:
        source, edited_at = Path(path).read_bytes(), os.stat(path).st_mtime_ns
    except OSError:
        return None
    candidates = _candidates(path, source)
    if edited_at > process_start_ns():
        live = {_outline(code) for code in _live_code(namespace)}
        candidates = (code for code in candidates if live <= set(map(_outline, _nested(code))))
    return Imported(path, source, next(candidates, None))


def _candidates(path: str, source: bytes) -> Iterator[CodeType]:
    with contextlib.suppress(SyntaxError, ValueError):
        yield compile(source, path, "exec", dont_inherit=True)
    with contextlib.suppress(OSError, EOFError, ValueError):
        yield marshal.loads(Path(importlib.util.cache_from_source(path)).read_bytes()[_PYC_HEADER_BYTES:])


def follow_patched_code() -> None:
    """IPython's autoreload puts the code of an edited file into the old functions, without importing it again."""
    for name, old in list(imports.running.items()):
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if old.code and (source := Path(old.path).read_bytes()) != old.source:
                code = compile(source, old.path, "exec", dont_inherit=True)
                fresh = set(map(_outline, _nested(code))) - set(map(_outline, _nested(old.code)))
                live = _functions(project.namespace_of(sys.modules.get(name)))
                if any(_outline(function.__code__) in fresh for function in live):
                    imports.running[name] = Imported(old.path, source, code)
                    imports.counts["imports"] += 1


def process_start_ns() -> int:
    """In Unix time, and a little early. Where it cannot be told, every file counts as newer."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return int((booted + ticks / os.sysconf("SC_CLK_TCK") - 0.05) * 1e9)
    except (OSError, AttributeError):
        return 0


def _live_code(namespace: dict[str, Any]) -> Iterator[CodeType]:
    if type(namespace.get("__loader__")).__name__ != "SourceFileLoader":  # another loader may have rewritten it
        return
    for function in _functions(namespace):
        if function.__code__.co_filename == namespace["__file__"]:
            yield from _nested(function.__code__)


def _functions(namespace: dict[str, Any]) -> list[FunctionType]:
    classes = [value for value in namespace.values() if isinstance(value, type)]
    members = [member for cls in classes for member in vars(cls).values()]
    members += [member.__func__ for member in members if type(member) in (staticmethod, classmethod)]
    return [value for value in [*namespace.values(), *members] if type(value) is FunctionType]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _nested(constant)


def _outline(code: CodeType) -> tuple[Any, ...]:
    """What a function does, wherever in its file it stands."""
    constants = tuple(constant for constant in code.co_consts if type(constant) is not CodeType)
    return code.co_name, code.co_code, code.co_names, constants


def literal_settings(source: bytes, namespace: dict[str, Any]) -> Iterator[tuple[Steps, Any]]:
    """The values that the source spells out, such as `LR = 0.1`. Any other value there now is the program's change."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return
    mentions = Counter(_names_used_at_import(statements))
    for name, expression in _assignments(statements):
        if mentions[name] == 1:
            yield from _literal(((ATTRIBUTE, name),), expression, namespace)
    for cls in statements:
        if isinstance(cls, ast.ClassDef) and not (cls.decorator_list or cls.bases or mentions[cls.name]):
            inner = Counter(_names_used_at_import(cls.body))
            for name, expression in _assignments(cls.body):
                if inner[name] == 1:
                    yield from _literal(((ATTRIBUTE, cls.name), (ATTRIBUTE, name)), expression, namespace)


def assigned_by_script(module: str) -> Iterator[Steps]:
    """The places in the module that the script assigns to, as with `config.LR = ...`. It may have done so already."""
    main = project.namespace_of(sys.modules.get("__main__"))
    for name, steps in script_imports.assigned_places():
        if name in main and main[name] is sys.modules[module]:
            yield steps
        elif name in main and (origin := script_imports.origin_of(name, main[name])) and origin[0] == module:
            yield (ATTRIBUTE, origin[1]), *steps


def _assignments(statements: list[ast.stmt]) -> Iterator[tuple[str, ast.expr]]:
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            if len(targets) == 1 and isinstance(targets[0], ast.Name):
                yield targets[0].id, statement.value


def _names_used_at_import(nodes: list[Any]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name):
            yield node.id
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            yield from _names_used_at_import(list(ast.iter_child_nodes(node)))


def _literal(path: Steps, expression: ast.expr, namespace: dict[str, Any]) -> Iterator[tuple[Steps, Any]]:
    try:
        value = _evaluate(expression, namespace)
    except Exception:  # it is computed, so the actor computes it too
        return
    yield path, value


def _evaluate(expression: ast.expr, namespace: dict[str, Any]) -> Any:
    if isinstance(expression, ast.BinOp):
        operands = _evaluate(expression.left, namespace), _evaluate(expression.right, namespace)
        return _OPERATORS[type(expression.op)](*operands)
    if not isinstance(expression, ast.Call):
        return ast.literal_eval(expression)
    name, *attributes = ast.unparse(expression.func).split(".")
    make: Any = namespace.get(name) or {"dict": dict, "list": list, "set": set}[name]
    for attribute in attributes:
        make = getattr(make, attribute)
    if make not in (*_SETTINGS_TYPES, *_PATH_MAKERS) and not _is_passive_dataclass(make):
        raise ValueError("not a literal")
    keywords: dict[Any, Any] = {keyword.arg: _evaluate(keyword.value, namespace) for keyword in expression.keywords}
    return make(*(_evaluate(argument, namespace) for argument in expression.args), **keywords)


def _is_passive_dataclass(cls: Any) -> bool:
    """Making another one runs none of the user's code."""
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)) or hasattr(cls, "__post_init__"):
        return False
    return all(field.default_factory in (dataclasses.MISSING, *_SETTINGS_TYPES) for field in dataclasses.fields(cls))
