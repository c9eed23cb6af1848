"""Decorated classes that cannot be imported, as plain cloudpickle and checkpoints copy them to another process."""

import subprocess
import sys
import textwrap

import pytest

CLASSES = """
@remote.remote_class(n_cpu=2)
class Plain:
    def __init__(self, n=1):
        super().__init__()
        self.n = n

    def twin(self):
        return Plain._original(self.n)

@remote.remote_class(n_cpu=2)
class Abstract(abc.ABC, Plain._original):
    def register(self):
        raise AssertionError("loading must not call this")

class Meta(type):
    def __new__(mcs, name, bases, namespace):
        return type.__new__(mcs, name, bases, namespace)

@remote.remote_class(n_cpu=2)
class WithMeta(Plain._original, metaclass=Meta):
    def __init__(self, n=1):
        super(WithMeta, self).__init__(n)

@remote.remote_class(n_cpu=2)
class OldStyle(abc.ABC, Plain._original):
    def __init__(self, n=1):
        super(OldStyle, self).__init__(n)

class Child(Plain):
    def __init__(self, n=1):
        super().__init__(n)

class Grandchild(Child):
    def __init__(self, n=1):
        super().__init__(n)

classes = [Plain, Abstract, WithMeta, OldStyle, Child, Grandchild]
state = [(cls._original(5), cls) for cls in classes]
"""
CHECKS = """
from remote.client.decorator import RemoteClass, options_of
from remote.resources import UNIT
assert [cls.__name__ for _, cls in state] == ["Plain", "Abstract", "WithMeta", "OldStyle", "Child", "Grandchild"]
for instance, cls in state:
    assert type(cls) is RemoteClass and options_of(cls) == {"n_cpu": 2 * UNIT}
    assert type(instance) is cls._original and instance.twin().n == 5 and cls._original(7).n == 7
    assert isinstance(instance, state[0][1])
"""
IMPORTS = "import abc, cloudpickle, pathlib, remote\nfrom remote.parallel.iteration.checkpoint import *\n"
IN_A_FUNCTION = f"def define():{textwrap.indent(CLASSES, '    ')}    return state\nstate = define()\n"


def run(folder, *parts):
    subprocess.run([sys.executable, "-c", "\n".join([IMPORTS, *parts])], cwd=folder, check=True, timeout=60)


@pytest.mark.parametrize("definitions", [CLASSES, IN_A_FUNCTION], ids=["script", "function"])
def test_cloudpickle_copies_a_decorated_class_and_its_local_instance(tmp_path, definitions):
    save = "pathlib.Path('saved').write_bytes(cloudpickle.dumps(state))"
    load = "state = cloudpickle.loads(pathlib.Path('saved').read_bytes())"
    run(tmp_path, definitions, save, "first = state[0][1]", load, "assert state[0][1] is first", CHECKS)
    run(tmp_path, load, CHECKS)


def test_a_checkpoint_holds_a_decorated_class_that_was_defined_in_a_function(tmp_path):
    run(tmp_path, IN_A_FUNCTION, "Checkpoint('saved').save('data', Result(state, 0, 1, False))")
    run(tmp_path, "store = Checkpoint('saved')", "store.open()", "state = store.resume('data').state", CHECKS)
