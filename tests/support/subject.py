"""The actor that the fault tests mistreat. It is copied into a client's project, and shipped from there."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import remote

_DESCENDANTS = """
sleep 1000 & echo $!
(setsid sleep 1000 & echo $!)
trap '' TERM; echo $$; exec sleep 1000
"""


def hold_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def die(how):
    if how == "segfault":
        ctypes.string_at(0)
    os._exit(7)


def await_file(path):
    while not os.path.exists(path):
        time.sleep(0.01)


def note(path, line):
    with open(path, "a") as file:
        print(line, file=file)


@remote.remote_class
class Subject:
    def __init__(self, source=""):
        self.total, self.seen = 0, []
        exec(source, globals(), {"self": self})

    def add(self, amount):
        self.total += amount
        return self.total

    def echo(self, value):
        self.seen.append(value)
        return value

    def run(self, source):
        return eval(source, globals() | {"self": self, "Path": Path, "sys": sys})

    def pid(self):
        return os.getpid()

    def descendants(self):
        """Start a child that ignores SIGTERM, a grandchild, and an orphan in a session of its own. Gives their pids."""
        self.child = subprocess.Popen(["sh", "-c", _DESCENDANTS], stdout=subprocess.PIPE)
        return [int(self.child.stdout.readline()) for _ in range(3)]


def start(*args, **options):
    """A subject whose calls give futures."""
    return Subject.options(wait=False, **options)(*args)


def outcomes(futures):
    """Each call's result, or its error as text."""
    results = remote.gather(futures, return_exceptions=True)
    return [f"{type(each).__name__}: {each}" if isinstance(each, Exception) else each for each in results]


Private = remote.remote_class(private_folder=True)(Subject)
