"""The code follows the actor, however the program is laid out and started."""

import re
import site
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.machine import CHECKOUT


def test_packages_and_files_arrive_in_a_private_folder(machine, tmp_path):
    machine.write("lab/__init__.py", "")
    machine.write("lab/models/__init__.py", "")
    machine.write("lab/models/deep.py", "from ..units import SCALE")
    machine.write("lab/units.py", "SCALE = 3")
    machine.write("configs/run.yaml", "lr: 1")
    machine.write("data/table.csv", "a,b")
    (tmp_path / "beside").mkdir()
    (tmp_path / "beside" / "shared_tools.py").write_text("NAME = 'tools'")
    source = f"""
        import os, sys, remote

        @remote.remote_class(private_folder=True, wait=False)
        class Reader:
            def read(self):
                from lab.models.deep import SCALE
                return SCALE, open("configs/run.yaml").read(), open("data/table.csv").read(), shared_tools.NAME

        remote.connect(distributed_files=["data/*.csv"])
        sys.path.append({str(tmp_path / "beside")!r})
        import shared_tools
        reader = Reader()
        os.rename(sys.path[0], sys.path[0] + "-hidden")
        print(reader.read().get())
    """
    assert machine.script(source, cwd=tmp_path).stdout == "(3, 'lr: 1', 'a,b', 'tools')\n"


def test_a_script_without_a_guard_is_not_run_again_and_its_objects_travel(machine):
    source = """
        import dataclasses, enum, multiprocessing, pickle, threading, remote
        print("top level")
        LOCK, SEEN = threading.Lock(), []

        class Mode(enum.Enum):
            FAST = 1

        @dataclasses.dataclass
        class Result:
            mode: Mode
            squares: list

        def square(x):
            return x * x

        class Base:
            def name(self):
                return "base"

        @remote.remote_class
        class Worker(Base):
            SIZE = 3

            def name(self):
                return super(Worker, self).name(), Worker.SIZE, Worker.helper()

            @staticmethod
            def helper():
                return "static"

            def work(self, mode):
                with LOCK, multiprocessing.get_context("fork").Pool(2) as pool:
                    SEEN.append(mode is Mode.FAST)
                    return Result(mode, pool.map(self.square, range(Worker.SIZE)))

            def square(self, x):
                return square(x)

            def seen(self):
                return SEEN

            def sibling(self):
                return Worker().name()

        class Child(Worker):
            def name(self):
                return "child", *super().name()

        @remote.remote_class
        class Saver:
            def save(self):
                self.step = 7
                return pickle.dumps(self)

        remote.connect()
        assert pickle.loads(Saver().save()).step == 7
        worker = Worker()
        assert worker.work(Mode.FAST) == Result(Mode.FAST, [0, 1, 4])
        assert (worker.seen(), SEEN) == ([True], [])
        assert worker.name() == worker.sibling() == ("base", 3, "static")
        assert Child().name() == ("child", "base", 3, "static")
    """
    result = machine.script(source)
    assert result.stdout == "top level\n" and result.stderr.count("\n") == 1


def test_python_dash_m_with_a_class_from_a_module_that_connects_at_import(machine):
    machine.write("lab/__init__.py", "")
    machine.write(
        "lab/agents.py",
        """
        import pickle, threading, remote
        remote.connect()
        LOCK, STATE = threading.Lock(), {"touched": False}

        class Base:
            def act(self):
                return 1

        @remote.remote_class
        class Agent(Base):
            def act(self):
                with LOCK:
                    twin = pickle.loads(pickle.dumps(self))
                    return super(Agent, self).act(), STATE["touched"], type(twin) is type(self)

        class Explorer(Agent):
            def act(self):
                return "explorer", *super().act()
        """,
    )
    machine.write(
        "lab/train.py",
        """
        import remote
        from . import agents
        agents.STATE["touched"] = "by the script"

        @remote.remote_class
        class Trainer:
            def run(self):
                from .agents import Agent
                return Agent().act()

        print(agents.Agent().act(), agents.Explorer().act(), Trainer().run())
        """,
    )
    assert machine.python("-m", "lab.train").stdout == "{0} ('explorer', 1, 'by the script', True) {0}\n".format(
        (1, "by the script", True)
    )


def test_a_notebook_redefines_its_class_reloads_a_module_and_connects_again(machine):
    cell = """
        import importlib, pathlib, remote
        pathlib.Path("helper.py").write_text("VERSION = {0}" + "#" * {0})
        importlib.reload(importlib.import_module("helper"))
        clients.add(remote.connect())

        @remote.remote_class
        class Model:
            def version(self):
                import helper
                return {0}, helper.VERSION

        models.append(Model())
        print(models[-1].version())
    """
    cells = ["clients, models = set(), []", *(textwrap.dedent(cell.format(version)) for version in (1, 2))]
    result = machine.python("-", input="\n".join([*cells, "print([m.version() for m in models], len(clients))"]))
    assert result.stdout == "(1, 1)\n(2, 2)\n[(1, 2), (2, 2)] 1\n" and result.stderr.count("\n") == 1


def test_an_uncaught_error_shows_the_scripts_own_line_in_the_actor(machine):
    source = """
        import remote

        @remote.remote_class
        class Model:
            def step(self):
                return {}["missing"]

        remote.connect()
        Model().step()
    """
    result = machine.script(source, check=False)
    assert result.returncode == 1
    assert 'main.py", line 7, in step\n    return {}["missing"]\n' in result.stderr.partition("Remote traceback")[2]


@pytest.fixture
def other_python(tmp_path):
    """Makes a virtual environment that also sees this one's packages, and runs `startup` in each of its processes."""

    def make(name, startup=""):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / name], check=True)
        packages = next(Path(tmp_path / name).glob("lib/python*/site-packages"))
        (packages / "outer.pth").write_text("\n".join([str(CHECKOUT), *site.getsitepackages(), "import startup"]))
        (packages / "startup.py").write_text(startup)
        return tmp_path / name / "bin" / "python"

    return make


def test_the_actor_sees_the_packages_of_the_clients_environment(machine, other_python):
    machine.start("--cpu_num", 1)
    python = other_python("venv", "WHERE = 'only here'")
    source = """
        import remote

        @remote.remote_class
        class Reader:
            def read(self):
                import startup
                return startup.WHERE, startup.__file__

        remote.connect()
        print(*Reader().read())
    """
    command = [python, machine.write("main.py", source)]
    shown = subprocess.run(command, env=machine.env, capture_output=True, text=True, check=True).stdout
    assert shown.startswith(f"only here {python.parents[1]}")


def test_another_patch_of_python_works_and_another_minor_is_told_both_versions(machine, other_python):
    # Jobs of these interpreters report a version of their own, since no second Python can be counted on.
    pose = """
import collections, sys
real = sys.version_info
Version = collections.namedtuple("Version", "major minor micro releaselevel serial")
import cloudpickle, msgspec, psutil, zmq
sys.version_info = Version(real[0], real[1] + {}, real[2] + {}, *real[3:])
import remote.system.host
sys.version_info = real
"""
    source = """
        import sys, remote

        @remote.remote_class
        class Adder:
            def add(self):
                return 1 + 1

        remote.connect()
        print(Adder.options(python=sys.argv[1])().add())
        Adder.options(python=sys.argv[2])()
    """
    pythons = other_python("patch", pose.format(0, 1)), other_python("minor", pose.format(1, 0))
    result = machine.script(source, *pythons, check=False)
    last, minor = result.stderr.splitlines()[-1], sys.version_info.minor
    assert result.stdout == "2\n"
    assert re.search(rf"ClusterError.*version mismatch.*Python 3\.{minor}\b.*Python 3\.{minor + 1}\b", last)
