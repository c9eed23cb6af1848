"""An import-linter contract that forbids the use of another package's private names. setup.cfg loads it."""

import ast
from collections import defaultdict
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output


def _is_private(name):
    return name.startswith("_") and not name.endswith("__")


def _is_own(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id in ("self", "cls")


def _defined(node):
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
            return name
        case ast.Attribute(attr=name, ctx=ast.Store()) if _is_own(node):
            return name


def foreign_private_names(root, ignored=()):
    """An attribute is judged by its name alone: it is foreign if only other packages of `root` define that name."""
    trees = {path: ast.parse(path.read_bytes()) for path in sorted(root.rglob("*.py"))}
    packages = {path: path.relative_to(root).parts[0].removesuffix(".py") for path in trees}
    owners = defaultdict(set)
    for path, tree in trees.items():
        for node in ast.walk(tree):
            owners[_defined(node)].add(packages[path])
    found = []
    for path, tree in trees.items():
        for node in ast.walk(tree):
            names = []
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(f"{root.name}."):
                if node.module.split(".")[1] != packages[path]:
                    names = [alias.name for alias in node.names]
            elif isinstance(node, ast.Attribute) and owners[node.attr] and packages[path] not in owners[node.attr]:
                names = [] if _is_own(node) or node.attr in ignored else [node.attr]
            found += [f"{path}:{node.lineno}: {name}" for name in names if _is_private(name)]
    return found


class PrivateNames(Contract):
    ignore_attributes = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose, **_):
        found = foreign_private_names(Path(self.session_options["root_packages"][0]), self.ignore_attributes)
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for use in check.metadata["found"]:
            output.print_error(use, bold=False)
