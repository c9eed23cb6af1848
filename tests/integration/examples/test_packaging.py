"""Installed as a user would install it, away from the checkout, it runs the README's first example."""

import json
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.machine import CHECKOUT
from tests.support.ports import free_port


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), text=True, capture_output=True, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}\n{done.stderr}"
    return done.stdout


def wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", source.parent / "dist", source)
    (built,) = (source.parent / "dist").glob("*.whl")
    return built


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for command in (("init",), ("add", "."), (*author, "commit", "--message", "Everything")):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, pytest.param(git_url, marks=pytest.mark.long)])
def test_the_installed_package_runs_the_readmes_first_example(package, machine, tmp_path):
    source, folder = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist"))
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    # It borrows our dependencies. The .pth files among them, one of which leads to the checkout, are not read.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python, xparl = folder / "bin/python", folder / "bin/xparl"
    del machine.env["PYTHONPATH"]
    there = {"env": machine.env, "cwd": machine.project}
    offline = "--no-index", "--no-build-isolation", "--disable-pip-version-check", "--no-cache-dir"
    run(python, "-m", "pip", "install", *offline, "--no-deps", "--ignore-installed", package(source), **there)
    shutil.rmtree(source)

    assert run(python, "-c", "import remote; print(*remote.__path__)", **there) == f"{packages / 'remote'}\n"
    assert {path.name for path in packages.iterdir() if path.is_dir() and "." not in path.name} == {"remote"}
    assert (packages / "remote/py.typed").exists()
    assert files_of(packages / "remote") == files_of(CHECKOUT / "remote")

    example = re.search(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)[1]
    expected = re.findall(r"^\s*print\(.*\)  # (.*)$", example, re.MULTILINE)
    script = machine.write("example.py", example)
    assert expected and run(python, script, **there).splitlines() == expected
    run(xparl, "start", "--host", "127.0.0.1", "--port", free_port(), **there)
    assert run(python, script, **there).splitlines() == expected
    assert json.loads(run(xparl, "status", "--json", **there))["jobs"]
    run(xparl, "stop", **there)


def files_of(package):
    return {path.relative_to(package) for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"}
