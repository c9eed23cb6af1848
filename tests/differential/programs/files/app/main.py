"""Reads and writes files in the ways that scripts do. It is run from the folder above."""

import configparser
import glob
import json
import logging
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

import remote

sys.path.append("src")
import kit

PROJECT = Path(__file__).resolve().parents[1]


def read(path):
    return Path(path).read_text()


@remote.remote_class(n_cpu=0)
class Learner:
    def __init__(self):
        self.config = read("config.yaml")
        self.journal = open("journal.txt", "w")  # noqa: SIM115 - it is left for the exit to close

    def run(self, function, *args):
        print(function.__name__, file=self.journal)
        return function(*args)

    def save(self, path, step):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(f"{path}.tmp", "wb") as file:
            np.save(file, np.arange(step))
        os.replace(f"{path}.tmp", path)
        logging.info("saved step %d", step)

    def save_later(self):
        threading.Thread(target=lambda: (time.sleep(0.3), Path("late.txt").write_text("whole"))).start()


def settings():
    parser = configparser.ConfigParser()
    parser.read("train.ini")
    return parser.getfloat("optim", "lr", fallback=0.001), read(Path(__file__).with_name("config.yaml")), kit.defaults()


def survey():
    walked = sorted(os.path.join(top, name) for top, _, names in os.walk("shards") for name in names)
    files = [(str(path), path.stat().st_size) for path in sorted(Path("shards").rglob("*")) if path.is_file()]
    return (
        sorted(glob.glob("shards/*.bin")),
        walked,
        files,
        os.path.getsize("shards/0.bin"),
        os.path.exists("shards/9.bin"),
    )


def load_in_children():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(read, sorted(glob.glob("shards/deep/*.bin")))


def other_programs():
    subprocess.run("wc -c < shards/1.bin > size.txt", shell=True, check=True)
    return subprocess.check_output(["./show.sh"], text=True), subprocess.check_output(["cat", PROJECT / "shards/2.bin"])


def rework():
    Path("old/rewritten.txt").write_text("new")
    with open("old/log.txt", "a") as file:
        print("second", file=file)
    shutil.copytree("old", "copies/old")
    os.mkdir("empty")
    os.symlink("old/log.txt", "latest")
    with sqlite3.connect("runs.db") as database:
        return database.execute("select name from runs").fetchall()


def record(row):
    with open("results.csv", "a") as file:
        print(row, file=file)
    Path(f"out/{row}.json").write_text(json.dumps(row))


class Writer:
    def __init__(self, rows=()):
        self.rows = rows

    def write(self, name):
        return Path("out", name).write_text(read("config.yaml"))

    def step(self, state):
        return self.write(f"shard {self.rows[0]} round {state}")


remote.connect()
logging.basicConfig(filename="train.log", level=logging.INFO, format="%(levelname)s %(message)s")
for name in ("shards/0.bin", "shards/1.bin", "shards/2.bin", "shards/deep/3.bin", "old/rewritten.txt", "old/log.txt"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(f"{name}\n")
with sqlite3.connect("runs.db") as database:
    database.executescript("create table runs (name); insert into runs values ('first')")

learner = Learner()
print(learner.config)
for path in ("runs/a/weights.npy", str(PROJECT / "runs/b/weights.npy")):
    for step in (3, 5):
        logging.info("saving")
        learner.save(path, step)
        print(np.load(path))
for function in (settings, survey, load_in_children, other_programs, rework):
    print(learner.run(function))
learner.run(kit.note, "kept")
for text in "123":
    Path("config.yaml").write_text(text)
    Path(f"fresh/{text}").mkdir(parents=True)
    Path(f"fresh/{text}/data.bin").write_text(text)
    print(learner.run(read, "config.yaml"), learner.run(read, f"fresh/{text}/data.bin"))
os.remove("shards/0.bin")
print(learner.run(os.path.exists, "shards/0.bin"), sorted(learner.run(os.listdir, "shards")))

os.mkdir("out")
with remote.Executor(2, n_cpu=0) as executor:
    list(executor.map(record, range(6)))
    rows = sorted(read("results.csv").split())
    Path("results.csv").write_text(" ".join(rows))
    print(rows, executor.submit(read, "results.csv").result())
with remote.Pool(Writer, 2, n_cpu=0) as pool:
    print(pool.map("write", "abcd"))
for number, rank in enumerate(remote.group(Writer, 2, n_cpu=0)):
    rank.write(f"rank {number}")
rounds = remote.iterate(Writer, [1, 2], 0, combine=max, update=lambda state, _: (state + 1, state), shards=2, n_cpu=0)
print(rounds.state, sorted(os.listdir("out")))

learner.save_later()
raise SystemExit("stopped on purpose")
