"""Copies of what the release stored, put where today's code looks for them."""

import gzip
import hashlib
import json
import os
import socket
import sqlite3
import sys
import textwrap
import time
import zlib
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import msgspec

RELEASE = Path(__file__).with_name("release_80cd10b")
STATE = "home/hosts/sample/9006"
IS_ITS_PYTHON = sys.version_info[:2] == (3, 11)
HOST = quote(socket.gethostname(), safe="")


def read(name):
    path = RELEASE / "samples" / name
    return path.read_bytes() if path.exists() else gzip.decompress(Path(f"{path}.gz").read_bytes())


def copy(name, target):
    """A file or a folder. The copies are unpacked, and as new as if they had just been written."""
    source = RELEASE / "samples" / name
    if source.is_dir():
        for child in source.iterdir():
            copy(f"{name}/{child.name.removesuffix('.gz')}", target / child.name.removesuffix(".gz"))
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(read(name))
    return target


def listed():
    """The jobs as the release's `xparl queue` last gave them, by input or name."""
    return json.loads(read("queue.json"))


def move_cluster(home, port):
    """As if the cluster had run in this home, on this machine and port, until a moment ago."""
    state = copy(STATE, home / "hosts" / HOST / str(port))
    copy("home/tokens/sample_9006", home / f"tokens/{HOST}_{port}")
    copy("home/hosts/sample/daemons", state.parent / "daemons")
    for job in (state / "jobs").iterdir():
        (job / "files").mkdir(exist_ok=True)  # git keeps no empty folder

    with closing(sqlite3.connect(state / "master.db")) as db, db:
        for key, sealed in db.execute("SELECT key, record FROM jobs").fetchall():
            record = moved(sealed[:-4], state)
            db.execute(
                "UPDATE jobs SET record = ? WHERE key = ?", (record + zlib.crc32(record).to_bytes(4, "big"), key)
            )

    history = json.loads(read(f"{STATE}/history.json"))
    shift = int(time.time()) - 60 - history["samples"][-1]["time"]
    for entry in history["samples"] + history["dead"]:
        entry["time"] += shift
    (state / "history.json").write_text(json.dumps(history))
    return state


def moved(record, state):
    """The release knows a worker's folder by a digest of where it is."""
    places = f"sample:/tmp/xparl-sample/{STATE}", f"{socket.gethostname()}:{state}"
    return record.replace(*(hashlib.sha256(os.fsencode(place)).hexdigest()[:16].encode() for place in places))


def run_program(machine, source):
    """Run the user's program, with `source` as the rest of its script and the samples in its folder."""
    for folder in ("checkpoints", "pickles"):
        copy(folder, machine.project)
    machine.write("library.py", (RELEASE / "library.py").read_text())
    return machine.script((RELEASE / "script.py").read_text() + _CHECKS + textwrap.dedent(source))


_CHECKS = """
import pickle
from pathlib import Path

def load(name):
    return pickle.loads(Path(name).read_bytes())

def check_arrays(found):
    assert found.keys() == arrays().keys()
    for name, array in arrays().items():
        np.testing.assert_array_equal(found[name], array, strict=True)
        assert found[name].flags.writeable
    assert found["fortran"].flags.f_contiguous

def check_instances(found):
    assert [(type(one), vars(one)) for one in found] == [(type(one), vars(one)) for one in instances()]
    assert found[0].predict(4) == 8 and found[3].add(1) == 6

def check_given(error, info, result, names, **_):
    assert isinstance(error, remote.exceptions.RemoteError) and isinstance(error, TypeError)
    assert type(error.cause) is TypeError and "counter.add raised TypeError" in str(error)
    assert (info.host, info.ip, info.gpus, info.restarts) == ("sample", "127.0.0.1", [], 0)
    assert (result.state, result.total, result.rounds, result.converged) == (8, 4, 2, False)
    assert names == public_names()
"""


def assert_kept(stored, loaded, where=""):
    """Every field that was stored has its name and value in what was loaded, which may have more."""
    if isinstance(stored, dict):
        if isinstance(loaded, msgspec.Struct):
            loaded = dict(zip(loaded.__struct_encode_fields__, msgspec.structs.astuple(loaded), strict=True))
        for name, value in stored.items():
            assert_kept(value, loaded[name], f"{where}.{name}")
    elif isinstance(stored, list):
        for value, part in zip(stored, loaded, strict=True):
            assert_kept(value, part, where)
    else:
        assert loaded == stored, where
