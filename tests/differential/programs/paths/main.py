"""Paths that pass between the script, its actor and subprocesses."""

import glob
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import remote


@remote.remote_class(n_cpu=0)
class Runner:
    def run(self, function, *args):
        return function(*args)


def train():
    for epoch in range(3):
        Path(f"epoch{epoch}.pt").write_text("x" * (3 - epoch))
        time.sleep(0.03)
    return Path("epoch0.pt").resolve(), os.path.abspath("epoch1.pt")


def cached(value):
    if not os.path.exists("cache.txt"):
        Path("cache.txt").write_text(value)
    return Path("cache.txt").read_text()


def move_link():
    before = os.readlink("latest")
    os.unlink("latest")
    os.symlink("epoch2.pt", "latest")
    return before


def output_of(command):
    return subprocess.check_output(command, shell=isinstance(command, str), text=True).split()


remote.connect()
actor = Runner()
print([os.path.relpath(path) for path in actor.run(train)], max(glob.glob("*.pt"), key=os.path.getmtime))

print(actor.run(cached, "one"))
os.remove("cache.txt")
print(actor.run(cached, "two"))

os.symlink("epoch0.pt", "latest")
print(actor.run(move_link), Path("latest").read_text())

with tempfile.TemporaryDirectory(dir=os.path.dirname(os.getcwd())) as outside:
    actor.run(lambda: Path(outside, "result").write_text("beside the project"))
    print(Path(outside, "result").read_text())

os.mkdir("data")
for number in range(3):
    Path(f"data/{number}.csv").write_text(f"{number}\n")
for command in ("cat data/*.csv", "find data -type f | wc -l", [sys.executable, "count.py"]):
    print(Runner().run(output_of, command))
actor.run(output_of, "echo more >> data/0.csv")
