"""Made samples/ with the release. Never make them anew: a later release gets a folder of its own.

    PYTHONPATH=COPY_OF_THE_RELEASE unshare --user --map-root-user --uts python make_samples.py

It takes a virtual environment with torch, and a C compiler. The tokens open no cluster but the one made here.
"""

import gzip
import json
import os
import runpy
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).resolve().parent
TOP = Path("/tmp/xparl-sample")
OUT, PROJECT, PYTHON = TOP / "out", TOP / "project", TOP / "venv/bin/python"
ADDRESS = "127.0.0.1:9006"
STATE = TOP / "home/hosts/sample/9006"
ENV = {
    "PATH": "/usr/bin:/bin",
    "USER": "olga",
    "PYTHONHOME": str(TOP / "python"),
    "PYTHONPATH": str(TOP / "release"),
    "XPARL_HOME": str(TOP / "home"),
    "XPARL_ENGINE": "none",
}

PROGRAM = """
import pickle
from pathlib import Path
import cloudpickle, pyarrow.parquet
from remote.wire import values

def keep(name, body):
    Path("../out/pickles", name).write_bytes(body)

remote.connect("127.0.0.1:9006")
lasting = dict(detached=True, max_restarts=5, n_cpu=0.25)
counter = library.Counter.options(name="counter", **lasting)(10)
try:
    counter.add("text")
except remote.exceptions.RemoteError as raised:
    error = raised

pyarrow.parquet.write_table(data("table"), "rows.parquet")
for kind in ("array", "objects", "table", "parquet", "tensors"):
    run(kind, kind)
given = dict(error=error, info=remote.info(counter), result=run("array"), names=public_names())
handles = dict(counter=counter, length=counter.length)
plain = dict(arrays=arrays(), tables=tables(), instances=instances(), point=Point(1, 2), colour=Colour.RED)
named = dict(function=triple, classes=[Model, library.Counter])
for name, state in dict(state=plain | named | given, handles=handles, code=lambda number: FACTOR + number).items():
    run(name, update=lambda *_: (state, True))

keep("instances.pickle", pickle.dumps(instances()))
keep("instances.cloudpickle", cloudpickle.dumps(instances()[2:]))  # it fails on a script's decorated class
keep("handles.pickle", pickle.dumps(handles))
keep("handles.cloudpickle", cloudpickle.dumps(handles))
keep("given.pickle", pickle.dumps(given))
keep("data.arguments", values.dump_whole((arrays(), tables())))
keep("tensors.arguments", values.dump_whole(tensors()))

keeper = Keeper.options(name="keeper", max_concurrency=2, env={"SEED": "1"}, **lasting)(
    arrays(), tables=tables(), instances=instances(), point=Point(1, 2), colour=Colour.RED, function=triple,
    closure=(lambda step: lambda number: number + step)(5), by_chance=names_modules_by_chance, Model=Model,
    Counter=library.Counter, Doubler=library.Doubler, **handles, **given,
)
assert keeper.greet() == "base 6"
assert keeper.evaluate("__import__('remote').__file__").startswith("/tmp/xparl-sample/release/")
"""

# What no cluster on one machine would store
BY_HAND = """
from pathlib import Path
import msgspec
from remote import home
from remote.launch.berth import Berth
from remote.launch.orders import Ticket
from remote.master.fair_share import Usage
from remote.master.job import Job
from remote.master.store import Store
from remote.resources import Resources
from remote.wire.records import *
from remote.worker.options import WorkerOptions

def whole(record):
    for field in msgspec.structs.fields(record):
        value = getattr(record, field.name)
        assert value != field.default, field
        for part in value if isinstance(value, tuple) else [value]:
            if isinstance(part, msgspec.Struct):
                whole(part)
    return record

spec = JobSpec(
    "job", "label", Resources(1, 2, 3, 4, "a40", "node", True, "low"),
    Interface(("main.A",), ("step", "stream"), ("stream",), False, 2, 3), "name", True, Group("group", 4, 1, 2), 60.0,
    True, b"/opt/python", True, "3.11", ((b"A", b"1"),), b"/data", "a" * 64, "b" * 64,
    Command((b"run", b"x"), b"x", "c" * 64, 90.0, 2, ("other",), "image", "data", True),
)
job = Job(
    spec, "ann", "client", "program", 1.0, "running", 3, Grant("worker", 1, 4, (CardShare("GPU-0", 2, 3, 5),), "low"),
    "node", "storage", Place(7, 8, b"/run/a", (1,), False, 5.0, 9), Ending("preempted", "gave way", 1, 9, "oops", 6),
    2, "was cancelled", 2.0, 3.0, 4, 1, "copy", 1, "worker", True, 6, 1.5, 0.5,
)
worker = WorkerSpec(
    "worker", "node", 1, 2, 3, (Card(1, "GPU-0", "A40", 48),), 4, "127.0.0.2", 5, b"k" * 32, "machine", True, "storage",
    "0.1.0", "3.11", "podman", "slurm:1", 6.0, 7.0,
)
store = Store(Path("../out/every_field.db"))
store.commit({
    ("principals", "ann"): whole(Principal("ann", "user", (b"k" * 32,), True)),
    ("workers", "worker"): whole(worker),
    ("jobs", "job"): whole(job),
    ("usage", "ann"): whole(Usage("ann", 1.0, 2.0)),
})
store.close()

berth = Berth("launch")
berth.open(home.Daemon("launcher", "127.0.0.1:9006", 1234, "boot", 5))
berth.script("first", Ticket("127.0.0.1:9006", "token", WorkerOptions(cpu=20_000, preload=("json",)), b"/local", True))
"""


def python(*args, env=(), cwd=PROJECT, **options):
    command = [PYTHON, *map(str, args)]
    done = subprocess.run(command, env=ENV | dict(env), cwd=cwd, check=True, text=True, stdout=-1, **options)
    return done.stdout.strip()


def xparl(*args, **options):
    return python("-m", "remote", *args, **options)


def submit(name, source, *flags, **options):
    return xparl("submit", "--name", name, *flags, "--", "sh", "-c", source, **options)


def jobs():
    return {job["item"] or job["name"]: job for job in json.loads(xparl("queue", "--all", "--json"))}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def pids(role):
    return [json.loads(path.read_text())["pid"] for path in STATE.parent.glob(f"daemons/{role}-*.json")]


def start_worker(*command):
    gpus = runpy.run_path(str(HERE.parents[1] / "support/gpus.py"))
    cards = gpus["Gpus"](TOP / command[0], [gpus["Card"]()])
    xparl(*command, "--gpu_num", 1, "--port_range", "9200-9299", env=cards.env)


def fill_the_drop_folder():
    """One input has its result. The other's job ends while nobody watches."""
    folder, gate = TOP / "drop/ann", TOP / "gate"
    folder.mkdir(parents=True)
    (folder / "done.in").write_text("echo done; echo 1 > table.txt\n")
    (folder / "late.in").write_text(f"echo early; until [ -e {gate} ]; do sleep 0.1; done; echo late | tee table.txt\n")
    command = [PYTHON, "-m", "remote", "watch", folder.parent, "--pattern", "*.in", "--settle", "0.1", "--", "sh", "{}"]
    with subprocess.Popen(command, env=ENV, cwd=PROJECT) as watcher:
        try:
            until(lambda: (folder / "done.out").exists() and any(TOP.glob("drop/.xparl/output/*.spool")))
            time.sleep(1)
        finally:
            watcher.kill()
    gate.touch()
    until(lambda: jobs()["late.in"]["state"] == "succeeded")


def use_a_cluster():
    start_worker("start", "--host", "127.0.0.1", "--port", 9006, "--cpu_num", 4, "--worker_timeout", 4)
    (first,) = pids("worker")
    assert all(Path(f"/proc/{pid}/cwd").resolve() == TOP / "release" for pid in pids("*"))
    token = xparl("token", "add", "ann")
    (OUT / "worker.token").write_text(xparl("token", "add", "node", "--worker"))
    (OUT / "revoked.token").write_text(xparl("token", "add", "bob"))
    xparl("token", "revoke", "bob")
    ann = {"XPARL_HOME": str(TOP / "ann")}
    xparl("login", ADDRESS, input=token, env=ann)
    (OUT / "monitor.key").write_text(xparl("monitor", env=ann).rpartition("key=")[2])

    (PROJECT / "input.txt").write_text("shipped\n")
    shipped = "--files", "input.txt"
    submit("wrote", "echo out; echo err >&2; mkdir deep; tr a-z A-Z < input.txt > deep/result.txt", *shipped, env=ann)
    submit("failed", "echo attempt $XPARL_ATTEMPT; exit 3", "--retries", 1, "--n_gpu", 1, *shipped)
    fill_the_drop_folder()
    (PROJECT / "main.py").write_text((HERE / "script.py").read_text() + PROGRAM)
    print(python("main.py"))

    start_worker("connect", "--cpu_num", 0)
    os.kill(first, signal.SIGKILL)  # the actors now wait for their restart
    until(lambda: jobs()["keeper"]["state"] == "queued")
    submit("on-card", "sleep 600", "--n_gpu", 0.5, "--gpu_memory", "8GiB", "--priority", "high", *shipped)
    submit("cancelled", "true", *shipped)
    xparl("cancel", "cancelled")
    submit("queued", "cat input.txt; echo $GIVEN", "--env", "GIVEN=given", "--time_limit", "1h", *shipped)
    submit("after", "echo $INHERITED; pwd", "--after", "queued", env={"INHERITED": "inherited"}, cwd="/")
    until(lambda: jobs()["on-card"]["pid"])
    time.sleep(11)  # for the monitor's next look
    (OUT / "queue.json").write_text(json.dumps(jobs()) + "\n")

    shutil.copytree(STATE.parent / "daemons", OUT / "home/hosts/sample/daemons")
    shutil.copytree(STATE / "jobs", OUT / STATE.relative_to(TOP) / "jobs")
    os.kill(*pids("master"), signal.SIGKILL)


def collect():
    (PROJECT / "by_hand.py").write_text(BY_HAND)
    python("by_hand.py")
    with closing(sqlite3.connect(STATE / "master.db")) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    state = OUT / STATE.relative_to(TOP)
    for name in ("master.db", "history.json"):
        shutil.copy(STATE / name, state)
    for folder in (STATE / "blobs", STATE.parent / "slurm", TOP / "home/tokens", TOP / "ann", TOP / "drop"):
        shutil.copytree(folder, OUT / folder.relative_to(TOP))
    (OUT / "checkpoints").mkdir()
    for path in (*PROJECT.glob("*.checkpoint"), PROJECT / "rows.parquet"):
        shutil.copy(path, OUT / "checkpoints")
    for path in [path for path in OUT.rglob("*") if path.is_file()]:
        content = path.read_bytes()
        for own in (HERE, sys.prefix, sys.base_prefix, os.environ["PYTHONPATH"]):
            assert os.fsencode(own) not in content, (path, own)
        if len(content) > 8192:
            path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(content, mtime=0))
            path.unlink()
    shutil.copytree(OUT, HERE / "samples")


if __name__ == "__main__":
    assert Path("/proc/self/uid_map").read_text().split()[2] == "1", "run it under unshare"
    socket.sethostname("sample")
    TOP.mkdir()
    try:
        (OUT / "pickles").mkdir(parents=True)
        PROJECT.mkdir()
        (TOP / "venv").symlink_to(sys.prefix)
        (TOP / "python").symlink_to(sys.base_prefix)
        shutil.copytree(
            Path(os.environ["PYTHONPATH"], "remote"), TOP / "release/remote", ignore=lambda *_: ["__pycache__"]
        )
        shutil.copy(HERE / "library.py", PROJECT)
        try:
            use_a_cluster()
        finally:
            xparl("stop")
        collect()
    finally:
        shutil.rmtree(TOP)
