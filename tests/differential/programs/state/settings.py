import argparse
import os
import sqlite3
import types

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
ARGS = parser.parse_args()

CFG = types.SimpleNamespace(lr=0.1, pid=os.getpid(), layers=[8])
TABLE = {"a": 1}
WEIGHTS = np.zeros(3)
SCALE = 1
PID = os.getpid()
_loaded, _database = False, None


class Defaults:
    momentum = 0.9


def load():
    global _loaded, _database
    _loaded, _database = True, sqlite3.connect(":memory:")


def query():
    if not _loaded:
        load()
    return _database.execute("select 6 * 7").fetchone()


def read():
    is_own = CFG.pid == PID == os.getpid()
    return ARGS.lr, CFG.lr, CFG.layers, TABLE, WEIGHTS.tolist(), Defaults.momentum, SCALE, is_own
