"""Jobs with packages of their own, which come from wheels that are built here."""

import os
import sys
from contextlib import closing

import psutil
import pytest

from tests.support import wheels
from tests.support.commands import Commands
from tests.support.machine import Machine
from tests.support.waiting import until, until_gone

OTHER_NUMPY = {
    "numpy/__init__.py": """
        __version__ = "0.1"
        class ndarray: pass
        def geterr(): return {}
        def get_printoptions(): return {}
    """,
    "numpy/random.py": "seed = get_state = set_state = lambda *args, **kwargs: None",
}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    for version in ("1.0", "2.0"):
        wheels.wheel(folder, "tiny", version, requires=["psutil"], scripts=["tiny-tool = tiny:main"])
    wheels.wheel(folder, "numpy", "0.1", OTHER_NUMPY)
    return folder


def variables(index):
    return wheels.no_index(index) | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, index):
    """Two workers of two CPUs share a state folder, and keep no environment that is not in use."""
    env = variables(index) | {"XPARL_PACKAGE_CACHE": "1B"}
    with closing(Machine(tmp_path_factory.mktemp("with space"), env)) as machine:
        machine.start("--cpu_num", 2)
        machine.xparl("connect", "--address", machine.address, "--cpu_num", 2)
        machine.env["XPARL_ADDRESS"] = machine.address
        yield machine


@pytest.fixture
def commands(cluster):
    with closing(Commands(cluster)) as commands:
        yield commands


def test_an_actor_has_its_pins_and_the_next_program_finds_them_cached(machines, index):
    machine = machines("machine", env=variables(index))
    machine.write("helper.py", "SCALE = 1\ndef scaled():\n    import tiny\n    return tiny.VERSION * SCALE")
    source = """
        import importlib.util, subprocess, remote, helper
        helper.SCALE = 2

        @remote.remote_class(packages=["tiny==1.0", "numpy==0.1"], n_cpu=0)
        class Actor:
            def versions(self):
                import numpy, psutil
                tool = subprocess.check_output(["tiny-tool"], text=True).strip()
                return numpy.__version__, helper.scaled(), tool, psutil.__file__
            def nested(self):
                return Actor.options(packages=None)().versions()

        remote.connect(cpu_num=1, gpu_num=0)
        actor = Actor()
        import psutil
        assert actor.versions() == actor.nested() == ("0.1", "1.01.0", "tiny 1.0", psutil.__file__)
        assert not importlib.util.find_spec("tiny")
    """
    assert machine.script(source).stderr.count("+ tiny==1.0") == 1
    assert "installing" not in machine.script(source).stderr


def test_a_pin_wins_over_the_programs_own_copy_and_an_error_has_uvs_message(cluster):
    cluster.write("own/tiny.py", "VERSION = 'own'")
    cluster.write("needs.txt", "tiny==2.0")
    model = """
        import remote, tiny

        @remote.remote_class(packages="needs.txt")
        class Model:
            def version(self):
                return tiny.VERSION
    """
    cluster.write("model.py", model)
    done = cluster.script("""
        import sys
        sys.path.insert(0, "own")
        import remote, tiny, model

        remote.connect()
        actors = [model.Model.options(private_folder=private)() for private in (False, True)]
        print(*[actor.version() for actor in actors], tiny.VERSION)
        try:
            remote.remote_class(packages=["tiny==3.0"])(type("Actor", (), {}))()
        except remote.exceptions.ClusterError as error:
            print(error)
    """)
    assert done.stdout.startswith("2.0 2.0 own\n")
    assert "uv says" in done.stdout and "tiny==3.0" in done.stdout


def test_a_command_gets_python_and_all_scripts_from_the_environment(cluster):
    cluster.write("requirements.txt", "tiny==1.0  # pinned\n")
    cluster.write("test_it.py", "import tiny\ndef test_it(): assert tiny.VERSION == '1.0'")
    line = "tiny-tool && python -c 'import tiny; tiny.main()' && PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest -q test_it.py"
    done = cluster.xparl("run", "--packages", "requirements.txt", "pytest", "--", "sh", "-c", line)
    assert done.stdout.startswith("tiny 1.0\ntiny 1.0\n") and "1 passed" in done.stdout
    assert "+ tiny==1.0" in done.stderr


@pytest.mark.parametrize(
    ("flags", "said"), [(["tiny", "--image", "any"], "cannot be used with --image"), (["tiny=1"], "not a requirement")]
)
def test_a_mistake_in_the_flags_is_refused(cluster, flags, said):
    done = cluster.xparl("submit", "--packages", *flags, "--", "true", check=False)
    assert done.returncode and said in done.stderr and "Traceback" not in done.stderr


def test_jobs_of_two_workers_wait_for_one_build(commands, index, tmp_path):
    build = wheels.HeldBuild(index, "shared", tmp_path)
    argv = sys.executable, "-c", "import shared; shared.main()"
    jobs = [commands.submit(*argv, packages=("shared",)) for _ in range(4)]
    until(build.pids, "the build")
    until(lambda: any("waiting for another job" in commands.output(job, 2) for job in jobs), "the other worker")
    commands.cancel(jobs[-1])
    assert commands.wait(jobs.pop()).state == "cancelled"
    build.release()
    assert [(commands.wait(job).state, commands.output(job)) for job in jobs] == [("succeeded", "shared 1.0\n")] * 3
    assert len(build.pids()) == 1


@pytest.mark.parametrize("end", ["cancelled", "failed"])
def test_a_build_that_is_cut_short_leaves_no_process_and_is_not_used(commands, index, tmp_path, end):
    build = wheels.HeldBuild(index, end, tmp_path)
    job = commands.submit("true", packages=(end,))
    backend = psutil.Process(until(build.pids, "the build")[0])
    uv = backend.parent()
    builder = uv.parent()
    if end == "cancelled":
        commands.cancel(job)
    else:
        builder.kill()
    assert commands.wait(job).state == end
    until_gone([backend, uv, builder])
    build.release()
    assert commands.run("python", "-c", f"import {end}; {end}.main()", packages=(end,)) == f"{end} 1.0\n"
    assert len(build.pids()) == 2


def test_an_environment_stays_in_a_full_cache_only_while_its_job_runs(commands, tmp_path):
    line = f'echo "$VIRTUAL_ENV"; until [ -e {tmp_path}/go ]; do sleep 0.02; done; tiny-tool'
    job = commands.submit("sh", "-c", line, packages=("tiny<2",))
    commands.until_said(job, "\n")
    environment = commands.output(job).strip()
    assert commands.run("tiny-tool", packages=("tiny>1",)) == "tiny 2.0\n"
    (tmp_path / "go").touch()
    assert commands.wait(job).state == "succeeded" and commands.output(job).endswith("tiny 1.0\n")
    commands.run("true", packages=("tiny>1",))
    assert not os.path.exists(environment)


def test_a_functions_client_sees_the_build_while_it_runs(cluster, index, tmp_path):
    build = wheels.HeldBuild(index, "watched", tmp_path)
    source = """
        import remote
        from remote.client.cluster import start_wait
        start_wait._FIRST_WARNING_S = 1.0
        remote.connect()
        assert remote.remote_function(packages=["watched"])(lambda: __import__("watched").VERSION)().get() == "1.0"
    """
    client = cluster.spawn(cluster.write("watching.py", source))
    assert any("installing watched" in line for line in client.stderr)
    build.release()
    rest = client.stderr.read()
    assert client.wait() == 0 and "installing watched" not in rest, rest
