"""A class's name tells which class it is, wherever a reader or a search meets it."""

import ast
from collections import defaultdict
from pathlib import Path

import remote


def test_no_class_name_is_defined_twice():
    package = Path(remote.__file__).parent
    places = defaultdict(list)
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(f"{path.relative_to(package)}:{node.lineno}")
    assert "WorkerManager" in places
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
