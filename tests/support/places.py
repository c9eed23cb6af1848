"""The three places where a program must behave alike: an embedded cluster, a worker with our disk, and a far one."""

import shlex
import subprocess
import sys
import textwrap

from tests.support import hosts
from tests.support.machine import Machine

PLACES = ("embedded", "near", "far")


class Place:
    """A far worker has an empty disk where the projects are. `mounts` are shell commands that give it another view."""

    def __init__(self, folder, kind, mounts=("mount -t tmpfs tmpfs {projects}",)):
        self.kind, self.machine = kind, Machine(folder)
        self.projects, self._count = self.machine.project, 0
        if kind == "near":
            self.machine.start("--cpu_num", 8)
        elif kind == "far":
            hosts.require()
            address = self.machine.start("--cpu_num", 0)
            script = "; ".join([*mounts, 'exec "$@"']).format(projects=shlex.quote(str(self.projects)))
            self.machine.prefix = ["unshare", "--mount", "sh", "-ec", script, "sh"]
            self.machine.xparl("connect", "--address", address, "--cpu_num", 8, "--advertise", "127.0.0.1", cwd="/")
            self.machine.prefix = []

    def project(self, files=()):
        """A new folder, with a space in its name."""
        self._count += 1
        (folder := self.projects / f"project {self._count}").mkdir()
        for name, text in dict(files).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(textwrap.dedent(text))
        return folder

    def run(self, folder, source, *args, **options):
        """The source gets `there(function, *args)`, which calls it in one lasting actor, and some imports."""
        (folder / "main.py").write_text(_PRELUDE + textwrap.dedent(source))
        return self.machine.python("main.py", *args, cwd=folder, **options)

    def close(self):
        self.machine.close()


_PRELUDE = """\
import functools, os, subprocess, sys, time, remote
from pathlib import Path

@remote.remote_class(n_cpu=0)
class Runner:
    def run(self, function, *args):
        return function(*args)

def there(function, *args):
    return runner().run(function, *args)

def error_of(function, *args):
    try:
        function(*args)
    except remote.exceptions.RemoteError as error:
        return error
    raise AssertionError("it did not fail")

runner = functools.cache(lambda: Runner())
remote.connect()
"""


def git(folder, *args):
    subprocess.run(["git", *args], cwd=folder, check=True, stdout=subprocess.DEVNULL, stderr=sys.stderr)
