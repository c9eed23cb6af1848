"""Ordinary programs give the same output, and leave the same files, with the decorator as without it."""

import contextlib
import functools
import os
import re
import shutil
import struct
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.machine import CHECKOUT
from tests.support.places import PLACES, Place, git

PROGRAMS = Path(__file__).with_name("programs")
PLAIN = {"PYTHONPATH": str(Path(__file__).with_name("plain"))}
with_torch = [pytest.mark.long, pytest.mark.skipif(not find_spec("torch"), reason="needs torch")]

RUNS = {
    "files": (PROGRAMS / "files", ["app/main.py"]),
    "paths": (PROGRAMS / "paths", ["main.py"]),
    "imports": (PROGRAMS / "imports", ["main.py"]),
    "state": (PROGRAMS / "state", ["main.py", "--lr", "0.7"]),
    "definitions": (PROGRAMS / "definitions", ["main.py"]),
    "operators": (PROGRAMS / "operators", ["main.py"]),
    "gymnasium": (PROGRAMS / "registered_environment", ["main.py"]),
    "argparse": (CHECKOUT / "examples/training", ["train.py", "--epochs", "2"], ["train.py", "--epochs", "4"]),
    "hydra": (PROGRAMS / "hydra_training", ["train.py", "steps=20"], ["train.py", "steps=40", "optimizer.lr=0.01"]),
}
"""A project, and the command lines that are run in it in turn."""


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda kind: stack.enter_context(contextlib.closing(Place(tmp_path_factory.mktemp(kind), kind)))
        )


@pytest.fixture(scope="module")
def at_home(places):
    return functools.cache(lambda program: outcome(places("embedded"), program, PLAIN))


def outcome(place, program, env=()):
    """What each command printed and how it exited, and the files at the end."""
    source, *commands = RUNS[program]
    folder = shutil.copytree(source, place.project(), dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    git(folder, "init", "--quiet")
    git(folder, "add", ".")
    runs = [
        place.machine.python(*command, cwd=folder, check=False, env={"TRIAL": "7", **dict(env)}) for command in commands
    ]
    assert all("Traceback" not in run.stderr or "on purpose" in run.stderr for run in runs), runs[-1].stderr
    return [run.returncode for run in runs], [lines_of(run.stdout) for run in runs], files_in(folder)


def lines_of(output):
    """An actor's lines have its label, and can come at any point among the client's."""
    labelled = re.compile(r"\(\w+ [0-9a-f]{12}\) (.*)\n")
    return sorted([*labelled.findall(output), *labelled.sub("", output).splitlines()])


def files_in(folder):
    found = {}
    own_path = re.compile(rb"\s+".join(map(re.escape, bytes(folder).split())))  # YAML folds a long one at its space
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder))
        if name.startswith(".git/") or "__pycache__" in name:
            continue
        if "tfevents" in name:  # its name and its records have the time and the host
            found.setdefault(os.path.dirname(name) + "/events", []).extend(scalars_in(path))
        elif path.is_symlink():
            found[name] = os.readlink(path)
        else:
            found[name] = path.stat().st_mode, path.is_file() and own_path.sub(b".", path.read_bytes())
    return found


def scalars_in(path):
    from tensorboard.compat.proto.event_pb2 import Event

    data = path.read_bytes()
    while data:
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[size + 16 :]
        yield from ((event.step, value.tag, value.simple_value) for value in event.summary.value)


@pytest.mark.parametrize("kind", PLACES)
@pytest.mark.parametrize(
    "program", [pytest.param(name, marks=with_torch if name in ("argparse", "hydra") else ()) for name in RUNS]
)
def test_a_program_does_the_same_as_at_home(places, at_home, program, kind):
    expected_codes, expected_lines, expected_files = at_home(program)
    assert all(expected_lines)
    codes, lines, files = outcome(places(kind), program)
    assert lines == expected_lines
    assert files == expected_files
    assert codes == expected_codes
